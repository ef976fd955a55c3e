"""What is measured in a circuit's final states, or in states that are given."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qdp_jax._circuits import arguments
from qdp_jax._circuits.channels import readout_error
from qdp_jax._circuits.circuit import Circuit, Wires
from qdp_jax._circuits.measured import Randomness, measured
from qdp_jax._circuits.observables import Pauli, factors, is_one, pauli, weighted_terms
from qdp_jax._circuits.operations import Expectations
from qdp_jax._circuits.outcomes import Marginals, Samples
from qdp_jax._circuits.pauli_sums import PauliSums
from qdp_jax._circuits.schedule import Phases
from qdp_jax._circuits.states import Contents
from qdp_jax._core import checks
from qdp_jax._core.options import Order

# Also an operator of Qiskit's or PennyLane's.
Observable = str | Mapping[str, Any] | Any
_IDENTITY = Pauli(0, 0)


def expectation(
    source: Circuit | ArrayLike,
    observables: Observable | Iterable[Observable],
    *,
    order: Order = "little",
    key: jax.Array | None = None,
    shots: int | None = None,
    trajectories: int | None = None,
    memory_limit: int | None = None,
) -> jax.Array:
    """⟨ψ|O|ψ⟩ for each state ψ and observable O, in one pass over the states.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n), which are taken as they are.
        observables: One observable, or a list of K. Each is a Pauli product such as "Z0 X3", or a
            dict of such products to real weights, for their sum. "I" is the identity. Or it is
            Qiskit's `SparsePauliOp` or `Pauli`, or a PennyLane operator that has a Pauli form.
        order: How given states number their wires. A circuit's own order holds.
        key: A `jax.random` key, for `shots` and for noise. The same key gives the same result.
        shots: Gives estimates, whose gradient is that of the exact values. Products that agree on
            each wire share this many shots, and each such set has as many of its own.
        trajectories: How many runs of a noisy circuit to average. By default each shot has one.
        memory_limit: Bytes of working memory on each device. A batch that needs more goes through
            in chunks. By default that happens once it would take three quarters of the memory.

    Returns:
        Real values, (...) for one observable and (..., K) for a list.

    Raises:
        ValueError: For a malformed observable, or states whose size is not a power of two.
        MemoryError: If one state exceeds `memory_limit`, or outside `jit` does not fit.

    Example:
        >>> bell = qdp_jax.Circuit(2).h(0).cx((0, 1))
        >>> qdp_jax.expectation(bell, ["Y0 Y1", {"Z0 Z1": 0.5, "X0 X1": 2}]).round(3).tolist()
        [-1.0, 2.5]
    """
    contents = _contents_of(source, order)
    randomness, is_single = Randomness.of(contents, key, shots, trajectories), is_one(observables)
    listed: Any = [observables] if is_single else arguments.in_order("observables", observables)
    sums = [weighted_terms(observable) for observable in listed]
    qubits, flip = contents.options.qubits, readout_error(contents.gates)
    # A shot of an idle wire is random in another basis than Z, and with a readout error.
    letters = (factors(text, qubits).items() for terms in sums for text, _ in terms if shots)
    wires = contents.busy_wires(
        w for each in letters for w, letter in each if flip or letter != "Z"
    )

    numbers: dict[Pauli, int] = {}
    columns, weights = [], []
    for terms in sums:
        products = [pauli(text, qubits, wires) for text, _ in terms]
        columns.append(tuple([numbers.setdefault(x or _IDENTITY, len(numbers)) for x in products]))
        for product, (text, weight) in zip(products, terms, strict=True):
            if flip and not shots:
                weight = weight * (1 - 2 * flip) ** len(factors(text, qubits))
            weights.append(0.0 if product is None else weight)
    are_floats = all(isinstance(weight, float) for weight in weights)
    is_plain = are_floats and set(weights) == {1} and columns == [(k,) for k in range(len(numbers))]
    readout = PauliSums(
        # The identity stands in where there is nothing to measure, and gives the result its axes.
        products=Expectations(tuple(numbers) or (_IDENTITY,), contents.options.implementation),
        columns=None if is_plain else tuple(columns),
        flip=flip if shots else 0.0,
        shots=randomness.shots_at_once,
    )
    real = np.finfo(contents.dtype).dtype
    vector = None if is_plain else (np if are_floats else jnp).asarray(weights, real)
    phases = Phases.RELATIVE if any(product.x_mask for product in numbers) else Phases.NONE
    values = measured(contents, wires, phases, readout, randomness, memory_limit, vector)
    return values.squeeze(-1) if is_single else values


def bloch_vectors(
    source: Circuit | ArrayLike,
    *,
    order: Order = "little",
    key: jax.Array | None = None,
    shots: int | None = None,
    trajectories: int | None = None,
    memory_limit: int | None = None,
) -> jax.Array:
    """⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each wire.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n).
        order: How given states number their wires. A circuit's own order holds.
        key: As for `expectation`, like `shots`, `trajectories` and `memory_limit`.

    Returns:
        Real values, (..., n, 3).

    Raises:
        ValueError: For states whose size is not a power of two.

    Example:
        >>> vectors = qdp_jax.bloch_vectors(qdp_jax.Circuit(2).h(1))
        >>> abs(vectors).round(3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    contents: Any = _contents_of(source, order)
    wires = range(contents.options.qubits)
    products = [f"{letter}{wire}" for wire in wires for letter in "XYZ"]
    values = expectation(
        contents,
        products,
        key=key,
        shots=shots,
        trajectories=trajectories,
        memory_limit=memory_limit,
    )
    return values.reshape(*values.shape[:-1], len(wires), 3)


def probabilities(
    source: Circuit | ArrayLike,
    wires: Wires = None,
    *,
    order: Order = "little",
    key: jax.Array | None = None,
    shots: int | None = None,
    trajectories: int | None = None,
    memory_limit: int | None = None,
) -> jax.Array:
    """The probability of each outcome of measuring `wires` in the computational basis.

    Args:
        source: A `Circuit`, or states of shape (..., 2**n), which are taken as they are.
        wires: The M wires to measure, by default all. `wires[0]` is an outcome's lowest bit if the
            order is "little", and its highest if "big".
        order: How given states number their wires. A circuit's own order holds.
        key: As for `expectation`, like `shots`, `trajectories` and `memory_limit`.

    Returns:
        Real values, (..., 2**M).

    Raises:
        ValueError: For a wire that is out of range or repeated.

    Example:
        >>> qdp_jax.probabilities(qdp_jax.Circuit(3).h(0).x(2), [0, 2]).round(3).tolist()
        [0.0, 0.0, 0.5, 0.5]
    """
    contents = _contents_of(source, order)
    busy = contents.busy_wires()
    randomness, flip = (
        Randomness.of(contents, key, shots, trajectories),
        readout_error(contents.gates),
    )
    readout = Marginals(_outcome_bits(contents, busy, wires), flip, randomness.shots_at_once)
    return measured(contents, busy, Phases.NONE, readout, randomness, memory_limit)


def sample(
    key: jax.Array,
    source: Circuit | ArrayLike,
    shots: int,
    wires: Wires = None,
    *,
    order: Order = "little",
    trajectories: int | None = None,
    memory_limit: int | None = None,
) -> jax.Array:
    """Outcomes of measuring `wires` in the computational basis, drawn at random.

    Args:
        key: A `jax.random` key.
        source: A `Circuit`, or states of shape (..., 2**n).
        shots: How many outcomes to draw for each state.
        wires: As for `probabilities`, which numbers the outcomes in the same way.
        order: How given states number their wires. A circuit's own order holds.
        trajectories: As for `expectation`, like `memory_limit`.

    Returns:
        int32 outcomes, (..., shots). An invalid row's are all -1.

    Raises:
        ValueError: For negative `shots`, or a wire that is out of range or repeated.
        MemoryError: Outside `jit`, if one state or the outcomes do not fit.

    Example:
        >>> bell = qdp_jax.Circuit(2).h(0).cx((0, 1))
        >>> sorted(set(qdp_jax.sample(jax.random.key(0), bell, 100).tolist()))
        [0, 3]
    """
    shots = checks.whole_number("shots", shots, 0)
    contents = _contents_of(source, order)
    busy = contents.busy_wires()
    bits = _outcome_bits(contents, busy, wires)
    if not shots:
        return jnp.zeros((*contents.batch, 0), np.int32)
    randomness = Randomness.of(contents, key, shots, trajectories)
    readout = Samples(bits, readout_error(contents.gates), randomness.shots_at_once or 0)
    return measured(contents.held_constant(), busy, Phases.NONE, readout, randomness, memory_limit)


def _outcome_bits(contents: Contents, busy: tuple[int, ...], wires: Any) -> tuple[int | None, ...]:
    """For each bit of an outcome, that of the index of the `busy` wires' states."""
    qubits = contents.options.qubits
    chosen = arguments.distinct_wires(
        "a readout", range(qubits) if wires is None else wires, qubits
    )
    if len(chosen) > checks.MAX_QUBITS_PER_DEVICE:
        raise ValueError(
            f"An outcome has at most {checks.MAX_QUBITS_PER_DEVICE} bits, got {len(chosen)}. Name "
            "the `wires` to measure."
        )
    lowest_first = chosen if contents.options.order == "little" else chosen[::-1]
    return tuple(busy.index(wire) if wire in busy else None for wire in lowest_first)


def _contents_of(source: Any, order: Any) -> Contents:
    """States are a circuit with no gates."""
    checks.qubit_order(order)
    if isinstance(source, Contents):
        return source
    if isinstance(source, Circuit):
        return source._contents()
    states = arguments.states(source)
    return Circuit(states.shape[-1].bit_length() - 1, initial=states, order=order)._contents()
