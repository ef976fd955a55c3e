"""Qiskit's estimator primitive."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from qiskit.primitives import (
    BaseEstimatorV2,
    BasePrimitiveJob,
    DataBin,
    EstimatorPubLike,
    PubResult,
)
from qiskit.primitives.containers.estimator_pub import EstimatorPub
from qiskit.primitives.containers.observables_array import ObservablesArray

from qdp_jax.compat._qiskit import batches
from qdp_jax.compat._qiskit.observables import pauli_terms
from qdp_jax.compat._qiskit.programs import Program
from qdp_jax.compat._qiskit.pubs import FinishedJob, Member, Seed, by_program

# Expectations that nobody asked for, times their amplitudes, that cost less than another call.
_FREE_WORK = 1 << 22


class Estimator(BaseEstimatorV2):
    """Qiskit's V2 estimator, with the results of `StatevectorEstimator`.

    It computes in complex128, whatever JAX's settings. Pubs that share a circuit run as one batch,
    and qubits that no gate touches cost nothing.

    Args:
        default_precision: The standard deviation of the normal noise on each value, where neither
            the pub nor `run` gives one. With 0 the values are exact.
        seed: For that noise. An integer makes every run repeat, and a `numpy.random.Generator`
            moves on from run to run.

    Raises:
        ValueError: If the precision is negative or not finite.

    Example:
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qdp_jax.compat.qiskit import Estimator
        >>> circuit = QuantumCircuit(2)
        >>> _ = circuit.ry(Parameter("a"), 0), circuit.cx(0, 1)
        >>> (result,) = Estimator().run([(circuit, [["ZI"], ["XX"]], [[0.5], [1.0]])]).result()
        >>> result.data.evs.round(3).tolist()
        [[0.878, 0.54], [0.479, 0.841]]
    """

    __module__ = "qdp_jax.compat.qiskit"

    def __init__(self, *, default_precision: float = 0.0, seed: Seed = None) -> None:
        self._default_precision = checked_precision(default_precision)
        self._seed = seed

    @property
    def default_precision(self) -> float:
        """The precision of a pub that is given none."""
        return self._default_precision

    @property
    def seed(self) -> Seed:
        """The seed, as it was given."""
        return self._seed

    def run(
        self, pubs: Iterable[EstimatorPubLike], *, precision: float | None = None
    ) -> BasePrimitiveJob:
        """Computes each pub's expectations.

        Args:
            pubs: Each is (circuit, observables, values, precision), less any of the last two. The
                observables' shape broadcasts against that of the (..., P) values.
            precision: For the pubs that give none.

        Returns:
            A finished job. Each pub's result has `evs` and `stds`, in the broadcast shape.

        Raises:
            ValueError: For a malformed pub, or a circuit that measures, branches, resets a qubit
                after a gate or has a gate with no definition.
        """
        default = self._default_precision if precision is None else precision
        coerced = list(_coerced(pubs, default))
        precisions = [checked_precision(pub.precision) for pub in coerced]
        groups = by_program(coerced)
        for program in groups:
            program.require_no_measurements()
        exact: dict[int, np.ndarray] = {}
        for program, members in groups.items():
            exact.update(_expectations(program, members))
        random, results = np.random.default_rng(self._seed), []
        for place, (pub, spread) in enumerate(zip(coerced, precisions, strict=True)):
            values = np.asarray(random.normal(exact[place], spread)) if spread else exact[place]
            data = DataBin(evs=values, stds=np.full(pub.shape, spread), shape=pub.shape)
            metadata = {"target_precision": spread, "circuit_metadata": pub.circuit.metadata}
            results.append(PubResult(data, metadata))
        return FinishedJob(results)


def checked_precision(precision: Any) -> float:
    if not isinstance(precision, numbers.Real):
        raise TypeError(f"A precision must be a real number, got {precision!r}.")
    if not 0 <= float(precision) < math.inf:
        raise ValueError(f"A precision must be finite and at least 0, got {precision}.")
    return float(precision)


def _coerced(pubs: Iterable[Any], precision: float) -> Iterator[EstimatorPub]:
    """A gradient sends one observable in thousands of pubs, and it is converted once."""
    converted: dict[int, ObservablesArray] = {}
    # The list keeps each observable alive, and so its `id` its own.
    for pub in list(pubs):
        if isinstance(pub, tuple) and len(pub) > 1:
            circuit, observables, *rest = pub
            if id(observables) not in converted:
                converted[id(observables)] = ObservablesArray.coerce(observables)
            pub = (circuit, converted[id(observables)], *rest)
        yield EstimatorPub.coerce(pub, precision)


def _expectations(program: Program, members: Sequence[Member]) -> dict[int, np.ndarray]:
    """The exact values of each pub, by its place. Equal rows share their state."""
    observables: list[batches.Terms] = []
    first_observable: dict[int, int] = {}
    row_numbers: dict[bytes, int] = {}
    pairs = []
    for _, pub, rows in members:
        array = pub.observables
        if id(array) not in first_observable:
            first_observable[id(array)] = len(observables)
            observables += map(pauli_terms, array.sparse_observables_array().flat)
        of_observables = first_observable[id(array)] + np.arange(array.size).reshape(array.shape)
        listed = [row_numbers.setdefault(row.tobytes(), len(row_numbers)) for row in rows]
        of_rows = np.array(listed, int).reshape(pub.parameter_values.shape)
        pairs.append(np.reshape(np.broadcast_arrays(of_rows, of_observables), (2, -1)))
    shape = len(row_numbers), program.gates.num_parameters
    distinct = np.frombuffer(b"".join(row_numbers)).reshape(shape)
    values = _of_pairs(program, distinct, observables, *np.concatenate(pairs, axis=1))
    parts = np.split(values, np.cumsum([each.shape[1] for each in pairs])[:-1])
    return {m.place: part.reshape(m.pub.shape) for m, part in zip(members, parts, strict=True)}


def _of_pairs(
    program: Program,
    rows: np.ndarray,
    observables: Sequence[batches.Terms],
    row_numbers: np.ndarray,
    observable_numbers: np.ndarray,
) -> np.ndarray:
    """The value of each numbered pair of a row and an observable."""
    if not len(row_numbers):
        return np.zeros(0)
    used_rows, row_places = np.unique(row_numbers, return_inverse=True)
    used, places = np.unique(observable_numbers, return_inverse=True)
    reading, weights = batches.as_products([observables[number] for number in used])
    asked = int(np.diff(weights.indptr)[places].sum())
    computed = len(used_rows) * max(reading.width, len(used))
    if (computed - 2 * asked) << len(program.busy) <= _FREE_WORK:
        return batches.outputs(program, rows[used_rows], reading, weights)[row_places, places]
    # The rows have observables of their own, so that one table of all pairs would be mostly waste.
    values, is_early = np.empty(len(row_numbers)), row_places < len(used_rows) // 2
    for half in is_early, ~is_early:
        pairs = row_numbers[half], observable_numbers[half]
        values[half] = _of_pairs(program, rows, observables, *pairs)
    return values
