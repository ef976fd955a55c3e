"""Which loads are printed as inline PTX, and that they read the same values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import look_ups, ops
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.target import Target
from tests.pallas_kernels.compiling import GPUS, machine_code, printed_kernels

COUNT = look_ups.LEAST_COUNT
TARGET = Target(*GPUS["sm_90"], "sm_90")


def weighted_sums(target, table, count=COUNT, mask=None, stores=False, aliases=None):
    """Each row of the result is the sum of k times column k of the table."""

    def kernel(table_ref, out_ref):
        rows = ops.positions(len(table), 0)
        total = sum(k * ops.load(table_ref, rows, k, mask and rows < mask) for k in range(count))
        lines = jnp.broadcast_to(total, table.shape)
        ops.store(table_ref if stores else out_ref, rows, ops.positions(32, 1), lines)

    options = {"programs": 1, "warps": 2, "target": target, "aliases": aliases}
    return launch(kernel, [table], [table], name="sums", **options)[0]


@pytest.mark.parametrize(
    ("gpu", "rows", "dtype", "options", "expected"),
    [
        ("sm_90", 16, "uint32", {}, COUNT),
        ("sm_90", 16, "uint32", {"count": COUNT - 1}, 0),
        ("sm_90", 16, "uint32", {"mask": 9}, 0),
        ("sm_90", 16, "uint32", {"stores": True}, 0),
        ("sm_90", 16, "uint32", {"aliases": {0: 0}}, 0),
        ("sm_90", 16, "uint16", {}, 0),
        ("sm_90", 64, "uint32", {}, 0),
        ("gfx942", 16, "uint32", {}, 0),
    ],
)
def test_only_many_short_loads_from_a_constant_table(gpu, rows, dtype, options, expected):
    function = functools.partial(weighted_sums, Target(*GPUS[gpu], gpu), **options)
    (request,) = printed_kernels(gpu, function, np.ones((rows, 32), dtype))
    assert request.source.count("ld.global") == expected
    assert request.source.count("tl.load") == options.get("count", COUNT) - expected


@pytest.mark.parametrize("dtype", ["uint32", "float32"])
def test_they_compile_to_machine_code(dtype):
    assert machine_code("sm_90", functools.partial(weighted_sums, TARGET), np.ones((16, 32), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["uint32", "float32"])
def test_values(dtype):
    table = np.random.default_rng(0).integers(0, 1000, (16, 32)).astype(dtype)
    target = backends.device_target(jax.devices()[0], "pallas")
    sums = jax.jit(functools.partial(weighted_sums, target))(table)
    np.testing.assert_array_equal(sums, np.tile(table[:, :COUNT] @ np.arange(COUNT)[:, None], 32))
