"""Qiskit's sampler primitive."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from qiskit.primitives import (
    BasePrimitiveJob,
    BaseSamplerV2,
    BitArray,
    DataBin,
    SamplerPubLike,
    SamplerPubResult,
)
from qiskit.primitives.containers.sampler_pub import SamplerPub

from qdp_jax._circuits import readout
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax.compat._qiskit import batches
from qdp_jax.compat._qiskit.programs import Program, registers_of
from qdp_jax.compat._qiskit.pubs import FinishedJob, Member, Seed, by_program

# Up to here the host draws from the probabilities, which compiles nothing for the draws.
_MOST_HOST_BITS = 22
_NO_STATE = "A pub's values give an angle that is not finite and real, so it has no outcomes."


class Sampler(BaseSamplerV2):
    """Qiskit's V2 sampler, with the distribution and the layout of `StatevectorSampler`'s results.

    It computes in complex128, whatever JAX's settings. Pubs that share a circuit run as one batch,
    and qubits that no gate touches cost nothing.

    Args:
        default_shots: The number of shots where neither the pub nor `run` gives one.
        seed: An integer makes every run repeat, and a `numpy.random.Generator` moves on from run
            to run. Within a run, all draws are independent.

    Raises:
        ValueError: If there is not at least one shot.

    Example:
        >>> from qiskit import QuantumCircuit
        >>> from qdp_jax.compat.qiskit import Sampler
        >>> bell = QuantumCircuit(2)
        >>> _ = bell.h(0), bell.cx(0, 1), bell.measure_all()
        >>> (result,) = Sampler(seed=0).run([bell]).result()
        >>> sorted(result.data.meas.get_counts())
        ['00', '11']
    """

    __module__ = "qdp_jax.compat.qiskit"

    def __init__(self, *, default_shots: int = 1024, seed: Seed = None) -> None:
        self._default_shots = checks.whole_number("default_shots", default_shots, 1)
        self._seed = seed

    @property
    def default_shots(self) -> int:
        """The shots of a pub that is given none."""
        return self._default_shots

    @property
    def seed(self) -> Seed:
        """The seed, as it was given."""
        return self._seed

    def run(self, pubs: Iterable[SamplerPubLike], *, shots: int | None = None) -> BasePrimitiveJob:
        """Draws each pub's outcomes.

        Args:
            pubs: Each is a circuit, or (circuit, values) or (circuit, values, shots), with values
                of shape (..., P).
            shots: For the pubs that give none.

        Returns:
            A finished job. Each pub's result has a `BitArray` of shape (...) for each classical
            register.

        Raises:
            ValueError: For a malformed pub, an angle that is not finite, or a circuit that
                branches, has a gate after a measurement or a reset after a gate on the same qubit,
                or has a gate with no definition.
        """
        default = self._default_shots if shots is None else shots
        coerced = [SamplerPub.coerce(pub, default) for pub in pubs]
        groups = by_program(coerced)
        if not all(program.measured for program in groups):
            warnings.warn(
                "A circuit measures nothing, so its result holds no outcomes. Call `measure_all`.",
                UserWarning,
                stacklevel=2,
            )
        random = np.random.default_rng(self._seed)
        results: dict[int, SamplerPubResult] = {}
        for program, members in groups.items():
            results.update(_results(program, members, random))
        return FinishedJob([results[place] for place in range(len(coerced))])


def _results(
    program: Program, members: Sequence[Member], random: np.random.Generator
) -> Iterator[tuple[int, SamplerPubResult]]:
    wires = tuple(sorted(program.busy.intersection(program.measured.values())))
    all_rows = np.concatenate([member.rows for member in members])
    shots = [member.pub.shots for member in members for _ in member.rows]
    draw = _drawn_on_host if len(wires) <= _MOST_HOST_BITS else _drawn_on_device
    drawn = draw(program, all_rows, wires, shots, random)
    registers: dict[int, dict[str, list[int | None]]] = {}
    for place, pub, rows in members:
        if id(pub.circuit) not in registers:
            registers[id(pub.circuit)] = registers_of(pub.circuit, program)
        outcomes = np.array([next(drawn) for _ in rows], np.int32).reshape(*pub.shape, pub.shots)
        arrays = {
            name: _bit_array(outcomes, wires, held)
            for name, held in registers[id(pub.circuit)].items()
        }
        metadata = {"shots": pub.shots, "circuit_metadata": pub.circuit.metadata}
        yield place, SamplerPubResult(DataBin(**arrays, shape=pub.shape), metadata)


def _drawn_on_host(
    program: Program,
    rows: np.ndarray,
    wires: tuple[int, ...],
    shots: Sequence[int],
    random: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Each row's outcomes, whose bit k is on `wires[k]`."""
    reading, counts = batches.Probabilities(wires), iter(shots)
    for probabilities in batches.read(program, rows, reading, reading.width):
        if not np.isfinite(probabilities).all():
            raise ValueError(_NO_STATE)
        for sums in probabilities.cumsum(axis=1):
            yield np.searchsorted(sums / sums[-1], random.random(next(counts)), side="right")


def _drawn_on_device(
    program: Program,
    rows: np.ndarray,
    wires: tuple[int, ...],
    shots: Sequence[int],
    random: np.random.Generator,
) -> Iterator[np.ndarray]:
    """The same, where the probabilities are too many to copy."""
    most, counts = max(shots), iter(shots)

    def draw(circuit: Circuit) -> jax.Array:
        return readout.sample(jax.random.key(random.integers(1 << 63)), circuit, most, wires)

    for outcomes in batches.read(program, rows, draw, most):
        if (outcomes < 0).any():
            raise ValueError(_NO_STATE)
        for row in outcomes:
            yield row[: next(counts)]


def _bit_array(
    outcomes: np.ndarray, wires: tuple[int, ...], held: Sequence[int | None]
) -> BitArray:
    """A register whose bit k holds the wire `held[k]`. Its lowest bits are in the last byte."""
    packed = np.zeros((*outcomes.shape, (len(held) + 7) // 8), np.uint8)
    for bit, wire in enumerate(held):
        if wire in wires:
            values = (outcomes >> wires.index(wire) & 1).astype(np.uint8)
            packed[..., -1 - bit // 8] |= values << bit % 8
    return BitArray(packed, len(held))
