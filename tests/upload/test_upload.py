"""`upload` and `upload_stats`. These run on the default device, so on a GPU where there is one."""

import hypothesis
import hypothesis.extra.numpy as npst
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import qdp_jax
from qdp_jax._upload import transfer
from tests.upload.common import LARGE_CHUNK, LAYOUTS, SLICE, SMALL_CHUNK, TILE, cpu_sharding, random

KINDS = [
    ["bool"],
    ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    ["float16", "bfloat16", "float32", "float64"],
    ["complex64", "complex128"],
]


def _bytes(array):
    return np.ravel(array).view(np.uint8)


def assert_same(result, expected):
    result = np.asarray(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(_bytes(result), _bytes(expected))


def test_only_small_inputs_bypass_the_handler():
    for size, staged in [(transfer.DIRECT_BYTES - 1, False), (transfer.DIRECT_BYTES, True)]:
        x, before = random(size, dtype=np.uint8), qdp_jax.upload_stats()
        assert_same(qdp_jax.upload(x), x)
        after = qdp_jax.upload_stats()
        assert after.bytes_moved - before.bytes_moved == size
        assert after.staged_bytes - before.staged_bytes == size * staged
    assert after.bytes_per_second > 0
    assert 0 < after.pinned_bytes < 256 << 20


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_sizes_on_both_sides_of_each_boundary(staged, step):
    for shape in [
        *[(*rows, size + step) for size in (TILE, SLICE, SMALL_CHUNK) for rows in [(), (3,)]],
        (2 * (SMALL_CHUNK // 3) + step, 3),
        (9, LARGE_CHUNK + step),
        (transfer.PART_BYTES // 4 + step,),
    ]:
        x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        assert_same(qdp_jax.upload(x), x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(route, layout):
    for x in [random(700, 301), random(2, 70001, dtype=np.complex128), random(9, 8, 7, dtype="i2")]:
        assert_same(
            qdp_jax.upload(LAYOUTS[layout](x)), x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        )


def test_any_view(staged):
    base = random(6, 50, 40, 30)

    @hypothesis.given(npst.basic_indices(base.shape, allow_newaxis=True), st.randoms())
    def check(index, shuffler):
        view = np.asarray(base[index])
        view = view.transpose(shuffler.sample(range(view.ndim), view.ndim))
        assert_same(qdp_jax.upload(view), view.astype(np.float32))

    check()
    repeated = np.broadcast_to(base[0, 0, 0], (5000, 30))
    assert_same(qdp_jax.upload(repeated), repeated.astype(np.float32))


def test_every_cast(staged, x64):
    for rank, kind in enumerate(KINDS):
        for source in kind:
            x = (random(37) > 50 if source == "bool" else random(37, dtype=source)).astype(source)
            for target in sum(KINDS[rank:], []):  # noqa: RUF017
                assert_same(qdp_jax.upload(x, dtype=target), x.astype(target))


@pytest.mark.parametrize("half", [np.float16, jnp.bfloat16])
def test_half_precision_widens_and_rounds_exactly(staged, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *near, np.float32([65520, 3.4e38, 1e-45])])
        expected = x.astype(half).astype(np.float32)
        rounded = np.asarray(qdp_jax.upload(x, dtype=half)).astype(np.float32)
    np.testing.assert_array_equal(qdp_jax.upload(every, dtype=np.float32), wide)
    np.testing.assert_array_equal(rounded, expected)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [(2**32 + 5, "i8", None), (-1, "i4", "u4"), (2**31, "u4", "i4"), (-129, "i2", "i1")],
)
def test_an_integer_never_wraps(route, value, source, target):
    x = np.ones(300_000, source)
    x[-2] = value
    with pytest.raises(ValueError, match="must fit"):
        qdp_jax.upload(x, dtype=target)
    assert qdp_jax.upload(x[:-2], dtype=target).sum() == len(x) - 2


@pytest.mark.parametrize("size", [16, 1 << 21])
def test_the_array_may_be_overwritten_at_once(route, size):
    # Aligned as JAX needs it to be to share the memory on a CPU.
    room = np.empty(size + 16, np.float32)
    x = room[-room.ctypes.data % 64 // 4 :][:size]
    results = []
    for value in range(5):
        x[:] = value
        results.append(qdp_jax.upload(x))
    x[:] = -1
    for value, result in enumerate(results):
        assert_same(result, np.full(size, value, np.float32))


def test_other_inputs(tmp_path):
    x = random(600, 600)
    np.save(tmp_path / "x.npy", x)
    narrowed = x.astype(np.float32)
    assert_same(qdp_jax.upload(np.load(tmp_path / "x.npy", mmap_mode="r")), narrowed)
    assert_same(qdp_jax.upload(x.astype(np.longdouble)), narrowed)
    assert_same(qdp_jax.upload(x[:0]), narrowed[:0])
    assert_same(qdp_jax.upload(2.5), np.array(2.5, np.float32))
    assert_same(qdp_jax.upload([[1, 2]]), np.int32([[1, 2]]))
    assert_same(qdp_jax.upload(jnp.arange(3), dtype="f4"), np.float32([0, 1, 2]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [(), ("a",), (None, "b"), ("b", "a")])
def test_shardings(route, spec, kind):
    x, sharding = random(8, 12), cpu_sharding(*spec, kind=kind)
    with jax.set_mesh(sharding.mesh):
        result = qdp_jax.upload(x, device=sharding)
    assert result.sharding == sharding
    for shard in result.addressable_shards:
        assert_same(shard.data, x[shard.index].astype(np.float32))


def test_placement_follows_device_put(route):
    x, device = random(4), jax.devices("cpu")[3]
    with jax.default_device(device):
        free = qdp_jax.upload(x)
    placed = qdp_jax.upload(x, device=device)
    assert (free.devices(), free.committed) == ({device}, False)
    assert (placed.devices(), placed.committed) == ({device}, True)


def test_the_callers_settings_do_not_matter(route):
    x = np.float32([1, np.nan, np.inf])
    for setting in [jax.debug_nans(True), jax.disable_jit(), jax.transfer_guard("disallow")]:
        with setting:
            result = qdp_jax.upload(x)
        assert_same(result, x)
    assert_same(jax.jit(lambda: qdp_jax.upload(x))(), x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jax.jit(qdp_jax.upload)(1.0), TypeError, "HostArray.take"),
        (lambda: qdp_jax.upload(["a"]), TypeError, "numbers"),
        (lambda: qdp_jax.upload([1.0], dtype="f8"), ValueError, "jax_enable_x64"),
        (lambda: qdp_jax.upload([1.5], dtype="i4"), TypeError, "kind"),
        (lambda: qdp_jax.upload([1j], dtype="f4"), TypeError, "kind"),
        (lambda: qdp_jax.upload([1.0], device="gpu"), TypeError, "jax.Device"),
        (lambda: qdp_jax.upload(np.ones(3), device=cpu_sharding("a")), ValueError, "divi"),
        (lambda: qdp_jax.upload(np.broadcast_to(1.0, (1 << 44,))), MemoryError, "bytes"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
