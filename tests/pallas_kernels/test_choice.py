"""Which route a GPU gets, and what the user is told."""

import pathlib
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._cli import doctor
from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import compiler, installed, launchers, rules
from qdp_jax.pallas_kernels.backend.target import Target
from tests.common import encoder
from tests.pallas_kernels.compiling import GPUS, kernel_calls, lower_as_installed

X = np.ones((5, 3), np.float32)


@pytest.fixture
def with_triton(monkeypatch):
    """Pretends to have a version of Triton."""
    monkeypatch.setattr(backends, "_warned_of", set())
    monkeypatch.setattr(launchers, "attributes", lambda *_: {})
    monkeypatch.setattr(launchers, "devices_like", lambda _: [])
    return lambda version: monkeypatch.setattr(installed, "triton_version", lambda: version)


def route(function=qdp_jax.phase, x=X, gpu=GPUS["sm_90"]):
    return "kernels" if kernel_calls(lower_as_installed(*gpu, function, x)) else "xla"


def card(kind, capability):
    return types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0+git1234"])
def test_with_triton_a_gpu_gets_the_kernels(version, with_triton):
    with_triton(version)
    assert route() == "kernels"


@pytest.mark.parametrize(("version", "found"), [(None, "not installed"), ("3.5.1", "at 3.5.1")])
def test_without_triton_there_is_one_warning(version, found, with_triton):
    with_triton(version)
    with pytest.warns(RuntimeWarning, match=r"plain-XLA.*pip install 'triton>=3\.6'") as warned:
        assert [route(), route(qdp_jax.iqp)] == ["xla", "xla"]
    assert len(warned) == 1
    with pytest.raises(ValueError, match=f"cannot run here: the triton package is {found}"):
        route(encoder("phase", 3, implementation="pallas"))


def without_a_rule(monkeypatch):
    monkeypatch.delitem(rules.RULES, "qdp_store")


def without_a_module(monkeypatch):
    for family in ("product", "diagonal"):
        monkeypatch.setitem(sys.modules, f"qdp_jax.pallas_kernels.{family}.states", None)


def without_a_launcher(monkeypatch):
    """The CPU stands in for a GPU whose XLA knows neither launcher."""
    monkeypatch.setattr(launchers, "devices_like", lambda _: jax.devices("cpu"))


def without_room(monkeypatch):
    def compile_too_large(launcher, request, programs):
        compiler.check_memory(request, {"shared": 1 << 20})

    monkeypatch.setattr(launchers, "attributes", compile_too_large)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_a_rule, "cannot lower `qdp_store`"),
        (without_a_module, "ModuleNotFoundError"),
        (without_a_launcher, "triton_kernel_call_ffi"),
        (without_room, "needs 1,048,576 bytes of shared memory, and sm_90 has 232,448"),
    ],
)
def test_a_kernel_that_cannot_be_compiled_gives_way(damage, cause, with_triton, monkeypatch):
    with_triton("3.6.0")
    damage(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"failed to compile.*{cause}") as warned:
        assert [route(), route(qdp_jax.iqp, np.ones((2, 21), np.float32))] == ["xla", "xla"]
    assert len(warned) == 1
    with pytest.raises((RuntimeError, ImportError)):
        route(encoder("phase", 3, implementation="pallas"))


_WITHOUT_PALLAS = """
import sys, warnings
import jax, jax.extend, numpy as np
sys.modules["jax.experimental.pallas"] = None

import qdp_jax
from qdp_jax.pallas_kernels.backend import installed

installed.triton_version = lambda: "3.6.0"

def loss(x):
    states = qdp_jax.iqp(x), qdp_jax.amplitude(x), qdp_jax.angle(x[:, :10])
    circuit = qdp_jax.Circuit(8).ry(x[:, :8]).cx([(0, 1)]).rx(x[:, 8:16])
    return qdp_jax.expectation(circuit, "X0 Z1").sum() + sum(s.real.sum() for s in states)

gpu = jax.sharding.AbstractDevice("NVIDIA H100 sm_90", None, "cuda")
mesh = jax.sharding.AbstractMesh((), (), abstract_device=gpu)
with jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings(record=True) as warned:
    traced = jax.jit(jax.value_and_grad(loss)).trace(np.ones((3, 36), np.float32))
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()
print(*(warning.message for warning in warned), sep="\\n")
"""


def test_a_jax_that_has_moved_pallas_gets_plain_xla():
    command, root = [sys.executable, "-c", _WITHOUT_PALLAS], pathlib.Path(__file__).parents[2]
    (warning,) = subprocess.check_output(command, cwd=root, text=True).splitlines()
    assert "plain-XLA forms on this GPU: a kernel failed to compile" in warning


_WITHOUT_PRIVATE_MODULES = """
import builtins
import jax, numpy as np, pytest

def refusing(name, scope=None, *others, original=builtins.__import__, **keywords):
    if name.startswith("jax._src") and (scope or {}).get("__name__", "").startswith("qdp_jax"):
        raise ImportError(f"JAX has renamed {name}")
    return original(name, scope, *others, **keywords)

builtins.__import__ = refusing
import qdp_jax
from tests.pallas_kernels.compiling import printed_kernels

x = np.float32([[3, 4]] * 2)
np.testing.assert_allclose(qdp_jax.amplitude(x), x / 5, atol=1e-6)
assert printed_kernels("sm_90", qdp_jax.amplitude, x)
mesh = jax.make_mesh((2,), "a", (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
with pytest.raises(ImportError, match="JAX has renamed"):
    qdp_jax.amplitude(jax.device_put(x, jax.NamedSharding(mesh, jax.P("a"))))
"""


def test_a_rename_of_private_modules_breaks_only_the_features_that_need_them():
    command = [sys.executable, "-c", _WITHOUT_PRIVATE_MODULES]
    subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("platform", "device", "architecture"),
    [
        ("cuda", card("NVIDIA GeForce RTX 3090", "8.6"), "sm_86"),
        ("cuda", card("NVIDIA L40S", "8.9"), "sm_89"),
        ("cuda", card("NVIDIA A10G", "8.6"), "sm_86"),
        ("cuda", card("A card of the future", "13.0"), "sm_130"),
        ("rocm", card("AMD Instinct MI300X", "gfx942:sramecc+:xnack-"), "gfx942"),
        ("rocm", card("AMD Radeon RX 7900 XTX", "gfx1100"), "gfx1100"),
        ("rocm", card("AMD Radeon RX 9070 XT", "gfx1201"), "gfx1201"),
    ],
)
def test_cards_that_jax_does_not_list(platform, device, architecture, with_triton, monkeypatch):
    """The default device is a CPU meanwhile."""
    with_triton("3.6.0")
    monkeypatch.setattr(installed, "local_devices", lambda _: [device])
    expected = Target(platform, device.device_kind, architecture)
    assert backends.target(None, platform, device) == expected
    with jax.default_device(jax.devices("cpu")[0]):
        assert route(gpu=(platform, device.device_kind)) == "kernels"


def test_a_card_too_old_for_triton():
    with pytest.raises(ValueError, match=r"Tesla T4 has 7\.5"):
        backends.target("pallas", "cuda", card("Tesla T4", "7.5"))


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("3.6.0", "ok      route: kernels for sm_89, started by XLA\n"),
        (None, "since the triton package is not installed (pip install"),
        ("3.2.0", "FAILED  route: plain XLA, which is slower, since the triton package is at"),
    ],
)
def test_the_doctor_names_the_route(version, line, with_triton, monkeypatch, capsys):
    with_triton(version)
    device = card("NVIDIA L4", "8.9")
    monkeypatch.setattr(installed, "local_devices", lambda _: [device])
    doctor._report("route", lambda: doctor._check_route(device))
    assert line in capsys.readouterr().out
