"""What is measured in a circuit's final states, or in states that are given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qdp_jax._circuits import arguments
from qdp_jax._circuits.circuit import Circuit, Wires
from qdp_jax._circuits.observables import Pauli, weighted_terms
from qdp_jax._circuits.operations import Expectations
from qdp_jax._circuits.outcomes import DRAWING_BYTES, Probabilities, drawn
from qdp_jax._circuits.schedule import Phases
from qdp_jax._core import checks, memory, programs
from qdp_jax._core.options import Order

Observable = str | Mapping[str, Any]


def expectation(
    source: Circuit | ArrayLike,
    observables: Observable | Iterable[Observable],
    *,
    order: Order = "little",
) -> jax.Array:
    """⟨ψ|O|ψ⟩ for each state ψ and observable O, in one pass over the states.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n), which are taken as they are.
        observables: One observable, or a list of K. Each is a Pauli product such as "Z0 X3", or a
            dict of such products to real weights, for their sum. "I" is the identity.
        order: How given states number their wires. A circuit's own order holds.

    Returns:
        Real values, (...) for one observable and (..., K) for a list.

    Raises:
        ValueError: For a malformed observable, or states whose size is not a power of two.
        MemoryError: Outside `jit`, if a circuit's states do not fit.

    Example:
        >>> bell = qdp_jax.Circuit(2).h(0).cx((0, 1))
        >>> qdp_jax.expectation(bell, ["Y0 Y1", {"Z0 Z1": 0.5, "X0 X1": 2}]).round(3).tolist()
        [-1.0, 2.5]
    """
    circuit = _as_circuit(source, order)
    is_one = isinstance(observables, str | Mapping) or not isinstance(observables, Iterable)
    listed: Any = [observables] if is_one else arguments.in_order("observables", observables)
    sums = [weighted_terms(observable, circuit._options.bits) for observable in listed]
    # The identity stands in where there is nothing to measure, and gives the result its axes.
    paulis = tuple(dict.fromkeys(pauli for terms in sums for pauli, _ in terms)) or (Pauli(0, 0),)
    flips_bits = any(pauli.x_mask for pauli in paulis)
    states = circuit._states(Phases.RELATIVE if flips_bits else Phases.NONE)
    values = Expectations(paulis, circuit._options.implementation)(states)
    if len(paulis) != len(listed) or not all(isinstance(each, str) for each in listed):
        column = {pauli: number for number, pauli in enumerate(paulis)}
        columns = tuple(tuple(column[pauli] for pauli, _ in terms) for terms in sums)
        weights: Any = [weight for terms in sums for _, weight in terms]
        if all(isinstance(weight, float) for weight in weights):
            weights = np.array(weights, values.dtype)
        values = programs.run(_weighted_sums, (columns,), values, weights)
    return values.squeeze(-1) if is_one else values


def _weighted_sums(columns: Sequence[Sequence[int]], values: jax.Array, weights: Any) -> jax.Array:
    """`columns` numbers each observable's `values`. `weights` has all their weights, in a row."""
    values = _taken(values, np.array([column for each in columns for column in each], np.int32))
    if isinstance(weights, list):
        weights = jnp.stack([weight.astype(values.dtype) for weight in weights])
        weights = jnp.expand_dims(weights, range(values.ndim - 1))
        # An invalid row must stay out of the weights' gradient, where 0 × NaN would spoil it.
        is_nan = jnp.isnan(values)
        terms = jnp.where(is_nan, values, jnp.where(is_nan, 0, values) * weights)
    else:
        terms = values * jnp.expand_dims(weights, range(values.ndim - 1))
    lengths = np.array([len(each) for each in columns], int)
    return terms if (lengths == 1).all() else _sums_of_runs(terms, lengths)


def _sums_of_runs(terms: jax.Array, lengths: np.ndarray) -> jax.Array:
    """Sums consecutive runs of the last axis. Runs of one length are summed together.

    A product with a matrix of zeros and ones would carry one run's NaN into all the others.
    """
    starts, sums = np.cumsum(lengths) - lengths, []
    for length in np.unique(lengths):
        places = starts[lengths == length, None] + np.arange(length)
        sums.append(_taken(terms, places.ravel()).reshape(*terms.shape[:-1], *places.shape).sum(-1))
    return _taken(jnp.concatenate(sums, -1), np.argsort(np.argsort(lengths, kind="stable")))


def _taken(values: jax.Array, columns: np.ndarray) -> jax.Array:
    if np.array_equal(columns, range(values.shape[-1])):
        return values
    sharding = jax.typeof(values).sharding
    return values.at[..., columns].get(
        out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


def bloch_vectors(source: Circuit | ArrayLike, *, order: Order = "little") -> jax.Array:
    """⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each wire.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n).
        order: How given states number their wires. A circuit's own order holds.

    Returns:
        Real values, (..., n, 3).

    Raises:
        ValueError: For states whose size is not a power of two.

    Example:
        >>> vectors = qdp_jax.bloch_vectors(qdp_jax.Circuit(2).h(1))
        >>> abs(vectors).round(3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    circuit = _as_circuit(source, order)
    wires = range(circuit.num_qubits)
    values = expectation(circuit, [f"{letter}{wire}" for wire in wires for letter in "XYZ"])
    return values.reshape(*values.shape[:-1], len(wires), 3)


def probabilities(
    source: Circuit | ArrayLike, wires: Wires = None, *, order: Order = "little"
) -> jax.Array:
    """The probability of each outcome of measuring `wires` in the computational basis.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n), which are taken as they are.
        wires: The M wires to measure, by default all. `wires[0]` is an outcome's lowest bit if the
            order is "little", and its highest if "big".
        order: How given states number their wires. A circuit's own order holds.

    Returns:
        Real values, (..., 2**M).

    Raises:
        ValueError: For a wire that is out of range or repeated.

    Example:
        >>> qdp_jax.probabilities(qdp_jax.Circuit(3).h(0).x(2), [0, 2]).round(3).tolist()
        [0.0, 0.0, 0.5, 0.5]
    """
    circuit = _as_circuit(source, order)
    qubits, bits = circuit.num_qubits, circuit._options.bits
    chosen = arguments.distinct_wires(
        "a readout", range(qubits) if wires is None else wires, qubits
    )
    lowest_first = chosen if circuit.order == "little" else chosen[::-1]
    return Probabilities(tuple(bits[wire] for wire in lowest_first))(circuit._states(Phases.NONE))


def sample(
    key: jax.Array,
    source: Circuit | ArrayLike,
    shots: int,
    wires: Wires = None,
    *,
    order: Order = "little",
) -> jax.Array:
    """Outcomes of measuring `wires` in the computational basis, drawn at random.

    Args:
        key: A `jax.random` key.
        source: A `Circuit`, or states of shape (..., 2**n).
        shots: How many outcomes to draw for each state.
        wires: As for `probabilities`, which numbers the outcomes in the same way.
        order: How given states number their wires. A circuit's own order holds.

    Returns:
        int32 outcomes, (..., shots). An invalid row's are all -1.

    Raises:
        ValueError: For negative `shots`, or a wire that is out of range or repeated.
        MemoryError: Outside `jit`, if the states or the outcomes do not fit.

    Example:
        >>> bell = qdp_jax.Circuit(2).h(0).cx((0, 1))
        >>> sorted(set(qdp_jax.sample(jax.random.key(0), bell, 100).tolist()))
        [0, 3]
    """
    shots = checks.whole_number("shots", shots, 0)
    weights = probabilities(source, wires, order=order)
    needed = math.prod(weights.shape[:-1]) * shots * DRAWING_BYTES
    memory.require_beside([weights], needed, "The samples", "Draw fewer shots at a time.")
    return programs.run(drawn, (shots,), key, weights)


def _as_circuit(source: Any, order: Any) -> Circuit:
    """States are a circuit with no gates."""
    checks.qubit_order(order)
    if isinstance(source, Circuit):
        return source
    states = arguments.states(source)
    return Circuit(states.shape[-1].bit_length() - 1, initial=states, order=order)
