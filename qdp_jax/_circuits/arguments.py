"""Checks of the wires, shapes and states that circuits and readouts are given."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from qdp_jax._circuits.calls import Run
from qdp_jax._circuits.gates import UNITARY, Gate
from qdp_jax._circuits.matrices import require_unitary
from qdp_jax._core import checks
from qdp_jax._interop.tensors_in import as_array

_GROUPS = {1: "a wire", 2: "a pair of wires", 3: "three wires", 4: "four wires"}
MAX_WIRES = 4096


def qubit_count(qubits: int) -> int:
    if not 1 <= qubits <= MAX_WIRES:
        raise ValueError(f"A circuit has 1 to {MAX_WIRES:,} qubits, got {qubits}.")
    return qubits


def complex_dtype(dtype: Any) -> np.dtype:
    checks.one_of("dtype", np.dtype(dtype).name, ("complex64", "complex128"))
    return checks.state_dtype(dtype, dtype, False, "a circuit")


def states(data: Any, qubits: int | None = None) -> Any:
    """An array of states, of `qubits` if given. Host data is copied, so its owner may change it."""
    array = as_array(data)
    checks.numeric(array.dtype)
    size = array.shape[-1] if array.ndim else 0
    if qubits is not None and size != 1 << checks.qubit_count(qubits):
        raise ValueError(
            f"States of {qubits} qubits have a last axis of {1 << qubits}, got shape {array.shape}."
        )
    if size < 2 or size & size - 1:
        raise ValueError(
            f"States have a last axis of 2, 4, 8 and so on, got shape {array.shape}. Encode the "
            "data first, as with qdp_jax.amplitude."
        )
    return array if isinstance(array, jax.Array) else array.astype(checks.native(array.dtype))


def _is_one_wire(value: Any) -> bool:
    return not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0


def in_order(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, set | frozenset):
        raise TypeError(f"The order of {name} matters, and a set has none. Pass a list.")
    return list(values)


def distinct_wires(name: str, given: Any, qubits: int) -> tuple[int, ...]:
    """One wire, or a list of wires that names none twice."""
    listed = [given] if _is_one_wire(given) else in_order("wires", given)
    wires = tuple(checks.whole_number("wires", wire) for wire in listed)
    for wire in wires:
        if not 0 <= wire < qubits:
            raise ValueError(f"Wires run from 0 to {qubits - 1}, but {name} got {wire}.")
    if len(set(wires)) < len(wires):
        raise ValueError(f"{name} takes distinct wires, got {wires}.")
    return wires


def places(
    name: str, given: Any, size: int, qubits: int
) -> tuple[tuple[tuple[int, ...], ...], bool]:
    """The wires of each gate that a call places, and whether they came as a list."""
    if type(given) is int and size == 1 and 0 <= given < qubits:
        return ((given,),), False
    if given is None and size == 1:
        given = range(qubits)
    is_list = not _is_one_wire(given)
    groups = in_order("wires", given) if is_list else [given]
    if size > 1 and groups and _is_one_wire(groups[0]):
        groups, is_list = [groups], False
    result = tuple(distinct_wires(name, group, qubits) for group in groups)
    for wires in result:
        if len(wires) != size:
            raise ValueError(f"{name} takes {_GROUPS[size]}, or a list of such; got {wires}.")
    return result, is_list


def unitary(wires: Any, controls: Any, values: Any, qubits: int, order: str) -> Gate:
    """The gate, without batch axes. The controls must have these `values`, or else all be 1."""
    targets = distinct_wires(UNITARY, wires, qubits)
    controls = distinct_wires(UNITARY, controls, qubits)
    lowest_first = targets if order == "little" else targets[::-1]
    place = distinct_wires(UNITARY, lowest_first + controls, qubits)
    values = (True,) * len(controls) if values is None else tuple(values)
    return Gate(UNITARY, (place,), control_values=values)


def rotation(gate: Gate, is_list: bool, shape: tuple[int, ...]) -> Gate:
    """The gate with the axes of angles of this shape, which it checks."""
    is_for_every_place = len(shape) <= len(gate.angle_shape)
    listed = gate._replace(has_gate_axis=True) if is_list else gate
    gate = gate if is_for_every_place else listed
    rank = len(shape) - len(gate.angle_shape)
    if rank < 0 or shape[rank:] != gate.angle_shape:
        wanted = ", ".join(map(str, ("...", *listed.angle_shape)))
        gates = "gate" if len(gate.places) == 1 else "gates"
        raise ValueError(
            f"{gate.name} places {len(gate.places)} {gates} here, so its angles must be "
            f"({wanted}) or a scalar; got shape {shape}."
        )
    return gate._replace(batch_rank=rank) if rank else gate


def joint_batch(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    if not second or first == second:
        return first
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(
            f"Batch axes must broadcast, but the circuit has {first} so far and these angles "
            f"have {second}."
        ) from None


def aligned(run: Run, initial: Any) -> tuple[Run, Any, tuple[int, ...]]:
    """A circuit's calls, initial states and batch shape, after JAX has replaced its leaves.

    A circuit that `vmap` returns has a new first axis on every leaf. On leaves with fewer batch
    axes than the others, that axis would broadcast against the wrong one.
    """
    with_angles = [gate for gate in run.gates if gate.angles_per_place]
    pairs = zip(with_angles, run.angles, strict=True)
    ranks = [np.ndim(x) - len(gate.angle_shape) for gate, x in pairs]
    added = max([0, *(rank - g.batch_rank for rank, g in zip(ranks, with_angles, strict=True))])
    most = max([0, *ranks, 0 if initial is None else initial.ndim - 1])

    def widened(x: Any, rank: int) -> Any:
        if not added or not added <= rank < most:
            return x
        return x.reshape(*x.shape[:added], *(1,) * (most - rank), *x.shape[added:])

    batch: tuple[int, ...] = ()
    if initial is not None:
        initial = widened(initial, initial.ndim - 1)
        batch = initial.shape[:-1]
    angles, changed = tuple(map(widened, run.angles, ranks)), []
    for gate, x in zip(with_angles, angles, strict=True):
        rank = np.ndim(x) - len(gate.angle_shape)
        if rank < 0 or np.shape(x)[rank:] != gate.angle_shape:
            raise ValueError(
                f"A gate's angles must end in {gate.angle_shape}, but now have shape "
                f"{np.shape(x)}. Map over the arrays that the circuit is built from instead."
            )
        if gate.name == UNITARY:
            require_unitary(x)
        batch = joint_batch(batch, np.shape(x)[:rank])
        changed.append(gate._replace(batch_rank=rank))
    new = iter(changed)
    gates = tuple(next(new) if gate.angles_per_place else gate for gate in run.gates)
    return Run(gates, angles), initial, batch
