"""A tape's operations as the stages of a simulation, and the arrays that those take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import scipy.sparse

from qdp_jax._circuits.gates import PAULI_ROTATION, UNITARY, Gate
from qdp_jax._circuits.matrices import MAX_WIRES
from qdp_jax._encodings.families.base import Encoding
from qdp_jax.compat import _presets
from qdp_jax.compat._pennylane import embeddings, matrices, noise, operations, parameters
from qdp_jax.compat._pennylane.gathering import Form, Gathering, Place
from qdp_jax.compat._pennylane.operations import TABLE
from qdp_jax.compat._pennylane.simulation import Gates, Product, Stage, Start

Wires = tuple[int, ...]


def may_start(op: Any) -> bool:
    """Whether, as the first operation, it is taken as an encoder or a state."""
    if type(op) is qml.IQPEmbedding:
        return op.hyperparameters["n_repeats"] > 0
    return bool(op.wires) and isinstance(op, qml.operation.StatePrepBase)


def translate(
    listed: Sequence[Any], numbers: Mapping[Any, int], real: np.dtype
) -> tuple[tuple[Stage, ...], list[Any]]:
    """The stages, and the simulation's arrays for them, in the parameters' own framework.

    `numbers` maps wires to numbers. If the first operation `may_start`, its wires have the lowest.
    `real` is the type of the simulation's angles.
    """
    translation = _Translation(numbers, real)
    for position, op in enumerate(listed):
        if position == 0 and may_start(op) and not _has_large_products(op, real):
            translation.start(op)
        else:
            translation.add(op)
    return translation.finished()


def _has_large_products(op: Any, real: np.dtype) -> bool:
    """Whether the encoder, which would round NumPy features first, would miss their products."""
    if type(op) is not qml.IQPEmbedding or real == np.float64:
        return False
    x = parameters.tensor(op.data[0])
    return isinstance(x, np.ndarray) and x.itemsize == 8 and bool(np.any(np.abs(x) > 2 * np.pi))


@functools.lru_cache(1 << 14)
def _gate(name: str, places: tuple[Wires, ...], letters: str = "") -> Gate:
    """One object for equal gates, so that tapes of one structure compare quickly."""
    return Gate(name, places, letters, has_gate_axis=name != PAULI_ROTATION)


class _Run(NamedTuple):
    """Gates in order, and a place for each of those that has angles."""

    gates: list[Gate]
    places: list[Place]


class _Translation:
    def __init__(self, numbers: Mapping[Any, int], real: np.dtype) -> None:
        self._numbers, self._real = numbers, real
        self._angles = Gathering(real)
        self._run = _Run([], [])
        self._stages: list[Start | Product | _Run] = [self._run]
        self._arrays: list[Any] = []
        self._used_wires: set[int] = set()

    def finished(self) -> tuple[tuple[Stage, ...], list[Any]]:
        stages: list[Stage] = []
        for stage in self._stages:
            if not isinstance(stage, _Run):
                stages.append(stage)
            elif stage.gates or not stages:
                stages.append(Gates(tuple(stage.gates), self._angles.columns_of(stage.places)))
        return tuple(stages), [*self._angles.joined(), *self._arrays]

    def start(self, op: Any) -> None:
        wires = tuple(range(len(op.wires)))
        self._used_wires.update(wires)
        encoding: Encoding | None = None
        if type(op) is qml.IQPEmbedding:
            repeats = op.hyperparameters["n_repeats"]
            pairs = _presets.checked_pairs("pattern", _pattern(op))
            encoding = embeddings.IqpEmbedding("big", repeats, entanglement=pairs)
        elif isinstance(op, qml.BasisState):
            bits = op.data[0]
            if isinstance(bits, np.ndarray) and bits.ndim == 1 and set(bits.tolist()) <= {0, 1}:
                self._layer("x", [(wire,) for wire in wires if bits[wire]])
                return
            encoding = embeddings.BitString("big", len(wires))
        self._stages.clear()
        self._append(
            Start(encoding, len(wires)), _amplitudes(op) if encoding is None else op.data[0]
        )

    def add(self, op: Any) -> None:
        kind, wires = type(op), tuple([self._numbers[wire] for wire in op.wires.labels])
        if kind in _IN_THREE:
            # One by one, since only some of its angles may have a batch axis.
            for name, angle in zip(_IN_THREE[kind], op.data, strict=True):
                self._layer(name, [wires], self._angles.add(angle))
        elif kind in TABLE:
            row = TABLE[kind]
            self._run.gates.append(_gate(row.name, (wires,)))
            if row.angles:
                self._run.places.append(self._angles.add(op.data[0], divisor=row.divisor))
        elif kind in (qml.MultiRZ, qml.PauliRot):
            letters = op.hyperparameters.get("pauli_word", "Z" * len(wires))
            self._rotation(letters, wires, self._angles.add(op.data[0]))
        elif kind is qml.GlobalPhase:
            self._rotation("", (), self._angles.add(op.data[0], divisor=0.5))
        elif kind in noise.CHANNELS:
            self._run.gates.extend(noise.gates_of(op, wires))
        elif kind is qml.ApproxTimeEvolution:
            self._product_formula(op)
        elif kind in _TEMPLATES:
            _TEMPLATES[kind](self, op, parameters.tensor(op.data[0]), wires)
        elif isinstance(op, qml.StatePrep):
            self._later_state(op, wires)
        elif matrices.is_controlled_matrix(op):
            count = len(op.control_wires)
            self._matrix(op.base, wires[count:], wires[:count], tuple(map(bool, op.control_values)))
        elif kind is not qml.Identity:
            self._matrix(op, wires, (), ())
        if kind not in (qml.Identity, qml.GlobalPhase):
            self._used_wires.update(wires)

    def _layer(
        self, name: str, places: Sequence[Wires], angles: Place | None = None, offset: int = 0
    ) -> None:
        if places:
            self._run.gates.append(_gate(name, tuple(places)))
            if angles is not None:
                self._run.places.append(angles._replace(offset=offset))

    def _rotation(self, letters: str, wires: Wires, angle: Place) -> None:
        moved = tuple(wire for letter, wire in zip(letters, wires, strict=True) if letter != "I")
        self._run.gates.append(_gate(PAULI_ROTATION, (moved,), letters.replace("I", "")))
        self._run.places.append(angle)

    def _matrix(self, op: Any, wires: Wires, controls: Wires, values: tuple[bool, ...]) -> None:
        is_small = 1 <= len(wires) <= MAX_WIRES
        if is_small and type(op) is qml.SpecialUnitary and matrices.has_real_generator(op):
            place = self._angles.add(op.data[0], 1, Form.GENERATOR)
        else:
            matrix = parameters.tensor(matrices.matrix(op))
            if not is_small or not matrices.is_unitary(op, matrix, self._real):
                pairs = tuple(zip(controls, values, strict=True))
                self._append(Product(wires, pairs, isinstance(op, qml.Projector)), matrix)
                return
            place = self._angles.add(matrix, 2, Form.MATRIX)
        self._run.gates.append(Gate(UNITARY, (wires[::-1] + controls,), control_values=values))
        self._run.places.append(place)

    def _later_state(self, op: Any, wires: Wires) -> None:
        if self._used_wires.isdisjoint(wires):
            # The decomposition has no derivative where amplitudes are 0. It too ignores the norm.
            self._append(Product(wires, normalises=True), _amplitudes(op)[..., None])
            return
        for gate in operations.decomposed(qml.tape.QuantumScript(op.decomposition())).operations:
            self.add(gate)

    def _append(self, stage: Start | Product, array: Any) -> None:
        if any(gate.is_noisy for gate in self._run.gates):
            raise qml.exceptions.DeviceError(
                "Postselection, a later StatePrep, and matrices that are not unitary or have over "
                f"{MAX_WIRES} wires, are not supported after noise with qdp_jax.qubit."
            )
        self._run = _Run([], [])
        self._stages += [stage, self._run]
        self._arrays.append(parameters.tensor(array))

    def _product_formula(self, op: Any) -> None:
        terms = {word: x for word, x in op.hyperparameters["hamiltonian"].pauli_rep.items() if word}
        time, repeats = op.data[-1], op.hyperparameters["n"]
        if not terms:
            return
        weights = qml.math.convert_like(2 / repeats * np.array(list(terms.values())), time)
        place = self._angles.add(time * weights, 1)
        for _ in range(repeats):
            for offset, word in enumerate(terms):
                wires = tuple([self._numbers[wire] for wire in word])
                self._rotation("".join(word.values()), wires, place._replace(offset=offset))

    def _singles_and_doubles(self, op: Any, weights: Any, wires: Wires) -> None:
        singles, doubles = (
            [tuple([self._numbers[wire] for wire in group]) for group in op.hyperparameters[name]]
            for name in ("singles", "doubles")
        )
        bits = op.hyperparameters["hf_state"]
        self._layer("x", [(wire,) for wire, bit in zip(wires, bits, strict=True) if bit])
        for row, places, offset in (
            (TABLE[qml.DoubleExcitation], doubles, len(singles)),
            (TABLE[qml.SingleExcitation], singles, 0),
        ):
            self._layer(row.name, places, self._angles.add(weights, 1, divisor=row.divisor), offset)

    def _angle_embedding(self, op: Any, x: Any, wires: Wires) -> None:
        name = TABLE[op.hyperparameters["rotation"]].name
        self._layer(name, _each(wires), self._angles.add(x, 1))

    def _iqp_embedding(self, op: Any, x: Any, wires: Wires) -> None:
        # As floats, since products of integers overflow.
        x, pairs, products = x * 1.0, _pattern(op), None
        if pairs:
            firsts, seconds = (list(each) for each in zip(*pairs, strict=True))
            products = self._angles.add(x[..., firsts] * x[..., seconds], 1)
        features = self._angles.add(x, 1)
        for _ in range(op.hyperparameters["n_repeats"]):
            self._layer("h", _each(wires))
            self._layer("rz", _each(wires), features)
            self._layer("rzz", [(wires[i], wires[j]) for i, j in pairs], products)

    def _strongly_entangling(self, op: Any, weights: Any, wires: Wires) -> None:
        name, place = TABLE[op.hyperparameters["imprimitive"]].name, self._angles.add(weights, 3)
        for number, reach in enumerate(op.hyperparameters["ranges"]):
            self._layer("rot", _each(wires), place, 3 * len(wires) * number)
            self._layer(name, _ring(wires, reach) if len(wires) > 1 else [])

    def _basic_entangler(self, op: Any, weights: Any, wires: Wires) -> None:
        name, place = TABLE[op.hyperparameters["rotation"]].name, self._angles.add(weights, 2)
        for number in range(weights.shape[-2]):
            self._layer(name, _each(wires), place, len(wires) * number)
            self._layer("cx", _ring(wires, 1) if len(wires) > 2 else _ring(wires, 1)[:-1])


_IN_THREE = {qml.Rot: ("rz", "ry", "rz"), qml.CRot: ("crz", "cry", "crz")}
_TEMPLATES: dict[type, Callable[..., None]] = {
    qml.AllSinglesDoubles: _Translation._singles_and_doubles,
    qml.AngleEmbedding: _Translation._angle_embedding,
    qml.IQPEmbedding: _Translation._iqp_embedding,
    qml.StronglyEntanglingLayers: _Translation._strongly_entangling,
    qml.BasicEntanglerLayers: _Translation._basic_entangler,
}


def _each(wires: Wires) -> list[Wires]:
    return [(wire,) for wire in wires]


def _ring(wires: Wires, reach: int) -> list[Wires]:
    return [(wire, wires[(k + reach) % len(wires)]) for k, wire in enumerate(wires)]


def _pattern(op: Any) -> list[list[int]]:
    return [op.wires.indices(list(pair)) for pair in op.hyperparameters["pattern"]]


def _amplitudes(op: Any) -> Any:
    if not isinstance(op, qml.StatePrep):
        return qml.math.reshape(op.state_vector(), (-1,))
    (state,) = op.data
    return state.toarray().ravel() if scipy.sparse.issparse(state) else parameters.tensor(state)
