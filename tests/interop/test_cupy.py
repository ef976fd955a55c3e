import numpy as np
import pytest

import qdp_jax
from qdp_jax._interop import tensors_in
from qdp_jax.compat.qumat import QdpEngine
from tests import oracle

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

X = oracle.sample("amplitude", 2, (4,))
AWKWARD = {
    "plain": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-2],
    "4 bytes in": lambda a: a.ravel()[1:13].reshape(3, 4),
    "float64": lambda a: a.astype("float64") * 1e300,
    "no rows": lambda a: a[:0],
}


def stall():
    """Keeps the current stream busy for about a fifth of a second."""
    body = "long long t = clock64(); while (clock64() - t < 400000000) {}"
    cupy.RawKernel(f'extern "C" __global__ void stall() {{ {body} }}', "stall")((1,), (1,), ())


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays(kind):
    array = AWKWARD[kind](cupy.asarray(X))
    assert oracle.error(qdp_jax.encode(array), oracle.amplitude(array.get())) < 5e-6


def test_memory_is_shared_both_ways():
    array = cupy.asarray(X)
    assert tensors_in.as_array(array).unsafe_buffer_pointer() == array.data.ptr
    states = qdp_jax.encode(array)
    assert cupy.from_dlpack(states).data.ptr == states.unsafe_buffer_pointer()
    for result in (states, QdpEngine().encode(array, 2)):
        assert oracle.error(cupy.from_dlpack(result).get(), oracle.amplitude(X)) < 5e-6


def test_side_streams_in_and_out():
    values, array = cupy.asarray(X), cupy.ones(X.shape, np.float32)
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    qdp_jax.amplitude(tensors_in.as_array(array.copy())).copy().block_until_ready()
    cupy.from_dlpack(qdp_jax.encode(array)).copy()
    cupy.cuda.Device().synchronize()
    with producer:
        stall()
        array[...] = values
        assert not producer.done
        borrowed = tensors_in.as_array(array)
        states = qdp_jax.amplitude(borrowed)
    with consumer:
        copy = cupy.from_dlpack(states).copy()
    consumer.synchronize()
    assert oracle.error(copy.get(), oracle.amplitude(X)) < 5e-6
