"""What holds without PyTorch or CuPy."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core.jax_internals import array_from_capsule
from qdp_jax._interop import tensors_in
from tests import oracle
from tests.interop.common import ROOT, Producer, python


@pytest.mark.parametrize("layout", [np.s_[:], np.s_[::2, ::-1], np.s_[1:, 1:]])
def test_any_producer_on_the_host(layout):
    x = oracle.sample("amplitude", 2, (5,), dtype=np.float64)[layout] * 1e300
    assert oracle.error(qdp_jax.encode(Producer(x)), oracle.amplitude(x)) < 5e-6


def test_a_bfloat16_producer():
    x = jax.device_put(np.array([[3, 4]], jnp.bfloat16), jax.devices("cpu")[0])
    assert oracle.error(qdp_jax.encode(Producer(x)), np.array([[0.6, 0.8]])) < 5e-6


def test_a_producer_on_another_kind_of_device():
    class Elsewhere(Producer):
        def __dlpack_device__(self):
            return 8, 0

    class Stuck(Elsewhere):
        def __dlpack__(self, **keywords):
            raise BufferError("no copies")

    with pytest.warns(RuntimeWarning, match="copied through the host"):
        states = qdp_jax.encode(Elsewhere(np.array([3.0, 4.0])))
    assert oracle.error(states, np.array([0.6, 0.8])) < 5e-6
    with pytest.raises(TypeError, match=r"Stuck on DLPack device 8:0.*no copies"):
        qdp_jax.encode(Stuck(None))


@pytest.mark.parametrize("data", [{"x": 1}, None, {1.0}, iter([1.0])], ids=type)
def test_an_unsupported_type_is_named(data):
    with pytest.raises(TypeError, match=rf"{type(data).__name__}\. Pass a list.*PyTorch or CuPy"):
        qdp_jax.encode(data)


def test_a_capsule_keeps_its_memory_and_its_64_bits():
    cpu = jax.devices("cpu")[0]
    with jax.enable_x64(True):
        source = jax.device_put(np.array([3e300, 4e300]), cpu)
    array = array_from_capsule(source.__dlpack__(), cpu, None)
    assert array.unsafe_buffer_pointer() == source.unsafe_buffer_pointer()
    assert oracle.error(qdp_jax.encode(array), np.array([0.6, 0.8])) < 5e-6


def test_wide_device_arrays_with_x64_off():
    """A tensor on a GPU reaches `encode` as such an array."""
    with jax.enable_x64(True):
        angles, indices = jnp.full((2, 3, 1), 1e8 + 1), jnp.array([5, 2**32 + 5])
        small = jnp.array([5, 7])
    other = jax.devices("cpu")[-1]
    states = qdp_jax.encode(angles, encoding="angle", device=other)
    assert (states.dtype, states.device) == (np.complex64, other)
    assert oracle.error(states, oracle.angle(np.asarray(angles))) < 5e-6
    with pytest.raises(ValueError, match=r"Row 1 .*got 4294967301"):
        qdp_jax.encode(indices, 3, "basis")
    with pytest.raises(ValueError, match="must fit"):
        qdp_jax.encode(indices, encoding=lambda rows: rows * 2)
    with pytest.warns(RuntimeWarning, match="not states"):
        doubled = qdp_jax.encode(small, encoding=lambda rows: rows * 2)
    np.testing.assert_array_equal(doubled, [10, 14])


SETTING = """
import os, sys
import qdp_jax
before = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")
import qdp_jax.compat.qumat
print(before, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
assert not {"torch", "cupy", "pyarrow"} & set(sys.modules)
import jax
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
"""


def test_importing_the_drop_in_turns_preallocation_off():
    assert python("-c", SETTING, cwd=ROOT).strip() == "None false"


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
    ],
)
def test_preallocation_is_turned_off_unless_chosen(chosen, expected):
    with mock.patch.dict(os.environ, chosen, clear=True):
        tensors_in.share_gpu_memory.__wrapped__()
        assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected
