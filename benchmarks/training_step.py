"""One training step of a PennyLane QNode, which differs between devices only in their name.

The job: RY(x) on each qubit, `StronglyEntanglingLayers`, the mean square of every ⟨Z⟩, and its
gradient in the weights, in complex64.

`default.qubit` takes minutes to compile it, so it does so in processes of its own, which save the
programs under `build/`. The suites start them if need be. To get that done beside other work:

    python -m benchmarks.training_step 12 256 &
"""

import argparse
import functools
import multiprocessing
import os
import pathlib
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

LAYERS = 10
# PennyLane's two ways to run a batch.
WAYS = "broadcast", "vmap"
_SAVED = pathlib.Path(__file__).parents[1] / "build" / "training_step"


class Step(NamedTuple):
    """`call()` gives the loss and its gradient. The seconds include tracing."""

    call: Callable[[], tuple[jax.Array, jax.Array]]
    compile_seconds: float


def inputs(qubits: int, rows: int, layers: int = LAYERS) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the rows."""
    random = np.random.default_rng(0)
    weights = random.uniform(0, 2 * np.pi, (layers, qubits, 3))
    return weights.astype(np.float32), random.uniform(0, np.pi, (rows, qubits)).astype(np.float32)


def qnode(device_name: str, qubits: int) -> Callable[..., Any]:
    import pennylane as qml

    # Loading our device lets the newest JAX trace PennyLane, and so `default.qubit` too.
    from qdp_jax.compat.pennylane import QubitDevice

    if device_name == "qdp_jax.qubit":
        # What the name stands for, since a checkout that is not installed has no entry point.
        device = QubitDevice(wires=qubits)
    else:
        device = qml.device(device_name, wires=qubits)

    @qml.qnode(device)
    def circuit(weights: Any, x: Any) -> Any:
        qml.AngleEmbedding(x, range(qubits), rotation="Y")
        qml.StronglyEntanglingLayers(weights, range(qubits))
        return [qml.expval(qml.Z(wire)) for wire in range(qubits)]

    return circuit


def _compile(device_name: str, way: str, *size: int) -> tuple[Any, float]:
    circuit, arguments = qnode(device_name, size[0]), jax.device_put(inputs(*size))
    model = jax.vmap(circuit, (None, 0)) if way == "vmap" else circuit

    def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.mean(jnp.square(jnp.stack(model(weights, x))))

    start = time.perf_counter()
    program = jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile()
    return program, time.perf_counter() - start


def step(device_name: str, way: str, qubits: int, rows: int, layers: int = LAYERS) -> Step:
    """Compiles in this process."""
    program, seconds = _compile(device_name, way, qubits, rows, layers)
    return Step(functools.partial(program, *jax.device_put(inputs(qubits, rows, layers))), seconds)


def _path(way: str, *size: int) -> pathlib.Path:
    parts = jax.devices()[0].device_kind, jax.__version__, way, *size
    return _SAVED / ("-".join(map(str, parts)).replace(" ", "_") + ".pickle")


def _save(way: str, *size: int) -> None:
    program, seconds = _compile("default.qubit", way, *size)
    print(f"default.qubit by {way} compiled in {seconds:.1f} s", flush=True)
    path = _path(way, *size)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_bytes(pickle.dumps((serialize_executable.serialize(program), seconds)))
    unfinished.replace(path)


def _save_missing(ways: tuple[str, ...], *size: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    missing = [way for way in ways if not _path(way, *size).exists()]
    processes = [spawn.Process(target=_save, args=(way, *size)) for way in missing]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("default.qubit's step did not compile.")


def peer_steps(qubits: int, rows: int, layers: int = LAYERS) -> dict[str, Step]:
    """`default.qubit`'s step in each way that has been saved, or in all if none has."""
    size = qubits, rows, layers
    if not any(_path(way, *size).exists() for way in WAYS):
        _save_missing(WAYS, *size)
    steps, arguments = {}, jax.device_put(inputs(*size))
    for way in WAYS:
        if (path := _path(way, *size)).exists():
            saved, seconds = pickle.loads(path.read_bytes())
            program = serialize_executable.deserialize_and_load(
                *saved, execution_devices=jax.devices()[:1]
            )
            steps[way] = Step(functools.partial(program, *arguments), seconds)
    return steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compiles and saves default.qubit's step.")
    parser.add_argument("qubits", type=int)
    parser.add_argument("rows", type=int)
    parser.add_argument("--layers", type=int, default=LAYERS)
    options = parser.parse_args()
    _save_missing(WAYS, options.qubits, options.rows, options.layers)
