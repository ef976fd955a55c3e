"""PennyLane's operations as the stages of a simulation, and the arrays that those take."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import scipy.sparse

from qdp_jax._encodings.families.base import Encoding
from qdp_jax.compat import _presets
from qdp_jax.compat._pennylane import embeddings
from qdp_jax.compat._translation.layers import GLOBAL_PHASE, Layer, Layers, rotation
from qdp_jax.compat._translation.simulation import Gates, Matrix, Stage, Start

# By exact type: an operation of the user's own may share a name with one, or derive from it.
_GATES = {
    **{qml.H: "h", qml.X: "x", qml.Y: "y", qml.Z: "z", qml.S: "s", qml.T: "t", qml.SX: "sx"},
    **{qml.CNOT: "cx", qml.CY: "cy", qml.CZ: "cz", qml.SWAP: "swap", qml.Toffoli: "ccx"},
    **{qml.RX: "rx", qml.RY: "ry", qml.RZ: "rz", qml.PhaseShift: "p"},
    **{qml.CRX: "crx", qml.CRY: "cry", qml.CRZ: "crz", qml.ControlledPhaseShift: "cp"},
    **{qml.IsingXX: "rxx", qml.IsingYY: "ryy", qml.IsingZZ: "rzz"},
}
_OTHER_GATES = qml.Rot, qml.MultiRZ, qml.PauliRot, qml.GlobalPhase, qml.Identity
# Decomposing these goes through angles that are inexact, and have no derivative in places.
_MATRICES = qml.QubitUnitary, qml.SpecialUnitary, qml.DiagonalQubitUnitary
_CONTROLLED = (
    qml.ops.Controlled,
    qml.ops.ControlledOp,
    qml.ControlledQubitUnitary,
    qml.MultiControlledX,
)
# What PennyLane's graph-based decomposition may aim for.
GATE_NAMES = {kind.__name__ for kind in (*_GATES, *_OTHER_GATES, *_MATRICES)}


def is_supported(op: Any) -> bool:
    """Whether the operation runs as it is. PennyLane decomposes the others."""
    kind = type(op)
    if kind in _GATES or kind in _OTHER_GATES or kind in (qml.AngleEmbedding, qml.IQPEmbedding):
        return True
    if kind in (qml.StronglyEntanglingLayers, qml.BasicEntanglerLayers):
        (gate,) = (value for name, value in op.hyperparameters.items() if name != "ranges")
        if kind is qml.BasicEntanglerLayers:
            return gate in (qml.RX, qml.RY, qml.RZ)
        return gate in (qml.CNOT, qml.CY, qml.CZ)
    if isinstance(op, (*_MATRICES, qml.Projector)) or _has_controlled_matrix(op):
        return True
    return op.has_matrix and (_is_fixed_root(op) or not op.has_decomposition)


def _is_fixed_root(op: Any) -> bool:
    """Whether it holds a fractional power that `default.qubit` takes by its principal value.

    The decomposition multiplies the angle instead, which for a large angle is another root.
    `default.qubit` uses that one only where the angle is trained.
    """
    if not isinstance(op, qml.ops.SymbolicOp):
        return False
    if isinstance(op, qml.ops.Pow):
        if any(map(qml.math.requires_grad, (op.z, *op.data))):
            return False
        if np.any(np.real(qml.math.toarray(op.z)) % 1):
            return True
    return _is_fixed_root(op.base)


def _has_controlled_matrix(op: Any) -> bool:
    """Whether it is a controlled gate whose decomposition would be long, or inexact."""
    if type(op) not in _CONTROLLED:
        return False
    if isinstance(op.base, _MATRICES) or (_is_fixed_root(op.base) and op.base.has_matrix):
        return True
    most = 1 if len(op.control_wires) == 1 else 2
    return op.base.has_matrix and 1 <= len(op.base.wires) <= most


def may_start(op: Any) -> bool:
    """Whether, as the first operation, it is taken as an encoder or a state."""
    if type(op) is qml.IQPEmbedding:
        return op.hyperparameters["n_repeats"] > 0
    return bool(op.wires) and (
        type(op) is qml.AngleEmbedding or isinstance(op, qml.operation.StatePrepBase)
    )


def translate(
    operations: Sequence[Any], numbers: Mapping[Any, int]
) -> tuple[tuple[Stage, ...], list[Any]]:
    """The stages, and their arrays in the parameters' own frameworks.

    `numbers` maps wires to numbers. If the first operation `may_start`, its wires have the lowest.
    """
    translation = _Translation()
    for position, op in enumerate(operations):
        if not position and may_start(op):
            translation.start(op)
        else:
            translation.add(op, [numbers[wire] for wire in op.wires])
    translation.flush()
    return tuple(translation.stages), translation.arrays


class _Translation:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.arrays: list[Any] = []
        self._pending = Layers()

    def start(self, op: Any) -> None:
        qubits = len(op.wires)
        encoding: Encoding | None = None
        if type(op) is qml.AngleEmbedding:
            axis = op.hyperparameters["rotation"].__name__[-1]
            encoding = embeddings.AngleEmbedding("big", qubits, axis)
        elif type(op) is qml.IQPEmbedding:
            repeats = op.hyperparameters["n_repeats"]
            pairs = _presets.checked_pairs("pattern", _pattern(op))
            encoding = embeddings.IqpEmbedding("big", repeats, entanglement=pairs)
        elif isinstance(op, qml.BasisState):
            encoding = embeddings.BitString("big", qubits)
        if encoding is not None or isinstance(op, qml.StatePrep):
            array = op.data[0]
        else:
            array = qml.math.reshape(op.state_vector(), (-1,))
        if scipy.sparse.issparse(array):
            array = array.toarray().ravel()
        self._append(Start(encoding, qubits), array)

    def add(self, op: Any, wires: list[int]) -> None:
        kind = type(op)
        if kind in _GATES:
            self._gate(_GATES[kind], wires, *op.data)
        elif kind is qml.Rot:
            for name, angle in zip(("rz", "ry", "rz"), op.data, strict=True):
                self._gate(name, wires, angle)
        elif kind in (qml.MultiRZ, qml.PauliRot):
            name, moved = rotation(op.hyperparameters.get("pauli_word", "Z" * len(wires)), wires)
            self._gate(name or GLOBAL_PHASE, moved, op.data[0] if name else op.data[0] / -2)
        elif kind is qml.GlobalPhase:
            self._gate(GLOBAL_PHASE, (), -op.data[0])
        elif kind in _TEMPLATES:
            _TEMPLATES[kind](self, op, _tensor(op.data[0]), wires)
        elif _has_controlled_matrix(op):
            count = len(op.control_wires)
            controls = tuple(zip(wires[:count], map(bool, op.control_values), strict=True))
            self._append(Matrix(tuple(wires[count:]), controls), _matrix(op.base))
        elif kind is not qml.Identity:
            self._append(Matrix(tuple(wires), (), isinstance(op, qml.Projector)), _matrix(op))

    def flush(self) -> None:
        for layer, angles in self._pending.finished():
            self.stages.append(Gates(layer, bool(angles)))
            if angles:
                self.arrays.append(qml.math.stack(angles, axis=-1))
        self._pending = Layers()

    def _gate(self, name: str, wires: Sequence[int], angle: Any = None) -> None:
        # Angles that all rows share stay apart from the others, since they cost less.
        angle = _tensor(angle)
        self._pending.add(name, wires, angle, (type(angle), getattr(angle, "shape", ())))

    def _append(self, stage: Stage, array: Any) -> None:
        self.flush()
        self.stages.append(stage)
        self.arrays.append(_tensor(array))

    def _layer(self, name: str, places: Sequence[Sequence[int]], angles: Any) -> None:
        if places:
            self._append(Gates(Layer(name, tuple(map(tuple, places))), True), angles)

    def _ring(self, name: str, wires: list[int], reach: int, count: int) -> None:
        for k in range(count):
            self._gate(name, (wires[k], wires[(k + reach) % len(wires)]))

    def _angle_embedding(self, op: Any, x: Any, wires: list[int]) -> None:
        self._layer(_GATES[op.hyperparameters["rotation"]], _each(wires), x)

    def _iqp_embedding(self, op: Any, x: Any, wires: list[int]) -> None:
        pairs = _pattern(op)
        products = x[..., [i for i, _ in pairs]] * x[..., [j for _, j in pairs]] if pairs else None
        for _ in range(op.hyperparameters["n_repeats"]):
            for place in _each(wires):
                self._gate("h", place)
            self._layer("rz", _each(wires), x)
            self._layer("rzz", [(wires[i], wires[j]) for i, j in pairs], products)

    def _strongly_entangling(self, op: Any, weights: Any, wires: list[int]) -> None:
        name = _GATES[op.hyperparameters["imprimitive"]]
        for number, reach in enumerate(op.hyperparameters["ranges"]):
            self._layer("rot", _each(wires), weights[..., number, :, :])
            self._ring(name, wires, reach, len(wires) if len(wires) > 1 else 0)

    def _basic_entangler(self, op: Any, weights: Any, wires: list[int]) -> None:
        name = _GATES[op.hyperparameters["rotation"]]
        for number in range(qml.math.shape(weights)[-2]):
            self._layer(name, _each(wires), weights[..., number, :])
            self._ring("cx", wires, 1, len(wires) if len(wires) > 2 else len(wires) - 1)


_TEMPLATES: dict[type, Callable[..., None]] = {
    qml.AngleEmbedding: _Translation._angle_embedding,
    qml.IQPEmbedding: _Translation._iqp_embedding,
    qml.StronglyEntanglingLayers: _Translation._strongly_entangling,
    qml.BasicEntanglerLayers: _Translation._basic_entangler,
}


def _each(wires: list[int]) -> list[tuple[int, ...]]:
    return list(itertools.combinations(wires, 1))


def _pattern(op: Any) -> list[list[int]]:
    return [op.wires.indices(list(pair)) for pair in op.hyperparameters["pattern"]]


def _tensor(value: Any) -> Any:
    return qml.math.stack(list(map(_tensor, value))) if isinstance(value, list | tuple) else value


def _matrix(op: Any) -> Any:
    return op.matrix() if op.has_matrix else np.asarray(op.sparse_matrix().toarray())
