"""What users of commit 8fa724e could store, and how each thing is used once it is loaded.

The pickles name this module's functions, so those stay here under their names. Paths are relative
to the recorded folder.
"""

import functools
import itertools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import qdp_jax
from qdp_jax import Circuit, TextFormat
from qdp_jax.compat import pennylane, qiskit
from tests.released.cases import ROWS

TABLE = np.random.default_rng(1).uniform(0.1, 3, (12, 3)).round(2)
CLASSES = TABLE[:, 0] > TABLE[:, 1]
SPECTRA = TextFormat(
    delimiter=";", header=True, skip_rows=1, decimal=",", null_values=[-999], encoding="cp1252"
)
COMMANDS = [
    "encode table.parquet -o states.npy -e angle --labels kind labels.npy",
    "encode table.csv -o real_states.npy --columns a b --dtype float64",
    "kernel table.csv -o gram.npy -e phase --columns @0:3",
]


def big_endian_circuit(rows):
    return Circuit(rows.shape[-1], order="big").ry(rows).cx((0, 1))


def doubled(rows):
    return 2 * rows


def readout(rows):
    return qdp_jax.expectation(big_endian_circuit(rows), ["Z0", "Z1"])


def write_inputs():
    kinds = np.where(CLASSES, "yes", "no").tolist()
    table = pa.table({"a": TABLE[:, 0], "b": TABLE[:, 1], "c": TABLE[:, 2], "kind": kinds})
    pq.write_table(table, "table.parquet", row_group_size=6)
    lines = [",".join(map(str, row.values())) for row in table.to_pylist()]
    pathlib.Path("table.csv").write_text("\n".join(["a,b,c,kind", *lines, ""]))
    spectra = "Größe\n400;410\n0,5;-999\n1,5;2\n3;0,25\n"
    pathlib.Path("spectra.txt").write_text(spectra, encoding="cp1252")


def every_gate(circuit, angles):
    """Each gate method, on one place and on several. `angles(shape)` makes a gate's angles."""
    pairs = [(0, 1), (2, 0)]
    circuit = circuit.ry(angles((3,)))
    for name in "h x y z s t sx".split():
        circuit = getattr(getattr(circuit, name)(1), name)([2, 0])
    for name in "rx ry rz p".split():
        circuit = getattr(getattr(circuit, name)(angles(()), 1), name)(angles((2,)), [2, 0])
    circuit = circuit.rot(angles((3,)), 2).rot(angles((3, 3)))
    for name in "cx cy cz swap".split():
        circuit = getattr(getattr(circuit, name)((1, 2)), name)(pairs)
    for name in "crx cry crz cp rxx ryy rzz".split():
        circuit = getattr(getattr(circuit, name)(angles(()), (1, 2)), name)(angles((2,)), pairs)
    circuit = circuit.ccx((2, 0, 1)).ccx([(0, 1, 2), (1, 2, 0)])
    for pauli in ("I", "X1", "Y0", "Z2", "Y2 X0", "X0 Y1 Z2"):
        circuit = circuit.pauli_rotation(angles(()), pauli)
    return circuit


def circuits():
    random = np.random.default_rng(2)

    def shared(shape):
        return random.uniform(-3, 3, shape).astype(np.float32)

    def for_two_rows(shape):
        return jnp.asarray(shared((2, *shape)))

    initial = np.asarray(qdp_jax.phase(ROWS))
    small = Circuit(3).h().rx(ROWS).cx((0, 2))
    return {
        "no gates": Circuit(2),
        "every gate, NumPy angles": every_gate(Circuit(3), shared),
        "every gate, JAX batches, big": every_gate(Circuit(3, order="big"), for_two_rows),
        "every gate, adjoint": every_gate(Circuit(3), shared).adjoint(),
        "Python's numbers": Circuit(2).ry(0.4).rz(100.5, 0).rot(1, 1).rx([1, 2]).cp(7, (0, 1)),
        "batches that broadcast": Circuit(3).ry(shared((2, 1, 3))).rz(shared((4,)), 1),
        "NumPy initial states": Circuit(3, initial=initial, order="big").then(small.adjoint()),
        "a JAX initial state": Circuit(3, initial=jnp.asarray(initial[0])).then(small),
        "made under vmap": jax.vmap(lambda angle: small.ry(angle, 1))(shared((4,))),
        "options": Circuit(1, dtype="complex64", invalid="zero", implementation="xla").ry(
            np.array([0.5, np.nan]), 0
        ),
    }


def wide_circuits():
    return {
        "float64 angles": Circuit(3).ry(TABLE[:2]).rzz(jnp.asarray(TABLE[2, 0]), (0, 2)),
        "complex128 by name": Circuit(2, dtype="complex128").h().rz(ROWS[0, :2]),
    }


def encodings():
    pauli_map = functools.partial(qiskit.pauli_feature_map, paulis=["Y", "XZ"], reps=1)
    return {"pauli_feature_map": pauli_map, "a user's function": big_endian_circuit}


def _started(loader, batches):
    list(itertools.islice(loader, batches))
    return loader


def loaders():
    loader = functools.partial(qdp_jax.Loader, batch_size=4)
    shuffled = {"shuffle": True, "seed": 3, "shuffle_buffer": 8}
    return {
        "an array": _started(loader(TABLE, "angle", labels=np.arange(12), **shuffled), 1),
        "a table": loader(pq.read_table("table.parquet"), columns=["c", "a"], prefetch=0),
        "Parquet": _started(loader("table.parquet", "angle", labels="kind", **shuffled), 2),
        "text": _started(loader("table.csv", big_endian_circuit, labels=3, transform=doubled), 1),
        "a TextFormat": loader("spectra.txt", format=SPECTRA, nulls="fill_zero"),
        "the command's states": loader("states.npy", device=jax.devices("cpu")[0]),
    }


def _qiskit_circuit():
    from qiskit.circuit import ParameterVector, QuantumCircuit

    x = ParameterVector("x", 3)
    circuit = QuantumCircuit(2, global_phase=x[0] / 2)
    circuit.h(0)
    circuit.ry(2 * x[0] + 0.3, 1)
    circuit.rzz(x[1] * x[2].sin(), 0, 1)
    circuit.u(x[2], 0.2, x[1], 0)
    return circuit


def qiskit_functions():
    from qiskit.circuit.library import zz_feature_map

    circuits = {"expressions": _qiskit_circuit(), "a feature map": zz_feature_map(3, reps=1)}
    return {name: qiskit.from_circuit(circuit) for name, circuit in circuits.items()}


def torch_functions():
    import torch

    from qdp_jax.torch import Encoder, as_torch

    return {
        "options": Encoder("phase", 3, dtype=torch.complex128, invalid="zero"),
        "a user's function": Encoder(big_endian_circuit),
        "in a model": torch.nn.Sequential(
            torch.nn.Tanh(), Encoder(encodings()["pauli_feature_map"])
        ),
        "as_torch": as_torch(readout),
    }


def torch_loaders():
    import torch

    from qdp_jax.torch import Loader

    options = {"batch_size": 4, "labels": torch.arange(12), "device": "cpu"}
    return {"an array": _started(Loader(TABLE, "angle", **options), 1)}


def qiskit_encoders():
    from qdp_jax.torch import Encoder

    circuit = _qiskit_circuit()
    return {"a circuit": Encoder(circuit), "from_circuit": Encoder(qiskit.from_circuit(circuit))}


def _fitted(models):
    return {name: model.fit(TABLE, CLASSES) for name, model in models.items()}


def models():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVR

    from qdp_jax.sklearn import FidelityKernel, PauliFeatures, ProjectedKernel

    def ridge(*arguments, **keywords):
        return make_pipeline(PauliFeatures(*arguments, **keywords), Ridge(0.1))

    observables = ["Z0", "Y1 Z2", {"Z2": 0.5, "Y0": 2}]
    projected = ProjectedKernel("angle", scale=[0.5, 1, 2], gamma=0.3)
    return _fitted(
        {
            "FidelityKernel": SVR(kernel=FidelityKernel(qiskit.zz_feature_map, scale=0.2)),
            "shots": KernelRidge(kernel=FidelityKernel("angle", shots=16, random_state=0)),
            "ProjectedKernel": GaussianProcessRegressor(projected, alpha=0.01, optimizer=None),
            "PauliFeatures": ridge("angle", scale=0.5),
            "a PennyLane preset": ridge(pennylane.angle_embedding),
            "a PennyLane preset's observables": ridge(
                pennylane.angle_embedding, observables=observables
            ),
            "a big-endian encoder": ridge(functools.partial(qdp_jax.angle, order="big")),
            "a big-endian circuit": ridge(big_endian_circuit),
            "a big-endian circuit's observables": ridge(
                big_endian_circuit, observables=observables
            ),
        }
    )


def qiskit_models():
    from sklearn.svm import SVR

    from qdp_jax.sklearn import FidelityKernel

    return _fitted({"a circuit": SVR(kernel=FidelityKernel(_qiskit_circuit()))})


def devices():
    return {"two wires": pennylane.QubitDevice(wires=["b", "a"], seed=5)}


def _on_device(device):
    import pennylane as qml

    tape = qml.tape.QuantumScript([qml.RY(0.3, "a"), qml.RX(1.1, "b")], [qml.probs()])
    return qml.execute([tape], device)[0]


def _two_epochs(loader):
    """The states of the rest of this epoch and of the next, beside any labels as numbers."""
    rows = []
    for batch in itertools.chain(loader, loader):
        if isinstance(batch, tuple):
            labels = np.asarray(batch[1])
            numbers = labels if labels.dtype.kind == "i" else labels == "yes"
            batch = np.column_stack([batch[0], numbers.astype(np.float32)])
        rows.append(np.asarray(batch))
    return np.concatenate(rows)


def _on_tensors(function):
    import torch

    return function(torch.from_numpy(ROWS)).numpy()


class Group(NamedTuple):
    """Things that are pickled together. `make` gives them by name, and `use` gives one's result."""

    make: Callable[[], dict[str, Any]]
    use: Callable[[Any], Any]
    needs: tuple[str, ...] = ()
    x64: bool = False


GROUPS = {
    "circuits": Group(circuits, Circuit.state),
    "wide_circuits": Group(wide_circuits, Circuit.state, x64=True),
    "encodings": Group(encodings, lambda encoding: qdp_jax.encode(ROWS, encoding=encoding)),
    "text_formats": Group(
        lambda: {"every argument": SPECTRA},
        lambda text: qdp_jax.read("spectra.txt", format=text, nulls="fill_zero"),
    ),
    "loaders": Group(loaders, _two_epochs),
    "qiskit_functions": Group(qiskit_functions, lambda made: made(ROWS).state(), ("qiskit",)),
    "torch_functions": Group(torch_functions, _on_tensors, ("torch",)),
    "torch_loaders": Group(torch_loaders, _two_epochs, ("torch",)),
    "qiskit_encoders": Group(qiskit_encoders, _on_tensors, ("qiskit", "torch")),
    "devices": Group(devices, _on_device, ("pennylane",)),
    "models": Group(models, lambda model: model.predict(ROWS), ("sklearn",)),
    "qiskit_models": Group(qiskit_models, lambda model: model.predict(ROWS), ("qiskit", "sklearn")),
}
