"""PennyLane's operations as the stages of a simulation, and the arrays that those take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import scipy.sparse
from pennylane.devices import preprocess

from qdp_jax._circuits.gates import GATES
from qdp_jax._encodings.families.base import Encoding
from qdp_jax.compat import _presets
from qdp_jax.compat._pennylane import embeddings, exponentials, matrices, parameters
from qdp_jax.compat._translation.layers import GLOBAL_PHASE, Layer, Layers, rotation
from qdp_jax.compat._translation.simulation import Gates, Matrix, Stage, Start

# By exact type: an operation of the user's own may share a name with one, or derive from it.
_GATES = {getattr(qml, kind.pennylane): kind.name for kind in GATES.values() if kind.pennylane}
_OTHER_GATES = qml.MultiRZ, qml.PauliRot, qml.GlobalPhase, qml.Identity
# What PennyLane's graph-based decomposition may aim for.
_TARGETS = {kind.__name__ for kind in (*_GATES, *_OTHER_GATES, *matrices.GIVEN, qml.StatePrep)}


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
    if exponentials.is_rotation(op):
        return False
    return isinstance(op, qml.StatePrep) or matrices.is_matrix(op)


@qml.transform
def decompose(tape: Any) -> Any:
    """Leaves only operations that are supported."""
    return preprocess.decompose(
        tape,
        is_supported,
        decomposer=_decomposition,
        target_gates=_TARGETS,
        num_work_wires=0,
        name="qdp_jax.qubit",
    )


def _decomposition(op: Any) -> list[Any]:
    with qml.QueuingManager.stop_recording():
        return (
            [exponentials.as_rotation(op)] if exponentials.is_rotation(op) else op.decomposition()
        )


def may_start(op: Any) -> bool:
    """Whether, as the first operation, it is taken as an encoder or a state."""
    if type(op) is qml.IQPEmbedding:
        return op.hyperparameters["n_repeats"] > 0
    return bool(op.wires) and (
        type(op) is qml.AngleEmbedding or isinstance(op, qml.operation.StatePrepBase)
    )


def translate(
    operations: Sequence[Any], numbers: Mapping[Any, int], real: np.dtype
) -> tuple[tuple[Stage, ...], list[Any]]:
    """The stages, and their arrays in the parameters' own frameworks.

    `numbers` maps wires to numbers. If the first operation `may_start`, its wires have the lowest.
    `real` is the type of the simulation's angles.
    """
    translation = _Translation(numbers, real)
    for position, op in enumerate(operations):
        if position == 0 and may_start(op) and not _has_large_products(op, real):
            translation.start(op)
        else:
            translation.add(op)
    translation.flush()
    return tuple(translation.stages), translation.arrays


def _has_large_products(op: Any, real: np.dtype) -> bool:
    """Whether the encoder, which would round NumPy features first, would miss their products."""
    if type(op) is not qml.IQPEmbedding or real == np.float64:
        return False
    x = parameters.tensor(op.data[0])
    return isinstance(x, np.ndarray) and x.itemsize == 8 and bool(np.any(np.abs(x) > 2 * np.pi))


class _Translation:
    def __init__(self, numbers: Mapping[Any, int], real: np.dtype) -> None:
        self._numbers, self._real = numbers, real
        self._used_wires: set[Any] = set()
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
        if type(op) is qml.AngleEmbedding:
            array = parameters.as_angles(parameters.tensor(op.data[0]), self._real)
        else:
            array = _amplitudes(op) if encoding is None else op.data[0]
        self._append(Start(encoding, qubits), array)
        self._used_wires.update(op.wires)

    def add(self, op: Any) -> None:
        kind, wires = type(op), [self._numbers[wire] for wire in op.wires]
        if kind is qml.Rot:
            # One by one, since only some of its angles may have a batch axis.
            for axis, angle in zip("ZYZ", op.data, strict=True):
                self._rotation(axis, wires, angle)
        elif kind in _GATES:
            self._gate(_GATES[kind], wires, *op.data)
        elif kind in (qml.MultiRZ, qml.PauliRot):
            letters = op.hyperparameters.get("pauli_word", "Z" * len(wires))
            self._rotation(letters, wires, op.data[0])
        elif kind is qml.GlobalPhase:
            self._gate(GLOBAL_PHASE, (), -parameters.tensor(op.data[0]))
        elif kind in _TEMPLATES:
            _TEMPLATES[kind](self, op, parameters.tensor(op.data[0]), wires)
        elif isinstance(op, qml.StatePrep):
            self._later_state(op, wires)
        elif matrices.is_controlled_matrix(op):
            count = len(op.control_wires)
            controls = tuple(zip(wires[:count], map(bool, op.control_values), strict=True))
            self._append(Matrix(tuple(wires[count:]), controls), matrices.matrix(op.base))
        elif kind is not qml.Identity:
            stage = Matrix(tuple(wires), normalises=isinstance(op, qml.Projector))
            self._append(stage, matrices.matrix(op))
        if kind not in (qml.Identity, qml.GlobalPhase):
            self._used_wires.update(op.wires)

    def flush(self) -> None:
        for layer, angles in self._pending.finished():
            self.stages.append(Gates(layer, bool(angles)))
            if angles:
                stacked = qml.math.stack(angles, axis=-1)
                self.arrays.append(parameters.as_angles(stacked, self._real))
        self._pending = Layers()

    def _gate(self, name: str, wires: Sequence[int], angle: Any = None) -> None:
        # Angles that all rows share stay apart from the others, since they cost less.
        angle = parameters.tensor(angle)
        self._pending.add(name, wires, angle, (type(angle), getattr(angle, "shape", ())))

    def _rotation(self, letters: str, wires: Sequence[int], angle: Any) -> None:
        name, moved = rotation(letters, wires)
        if moved:
            self._gate(name, moved, angle)
        else:
            self._gate(GLOBAL_PHASE, (), parameters.tensor(angle) / -2)

    def _later_state(self, op: Any, wires: list[int]) -> None:
        if self._used_wires.isdisjoint(op.wires):
            # The decomposition has no derivative where amplitudes are 0. It too ignores the norm.
            self._append(Matrix(tuple(wires), normalises=True), _amplitudes(op)[..., None])
            return
        parts = qml.tape.QuantumScript(op.decomposition())
        (gates,), _ = decompose(parts)
        for gate in gates.operations:
            self.add(gate)

    def _append(self, stage: Stage, array: Any) -> None:
        self.flush()
        self.stages.append(stage)
        self.arrays.append(parameters.tensor(array))

    def _layer(self, name: str, places: Sequence[Sequence[int]], angles: Any) -> None:
        if places:
            layer = Layer(name, tuple(map(tuple, places)))
            self._append(Gates(layer, has_angles=True), parameters.as_angles(angles, self._real))

    def _ring(self, name: str, wires: list[int], reach: int, count: int) -> None:
        for k in range(count):
            self._gate(name, (wires[k], wires[(k + reach) % len(wires)]))

    def _angle_embedding(self, op: Any, x: Any, wires: list[int]) -> None:
        self._layer(_GATES[op.hyperparameters["rotation"]], _each(wires), x)

    def _iqp_embedding(self, op: Any, x: Any, wires: list[int]) -> None:
        # As floats, since products of integers overflow.
        x, pairs = x * 1.0, _pattern(op)
        products = x[..., [i for i, _ in pairs]] * x[..., [j for _, j in pairs]] if pairs else None
        for _ in range(op.hyperparameters["n_repeats"]):
            for place in _each(wires):
                self._gate(_GATES[qml.H], place)
            self._layer(_GATES[qml.RZ], _each(wires), x)
            self._layer(_GATES[qml.IsingZZ], [(wires[i], wires[j]) for i, j in pairs], products)

    def _strongly_entangling(self, op: Any, weights: Any, wires: list[int]) -> None:
        name = _GATES[op.hyperparameters["imprimitive"]]
        for number, reach in enumerate(op.hyperparameters["ranges"]):
            self._layer(_GATES[qml.Rot], _each(wires), weights[..., number, :, :])
            self._ring(name, wires, reach, len(wires) if len(wires) > 1 else 0)

    def _basic_entangler(self, op: Any, weights: Any, wires: list[int]) -> None:
        name = _GATES[op.hyperparameters["rotation"]]
        for number in range(qml.math.shape(weights)[-2]):
            self._layer(name, _each(wires), weights[..., number, :])
            self._ring(_GATES[qml.CNOT], wires, 1, len(wires) if len(wires) > 2 else len(wires) - 1)


_TEMPLATES: dict[type, Callable[..., None]] = {
    qml.AngleEmbedding: _Translation._angle_embedding,
    qml.IQPEmbedding: _Translation._iqp_embedding,
    qml.StronglyEntanglingLayers: _Translation._strongly_entangling,
    qml.BasicEntanglerLayers: _Translation._basic_entangler,
}


def _each(wires: list[int]) -> list[tuple[int, ...]]:
    return [(wire,) for wire in wires]


def _pattern(op: Any) -> list[list[int]]:
    return [op.wires.indices(list(pair)) for pair in op.hyperparameters["pattern"]]


def _amplitudes(op: Any) -> Any:
    if not isinstance(op, qml.StatePrep):
        return qml.math.reshape(op.state_vector(), (-1,))
    (state,) = op.data
    return state.toarray().ravel() if scipy.sparse.issparse(state) else parameters.tensor(state)
