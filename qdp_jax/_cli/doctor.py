"""Show the devices and versions, and test that the kernels and the handlers run."""

import argparse
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable

import jax
import numpy as np

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.readout import expectation
from qdp_jax._cli.terminal import one_line, version
from qdp_jax._core import backends, cpu_engine
from qdp_jax._core.options import Implementation
from qdp_jax._encodings.registry import NAMED
from qdp_jax._upload import slots
from qdp_jax._upload.arrays import upload
from qdp_jax._upload.stats import upload_stats
from qdp_jax.pallas_kernels.backend import installed, launchers

_QUBITS = 10
# A file that shows a GPU's driver to be loaded, and the extra that lets JAX use it.
_DRIVERS = {
    "/dev/nvidiactl": ("NVIDIA", "qdp-jax[cuda13], or qdp-jax[cuda12] for a driver before 580"),
    "/dev/kfd": ("AMD", "qdp-jax[rocm]"),
}
_OPTIONAL = {"torch": ".pt files", "protobuf": ".pb files"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if any check fails."


def run(arguments: argparse.Namespace) -> int:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("qdp-jax", "jax", "jaxlib", *_plugins(), "numpy", "pyarrow"):
        print(f"{package} {version(package)}")
    print(f"triton {installed.triton_version() or 'not installed'} (for kernels on a GPU)")
    for package, use in _OPTIONAL.items():
        print(f"{package} {version(package)} (for {use}: qdp-jax[{package}])")
    print()
    if not _report("backend", _check_backend, "Check the driver and JAX_PLATFORMS, or unset it."):
        return 1
    passed = [_report("GPU", _check_gpu_is_used)]
    for device in jax.local_devices():
        memory = (device.memory_stats() or {}).get("bytes_limit")
        print(
            f"\n{device}: {device.device_kind}" + (f", {memory / 2**30:.1f} GiB" if memory else "")
        )
        checks = {
            "route": (_check_route, ""),
            "encoders": (_check_encoders, "Upgrade qdp-jax, or pass implementation='xla'."),
            "circuits": (_check_circuits, "Upgrade qdp-jax, or pass implementation='xla'."),
            "upload handler": (_check_handler, "Until then, uploads are several times slower."),
        }
        for name, (check, advice) in checks.items():
            passed.append(_report(name, functools.partial(check, device), advice))
    return 0 if all(passed) else 1


def _report(name: str, check: Callable[[], str], advice: str = "") -> bool:
    try:
        print(f"ok      {name}: {check()}", flush=True)
    except Exception as error:  # Whatever goes wrong here is the finding.
        print(f"FAILED  {name}: {one_line(error).rstrip('.')}. {advice}".rstrip(), flush=True)
        return False
    return True


def _plugins() -> list[str]:
    names = (distribution.name or "" for distribution in importlib.metadata.distributions())
    return sorted({name for name in names if re.match("jax[-_](cuda|rocm)", name)})


def _check_backend() -> str:
    return f"{jax.default_backend()}, {jax.local_device_count()} local device(s)"


def _check_gpu_is_used() -> str:
    if jax.default_backend() == "gpu":
        return "in use"
    for path, (vendor, extra) in _DRIVERS.items():
        if os.path.exists(path):
            if chosen := jax.config.values["jax_platforms"]:
                return f"left unused, as JAX_PLATFORMS={chosen} asks"
            raise RuntimeError(f"an {vendor} driver is loaded, but JAX has no GPU. Install {extra}")
    return "no NVIDIA or AMD driver is loaded"


def _check_route(device: jax.Device) -> str:
    if device.platform == "cpu":
        if obstacle := cpu_engine.obstacle():
            raise RuntimeError(f"plain XLA, which is slower, since {obstacle}")
        instructions, threads = cpu_engine.default_settings()
        limit = f", on at most {threads} thread(s)" if threads else ""
        return f"the native engine, with {instructions.upper()} instructions{limit}"
    if device.platform != "gpu":
        return "plain XLA, as on any device but a CPU or a GPU"
    if obstacle := backends.device_obstacle(device):
        raise RuntimeError(f"plain XLA, which is slower, since {obstacle}")
    target = backends.device_target(device)
    assert target is not None
    launcher = launchers.NAMES[launchers.chosen(target)]
    return f"kernels for {target.architecture}, started by {launcher}"


def _check_encoders(device: jax.Device) -> str:
    """Runs each family of kernels, and compares its states with NumPy's."""
    implementation = "xla" if backends.device_obstacle(device) else "pallas"
    rng = np.random.default_rng(0)
    bits = np.arange(2**_QUBITS)[:, None] >> np.arange(_QUBITS) & 1
    i, j = np.triu_indices(_QUBITS, 1)
    terms = np.hstack([bits, bits[:, i] * bits[:, j]])
    hadamard = (-1.0) ** (bits @ bits.T) / 2**_QUBITS
    for name, width, reference in [
        ("amplitude", 2**_QUBITS, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
        ("phase", _QUBITS, lambda x: np.exp(1j * x @ bits.T) / 2 ** (_QUBITS / 2)),
        ("iqp", terms.shape[1], lambda x: np.exp(1j * x @ terms.T) @ hadamard),
    ]:
        x = rng.normal(size=(4, width)).astype(np.float32)
        with jax.default_device(device):
            states = NAMED[name](jax.device_put(x, device), implementation=implementation)
        error = np.linalg.norm(np.asarray(states) - reference(x.astype(float)), axis=1).max()
        if not error <= 5e-6:
            raise RuntimeError(f"{name} gives wrong states, at a distance of {error:.1e}")
    form = "the Pallas kernels" if implementation == "pallas" else "the plain-XLA forms"
    return f"{form} ran, and agree with NumPy"


def _check_circuits(device: jax.Device) -> str:
    """After a chain of CNOTs, the last wire's ⟨Z⟩ is the product of the cosines of all angles."""
    implementation: Implementation = "xla"
    if device.platform == "cpu" and not cpu_engine.obstacle():
        implementation = "native"
    elif not backends.device_obstacle(device):
        implementation = "pallas"

    def value(x: jax.Array) -> jax.Array:
        chain = [(wire, wire + 1) for wire in range(_QUBITS - 1)]
        circuit = Circuit(_QUBITS, implementation=implementation).ry(x).cx(chain)
        return expectation(circuit, f"Z{_QUBITS - 1}")

    x = np.linspace(0.1, 0.6, _QUBITS, dtype=np.float32)
    with jax.default_device(device):
        actual = np.hstack(jax.jit(jax.value_and_grad(value))(jax.device_put(x, device)))
    error = np.abs(actual - np.cos(x).prod() * np.hstack([1, -np.tan(x)])).max()
    if not error <= 1e-5:
        raise RuntimeError(f"a value or its gradient is wrong by {error:.1e}")
    return f"a value and its gradient are right, with implementation={implementation!r}"


def _check_handler(device: jax.Device) -> str:
    if problem := slots.handler_problem(device):
        raise RuntimeError(problem)
    values = np.random.default_rng(0).random(2**22, np.float32)
    before = upload_stats().staged_bytes
    arrived = np.asarray(upload(values, device=device))
    if upload_stats().staged_bytes - before < values.nbytes:
        raise RuntimeError("it loads, but an upload went round it")
    if not np.array_equal(arrived, values):
        raise RuntimeError("it changed the values that it moved")
    return f"it moved {values.nbytes >> 20} MiB intact"
