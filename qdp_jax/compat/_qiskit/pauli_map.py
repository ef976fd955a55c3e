"""Qiskit's Pauli feature map: its layouts, and the circuit of any options."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from qdp_jax._core import checks
from qdp_jax._encodings.families.base import Encoding
from qdp_jax.compat import _presets
from qdp_jax.compat._qiskit import z_maps
from qdp_jax.compat._translation.expressions import Expression
from qdp_jax.compat._translation.layers import GLOBAL_PHASE, rotation
from qdp_jax.compat._translation.parametrised import Builder, CircuitEncoding, ParametrisedCircuit

# Z gates commute, so layouts that differ only in their order make the same ZZ map.
_ZZ_LAYOUTS = {
    "full": "full",
    "linear": "linear",
    "reverse_linear": "linear",
    "pairwise": "linear",
    "circular": "circular",
    "sca": "circular",
}
_DEFAULT_PAULIS = "Z", "ZZ"
Blocks = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class _Listed:
    """Blocks of qubits of any sizes. A list of pairs also stands for every single qubit."""

    blocks: Blocks
    with_singles: bool


def describe(
    reps: int, entanglement: Any, alpha: float, paulis: Any, data_map_func: Any
) -> Encoding:
    """Checks the options, and takes an encoder's own kernels where they make the same state."""
    reps = checks.whole_number("reps", reps, 1)
    if not math.isfinite(alpha):
        raise ValueError(f"`alpha` must be finite, got {alpha}.")
    words = _DEFAULT_PAULIS if paulis is None else _checked_paulis(paulis)
    each = map(entanglement, range(reps)) if callable(entanglement) else [entanglement] * reps
    layouts = tuple(map(_checked_layout, each))
    first, *others = {_ZZ_LAYOUTS[x] if isinstance(x, str) else x for x in layouts}
    if data_map_func is None and not others and (isinstance(first, str) or first.with_singles):
        if words == ("Z",):
            return z_maps.ZFeatureMap(reps=reps, alpha=float(alpha))
        if sorted(words) == ["Z", "ZZ"]:
            pairs = first if isinstance(first, str) else _presets.checked_pairs("", first.blocks)
            return z_maps.ZzFeatureMap(repeats=reps, entanglement=pairs, alpha=float(alpha))
    data_map = _default_data_map if data_map_func is None else data_map_func
    angles = [alpha * _mapped(data_map, len(word)) for word in words]
    return PauliFeatureMap(layouts, tuple(zip(words, angles, strict=True)), paulis is not None)


def _checked_paulis(paulis: Any) -> tuple[str, ...]:
    is_list = isinstance(paulis, list | tuple) and all(isinstance(word, str) for word in paulis)
    if not is_list or not all(word and set(word.upper()) <= set("IXYZ") for word in paulis):
        raise ValueError(f"`paulis` must list strings of I, X, Y and Z, got {paulis!r}.")
    return tuple(word.upper() for word in paulis)


def _checked_layout(layout: Any) -> str | _Listed:
    if isinstance(layout, str):
        return checks.one_of("entanglement", layout, tuple(_ZZ_LAYOUTS))
    if not isinstance(layout, Mapping):
        _presets.checked_pairs("entanglement", layout)
        return _Listed(tuple(tuple(map(int, pair)) for pair in layout), with_singles=True)
    blocks = []
    for size, listed in layout.items():
        for block in listed:
            members = block if isinstance(block, Iterable) else [block]
            qubits = tuple(checks.whole_number("entanglement", qubit, 0) for qubit in members)
            if not len(set(qubits)) == len(qubits) == size:
                raise ValueError(
                    f"`entanglement[{size}]` must list blocks of {size} different qubits, got "
                    f"{block!r}."
                )
            blocks.append(qubits)
    return _Listed(tuple(blocks), with_singles=False)


def _default_data_map(features: list[Expression]) -> Any:
    if len(features) == 1:
        return features[0]
    return functools.reduce(lambda a, b: a * b, (math.pi - feature for feature in features))


def _mapped(data_map: Any, size: int) -> Expression:
    try:
        return Expression.of(data_map([Expression.column(k) for k in range(size)]))
    except TypeError as error:
        raise TypeError(
            "`data_map_func` must be a function as Qiskit takes it, from a list of symbols to a "
            f"formula of them. It may use arithmetic and NumPy's functions, but not JAX's: {error}"
        ) from error


@dataclasses.dataclass(frozen=True)
class PauliFeatureMap(CircuitEncoding):
    """Each repeat has a layout. Each Pauli has an angle, a formula of its block's features."""

    name = "pauli_feature_map"

    layouts: tuple[str | _Listed, ...]
    paulis: tuple[tuple[str, Expression], ...]
    paulis_must_fit: bool

    def circuit(self, width: int) -> ParametrisedCircuit:
        # Before the blocks are listed, which for a wide row would take very long.
        return _circuit(self, checks.qubit_count(width))


@functools.lru_cache(32)
def _circuit(feature_map: PauliFeatureMap, qubits: int) -> ParametrisedCircuit:
    builder = Builder()
    for repeat, layout in enumerate(feature_map.layouts):
        for wire in range(qubits):
            builder.gate("h", [wire])
        for word, formula in feature_map.paulis:
            if len(word) > qubits and feature_map.paulis_must_fit:
                raise ValueError(f"The Pauli {word} needs {len(word)} features, got {qubits}.")
            for block in _blocks(layout, len(word), qubits, repeat):
                # A word's last letter is on the block's first qubit.
                name, wires = rotation(word[::-1], block)
                if wires:
                    # Qiskit puts a phase gate on the parity: a rotation, and half of it overall.
                    angle = formula.on_columns(block)
                    builder.gate(name, wires, angle)
                    builder.gate(GLOBAL_PHASE, (), angle / 2)
    return builder.circuit(qubits, qubits)


def _blocks(layout: str | _Listed, size: int, qubits: int, repeat: int) -> list[tuple[int, ...]]:
    if isinstance(layout, _Listed):
        if layout.with_singles and size == 1:
            return _blocks("full", size, qubits, repeat)
        if layout.with_singles and size > 2:
            raise ValueError(f"A Pauli of {size} letters needs `entanglement` as a name or a dict.")
        if outside := [list(block) for block in layout.blocks if max(block) >= qubits]:
            raise ValueError(f"`entanglement` must name qubits below {qubits}, got {outside[0]}.")
        return [block for block in layout.blocks if len(block) == size]
    if layout == "full":
        return list(itertools.combinations(range(qubits), size))
    starts = list(range(qubits - size + 1))
    if layout == "reverse_linear":
        starts.reverse()
    elif layout == "pairwise" and size > 1:
        if size > 2:
            raise ValueError(f'The "pairwise" layout takes Paulis of 1 or 2 letters, got {size}.')
        starts = starts[::2] + starts[1::2]
    elif layout in ("circular", "sca") and size < qubits:
        shift = repeat if layout == "sca" else 0
        starts = [start - size + 1 - shift for start in range(qubits)]
    blocks = [tuple((start + k) % qubits for k in range(size)) for start in starts]
    return [block[::-1] for block in blocks] if layout == "sca" and repeat % 2 else blocks
