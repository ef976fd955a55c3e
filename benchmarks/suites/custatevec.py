"""The forward pass of `training_step`'s circuit, beside cuStateVec with fused gates.

Both sides make the final states of RY(x) and ten `StronglyEntanglingLayers` in complex64, and read
nothing out. Calls run back to back, by the wall clock. qdp_jax starts from the angles. cuStateVec's
matrices and tables are on the device beforehand, and so are the states of each half of the wires
after RY(x): its time is one outer product of those by CuPy, and then the layers, in three ways.

- "matrices": all gates are fused into matrices of 3 to 6 qubits. The rows are a batch, or the high
  bits of one state.
- "permutations": the rotations are fused so, and each ring of CNOTs is one permutation or a few.
- "updater": its own `SVUpdater` holds the gates, and fuses them during the call.

Each way is timed at its fastest setting. Needs a GPU, CuPy and `cuquantum-python-cu13`.
"""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks import timing, training_step

# The numbers of rows are powers of two, so that a batch is also one state of more qubits.
_SIZES = [(12, 4096), (16, 256), (20, 16), (24, 1)]
_MATRIX_QUBITS = 3, 4, 5, 6
_PERMUTATION_QUBITS = 8, 10, 12
_COMPLEX64 = 4  # CUDA_C_32F
_WORKSPACE_BYTES = 1 << 30  # Eight batches. A call that needs more is refused, and says so.
_TOLERANCE = 5e-5
_CNOT = np.eye(4)[[0, 3, 2, 1]]

Call = Callable[[], Any]


class Gate(NamedTuple):
    """The first wire is the lowest bit of the matrix's indices."""

    wires: tuple[int, ...]
    matrix: np.ndarray


class Way(NamedTuple):
    """`call()` queues a whole forward pass, and returns the CuPy array that will hold it."""

    setting: str
    call: Call


def run(quick: bool) -> Iterator[dict[str, Any]]:
    is_installed = all(map(importlib.util.find_spec, ["cupy", "cuquantum"]))
    if jax.default_backend() != "gpu" or not is_installed:
        print("custatevec needs a GPU, CuPy and cuQuantum; nothing was timed.", file=sys.stderr)
        return
    inputs = [training_step.inputs(*size) for size in ([(7, 4)] if quick else _SIZES)]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(_ours, inputs))
    errors = []
    for ours, (weights, x) in zip(programs, inputs, strict=True):
        with contextlib.ExitStack() as resources:
            row = _row(ours, _Peer(weights, x, resources))
        errors.append(row["states differ by"])
        yield {"qubits": x.shape[1], "rows": len(x)} | row
    if not np.max(errors) < _TOLERANCE:
        raise AssertionError(f"The two sides' states differ by {errors}.")


def _ours(inputs: tuple[np.ndarray, np.ndarray]) -> Call:
    def states(weights: jax.Array, x: jax.Array) -> jax.Array:
        circuit = qdp_jax.Circuit(x.shape[1]).ry(x)
        for number, layer in enumerate(weights):
            circuit = circuit.rot(layer).cx(models.ring(number, x.shape[1]))
        return circuit.state()

    arguments = jax.device_put(inputs)
    return functools.partial(jax.jit(states).lower(*arguments).compile(), *arguments)


def _row(ours: Call, peer: "_Peer") -> dict[str, Any]:
    found = {
        "matrices": peer.by_matrices(),
        "permutations": peer.by_permutations(),
        "updater": peer.by_updater(),
    }
    ways = {name: way for name, way in found.items() if way is not None}
    ms = timing.back_to_back_ms({"ours": ours}, 10, 5, jax.block_until_ready)["ours"]
    times = timing.back_to_back_ms({name: way.call for name, way in ways.items()}, 5, 3, peer.wait)
    expected = np.asarray(ours())
    errors = [np.linalg.norm(way.call().get() - expected, axis=1).max() for way in ways.values()]
    return {
        "ms": ms,
        "cuStateVec, ms": min(times.values()),
        "times as fast": min(times.values()) / ms,
        **{f"by {name}, ms": way_ms for name, way_ms in times.items()},
        **{name: way.setting for name, way in ways.items()},
        "states differ by": float(np.max(errors)),
    }


class _Peer:
    """cuStateVec's ways to run one circuit. All of them work on CUDA's default stream."""

    def __init__(self, weights: np.ndarray, x: np.ndarray, resources: contextlib.ExitStack) -> None:
        import cupy
        from cuquantum.bindings import custatevec

        self._cupy, self._api, self._resources = cupy, custatevec, resources
        self._handle = custatevec.create()
        resources.callback(custatevec.destroy, self._handle)
        self._rows, self._qubits = x.shape
        self._all_qubits = self._qubits + self._rows.bit_length() - 1
        self._states = cupy.empty((self._rows, 1 << self._qubits), np.complex64)
        self._low, self._high = (cupy.asarray(_after_ry(half)) for half in np.array_split(x, 2, 1))
        self._rotations = [
            [Gate((wire,), matrix) for wire, matrix in enumerate(layer)]
            for layer in np.asarray(jax.jit(models.rot_matrices)(weights))
        ]
        self._rings = [
            [Gate(pair, _CNOT) for pair in models.ring(number, self._qubits)]
            for number in range(len(weights))
        ]
        self._gates = _on_pairs(self._rotations, self._rings)
        self._workspace = cupy.empty(_WORKSPACE_BYTES, np.uint8)

    def wait(self, _: Any = None) -> None:
        self._cupy.cuda.runtime.deviceSynchronize()

    def by_matrices(self) -> Way | None:
        fused = {qubits: _fused(self._gates, qubits) for qubits in _MATRIX_QUBITS}

        def way(qubits: int, is_batched: bool) -> Way:
            steps = self._matrix_steps(fused[qubits], is_batched)
            setting = f"{len(steps)} of {qubits} qubits{', batched' if is_batched else ''}"
            return Way(setting, functools.partial(self._forward, self._states, steps))

        best = self._fastest(self._matrix_settings(), lambda *setting: [way(*setting).call])
        return None if best is None else way(*best)

    def by_permutations(self) -> Way | None:
        """The settings are chosen on one layer, since a wide permutation's table is large."""
        widths = {min(qubits, self._qubits) for qubits in (*_PERMUTATION_QUBITS, self._qubits)}
        for_rotations = self._fastest(
            self._matrix_settings(), functools.partial(self._rotation_steps, self._rotations[0])
        )
        for_rings = self._fastest(
            [(qubits,) for qubits in sorted(widths)],
            functools.partial(self._permutation_steps, self._rings[len(self._rings) // 2]),
        )
        if for_rotations is None or for_rings is None:
            return None
        steps = []
        for rotations, ring in zip(self._rotations, self._rings, strict=True):
            steps += self._rotation_steps(rotations, *for_rotations)
            steps += self._permutation_steps(ring, *for_rings)
        setting = f"of {for_rings[0]} qubits, between matrices of {for_rotations[0]}"
        return Way(setting, functools.partial(self._forward, self._states, steps))

    def by_updater(self) -> Way | None:
        way = functools.cache(self._updater_way)
        settings = [(qubits,) for qubits in (None, *_MATRIX_QUBITS[1:])]
        best = self._fastest(settings, lambda qubits: [way(qubits).call])
        return None if best is None else way(*best)

    def _matrix_settings(self) -> list[tuple[int, bool]]:
        batchings = (False, True) if self._rows > 1 else (False,)
        return [(qubits, is_batched) for qubits in _MATRIX_QUBITS for is_batched in batchings]

    def _fastest(self, settings: Sequence[Any], steps_of: Callable[..., list[Call]]) -> Any:
        """The setting whose steps take least time, or None if cuStateVec refuses them all."""
        times = {}
        for setting in settings:
            try:
                call = functools.partial(self._forward, self._states, steps_of(*setting))
                times[setting] = timing.wall_ms(lambda call=call: self.wait(call()), 3)
            except self._api.cuStateVecError as error:
                print(f"cuStateVec refuses the setting {setting}: {error}", file=sys.stderr)
        return min(times, key=times.__getitem__, default=None)

    def _forward(self, states: Any, steps: list[Call]) -> Any:
        table = states.reshape(self._rows, self._high.shape[1], self._low.shape[1])
        self._cupy.multiply(self._high[:, :, None], self._low[:, None, :], out=table)
        for step in steps:
            step()
        return states

    def _matrix_steps(self, gates: list[Gate], is_batched: bool) -> list[Call]:
        apply = self._apply_batched if is_batched else self._apply
        return [
            functools.partial(apply, wires, self._cupy.asarray(matrix)) for wires, matrix in gates
        ]

    def _rotation_steps(self, rotations: list[Gate], qubits: int, is_batched: bool) -> list[Call]:
        return self._matrix_steps(_fused(rotations, qubits), is_batched)

    def _permutation_steps(self, ring: list[Gate], qubits: int) -> list[Call]:
        steps: list[Call] = []
        for wires, group in _groups(ring, qubits):
            # A CNOT is its own inverse, so the reversed gates give the inverse permutation.
            table = _images(wires, group[::-1] if self._tables_hold_sources else group)
            steps.append(functools.partial(self._permute, wires, self._cupy.asarray(table)))
        return steps

    @functools.cached_property
    def _tables_hold_sources(self) -> bool:
        """Whether a table says where each amplitude comes from. cuStateVec's manual is silent."""
        states = self._cupy.asarray(np.arange(self._states.size, dtype=np.complex64))
        self._permute((0, 1), self._cupy.asarray(np.array([1, 2, 3, 0], np.int64)), states)
        return bool(states[:1].get()[0] == 1)

    def _apply(self, wires: tuple[int, ...], matrix: Any) -> None:
        self._api.apply_matrix(
            self._handle,
            self._states.data.ptr,
            _COMPLEX64,
            self._all_qubits,
            **self._matrix_arguments(wires),
            matrix=matrix.data.ptr,
        )

    def _apply_batched(self, wires: tuple[int, ...], matrix: Any) -> None:
        self._api.apply_matrix_batched(
            self._handle,
            self._states.data.ptr,
            _COMPLEX64,
            self._qubits,
            **self._matrix_arguments(wires),
            n_svs=self._rows,
            sv_stride=1 << self._qubits,
            map_type=self._api.MatrixMapType.BROADCAST,
            matrix_indices=0,
            matrices=matrix.data.ptr,
            n_matrices=1,
        )

    def _permute(self, wires: tuple[int, ...], table: Any, states: Any = None) -> None:
        self._api.apply_generalized_permutation_matrix(
            self._handle,
            (self._states if states is None else states).data.ptr,
            _COMPLEX64,
            self._all_qubits,
            **self._arguments(wires),
            permutation=table.data.ptr,
            diagonals=0,
            diagonals_data_type=_COMPLEX64,
        )

    def _matrix_arguments(self, wires: tuple[int, ...]) -> dict[str, Any]:
        return self._arguments(wires) | {
            "matrix_data_type": _COMPLEX64,
            "layout": self._api.MatrixLayout.ROW,
            "compute_type": self._api.ComputeType.COMPUTE_32F,
        }

    def _arguments(self, wires: tuple[int, ...]) -> dict[str, Any]:
        return {
            "adjoint": 0,
            "targets": wires,
            "n_targets": len(wires),
            "controls": 0,
            "control_bit_values": 0,
            "n_controls": 0,
            "extra_workspace": self._workspace.data.ptr,
            "extra_workspace_size_in_bytes": self._workspace.nbytes,
        }

    def _updater_way(self, qubits: int | None) -> Way:
        from cuquantum.bindings import custatevecEx as api

        on_exit, cuda = self._resources.callback, self._cupy.cuda
        wires = self._all_qubits
        layout = api.configure_state_vector_single_device(_COMPLEX64, wires, wires, 0, 0)
        on_exit(api.dictionary_destroy, layout)
        vector = api.state_vector_create_single_process(layout, 0, 0, 0)
        on_exit(api.state_vector_destroy, vector)
        _, address, _, _ = api.state_vector_get_resources_from_device_sub_sv(vector, 0)
        memory = cuda.MemoryPointer(cuda.UnownedMemory(address, self._states.nbytes, None, 0), 0)
        states = self._cupy.ndarray(self._states.shape, np.complex64, memory)

        name = api.SVUpdaterConfigName.DENSE_FUSION_SIZE
        items = [] if qubits is None else [api.SVUpdaterConfigItem(name, qubits)]
        options = api.configure_sv_updater(_COMPLEX64, items)
        on_exit(api.dictionary_destroy, options)
        updater = api.sv_updater_create(options, 0)
        on_exit(api.sv_updater_destroy, updater)
        form = _COMPLEX64, api.MatrixType.DENSE, self._api.MatrixLayout.ROW
        for pair, matrix in self._gates:
            api.sv_updater_enqueue_matrix(updater, matrix.ctypes.data, *form, 0, pair, 2, 0, 0, 0)
        steps: list[Call] = [functools.partial(api.sv_updater_apply, updater, vector, 0, 0)]
        setting = "its default" if qubits is None else f"fusing {qubits} qubits"
        return Way(setting, functools.partial(self._forward, states, steps))


def _after_ry(x: np.ndarray) -> np.ndarray:
    states = np.ones((len(x), 1), np.complex64)
    for half in x.T[:, :, None] / 2:
        states = np.hstack([states * np.cos(half), states * np.sin(half)])
    return states


def _on_pairs(rotations: list[list[Gate]], rings: list[list[Gate]]) -> list[Gate]:
    """The circuit, with each rotation fused into the next CNOT on its wire."""
    gates = []
    for layer, ring in zip(rotations, rings, strict=True):
        waiting = dict(enumerate(layer))
        for cnot in ring:
            before = [waiting.pop(wire) for wire in cnot.wires if wire in waiting]
            gates.append(Gate(cnot.wires, _product(cnot.wires, [*before, cnot])))
    return gates


def _fused(gates: list[Gate], qubits: int) -> list[Gate]:
    return [Gate(wires, _product(wires, group)) for wires, group in _groups(gates, qubits)]


def _groups(gates: list[Gate], qubits: int) -> Iterator[tuple[tuple[int, ...], list[Gate]]]:
    """Cuts a circuit into groups of at most so many wires, taking the largest that it can find."""
    while gates:
        options = (_grown(gates, first, qubits) for first in _ready(gates, []))
        taken = max(options, key=len)
        group = [gates[index] for index in taken]
        yield tuple(sorted({wire for gate in group for wire in gate.wires})), group
        gates = [gate for index, gate in enumerate(gates) if index not in taken]


def _grown(gates: list[Gate], first: int, qubits: int) -> list[int]:
    """The indices of a group that starts at one gate, and takes what adds the fewest wires."""
    taken, wires = [first], set(gates[first].wires)
    while ready := _ready(gates, taken):
        best = min(ready, key=lambda index: len(wires.union(gates[index].wires)))
        wires.update(gates[best].wires)
        if len(wires) > qubits:
            break
        taken.append(best)
    return taken


def _ready(gates: list[Gate], taken: list[int]) -> list[int]:
    """The indices of the gates that can come next."""
    ready, busy = [], set[int]()
    for index, gate in enumerate(gates):
        if index not in taken:
            if busy.isdisjoint(gate.wires):
                ready.append(index)
            busy.update(gate.wires)
    return ready


def _product(wires: tuple[int, ...], gates: list[Gate]) -> np.ndarray:
    """The matrix of these gates on these wires."""
    size = 1 << len(wires)
    product = np.eye(size).reshape(*[2] * len(wires), size)
    for gate in gates:
        axes = [wires[::-1].index(wire) for wire in gate.wires[::-1]]
        moved = np.moveaxis(product, axes, range(len(axes)))
        moved = (gate.matrix @ moved.reshape(len(gate.matrix), -1)).reshape(moved.shape)
        product = np.moveaxis(moved, range(len(axes)), axes)
    return np.ascontiguousarray(product.reshape(size, size), np.complex64)


def _images(wires: tuple[int, ...], cnots: list[Gate]) -> np.ndarray:
    """Where these CNOTs send each basis state of these wires. They are linear in its bits."""
    of_bits = 1 << np.arange(len(wires))
    for cnot in cnots:
        control, target = map(wires.index, cnot.wires)
        of_bits ^= (of_bits >> control) % 2 << target
    images = np.zeros(1 << len(wires), np.int64)
    for bit, image in enumerate(of_bits):
        np.bitwise_xor(images[: 1 << bit], image, out=images[1 << bit : 2 << bit])
    return images
