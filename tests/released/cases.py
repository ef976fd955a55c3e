"""What `record.py` stores and the tests repeat, in public names, so that any release runs it."""

import argparse
import contextlib
import functools
import importlib
import inspect
from unittest import mock

import numpy as np

import qdp_jax
from qdp_jax.compat import pennylane, qiskit, qumat
from tests.readers import samples

MODULES = ["qdp_jax", "qdp_jax.torch"]
MODULES += [f"qdp_jax.compat.{name}" for name in ("pennylane", "qiskit", "qumat")]
ROWS = np.array([[0.3, -1.2, 2.0], [1.5, 0.4, -0.7]], np.float32)
FOUR = np.array([[0.5, 0.5, -0.5, 0.5], [0, 0.6, 0, 0.8]], np.float32)
BITS = np.array([[1, 0, 1], [0, 1, 1]], np.int32)
# Each encoding, its `num_qubits`, and rows that it takes.
ENCODINGS = {
    **{name: (name, None, ROWS) for name in ("amplitude", "angle", "phase", "iqp", "iqp_z")},
    "basis": ("basis", 2, np.array([3, 1], np.int32)),
    "padded amplitude": (qdp_jax.amplitude, 3, ROWS),
    "big-endian angle": (functools.partial(qdp_jax.angle, order="big"), None, ROWS),
    "product_state": (qdp_jax.product_state, None, FOUR.reshape(2, 2, 2)),
    "diagonal_state": (functools.partial(qdp_jax.diagonal_state, pair=ROWS[0]), None, ROWS),
    "amplitude_embedding": (pennylane.amplitude_embedding, None, FOUR),
    "padded embedding": (functools.partial(pennylane.amplitude_embedding, pad_with=1), 2, ROWS),
    "angle_embedding": (functools.partial(pennylane.angle_embedding, rotation="Y"), None, ROWS),
    "basis_embedding": (pennylane.basis_embedding, 3, BITS),
    "iqp_embedding": (functools.partial(pennylane.iqp_embedding, n_repeats=2), None, ROWS),
    "raw_feature_vector": (qiskit.raw_feature_vector, None, FOUR),
    "z_feature_map": (qiskit.z_feature_map, None, ROWS),
    "zz_feature_map": (functools.partial(qiskit.zz_feature_map, entanglement="linear"), 3, ROWS),
}
SAMPLES = np.random.default_rng(0).uniform(0, 3, (24, 2))
FORMATS = list(samples.WRITERS)


def public(module_name):
    module = importlib.import_module(module_name)
    return {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}


def signatures(module_name):
    """The parameters of each public function and method: name, kind and default."""
    functions = {}
    for name, value in public(module_name).items():
        if inspect.isfunction(value):
            functions[name] = value
        elif inspect.isclass(value):
            for key, method in inspect.getmembers(value, inspect.isfunction):
                is_public = key == "__init__" or not key.startswith("_")
                if is_public and method.__module__.startswith("qdp_jax"):
                    functions[f"{name}.{key}"] = method
    return {
        name: [
            f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}"
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
    }


def flags():
    """For each subcommand and flag: its count of values, default, need, and choices."""
    from qdp_jax._cli import main  # The command's entry point.

    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse as called, contextlib.suppress(SystemExit):
        main([])
    commands = called.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        f"{command} {flag}": [action.nargs, action.default, action.required, action.choices or []]
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def loader(folder, name):
    """Over two files that hold several times the shuffle buffer. Labels are the rows' numbers."""
    x = samples.matrix(150)
    paths = [samples.write(folder, name, x[:80], "a"), samples.write(folder, name, x[80:], "b")]
    options = {"shuffle": True, "seed": 7, "shuffle_buffer": 32, "labels": np.arange(len(x))}
    return qdp_jax.Loader(paths, batch_size=10, **options), x


def encoders():
    from qdp_jax.torch import Encoder

    return {name: Encoder(*case[:2]) for name, case in ENCODINGS.items()}


def classifier():
    from sklearn.svm import SVC

    kernel = functools.partial(qdp_jax.fidelity_kernel, encoding=qdp_jax.angle)
    return SVC(kernel=kernel).fit(SAMPLES, SAMPLES[:, 0] > SAMPLES[:, 1])


def objects():
    """Everything else that can be pickled, without PyTorch or scikit-learn."""
    try:
        qdp_jax.encode([[1, 2], [0, 0]])
    except ValueError as raised:
        error = raised
    names = [name for name in MODULES if name != "qdp_jax.torch"]
    return {
        "names": {key: value for name in names for key, value in public(name).items()},
        "encodings": {name: case[0] for name, case in ENCODINGS.items()},
        "error": error,
        "host array": qdp_jax.HostArray(ROWS),
        "stats": type(qdp_jax.upload_stats())(5, 4, 3, 2.0, 1),
        "data loader": qumat.QuantumDataLoader(num_qubits=2, batch_size=2, total_batches=1),
        "benchmark": qumat.QdpBenchmark().qubits(2).batches(1, 2),
        "result": qumat.ThroughputResult(1.0, 2.0),
        "engine": qumat.TritonAmdEngine(precision="f64"),
    }
