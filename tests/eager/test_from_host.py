"""`encode` on host arrays: narrowing, parts and shards."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import qdp_jax
from qdp_jax._core.programs import compiled
from qdp_jax._eager import from_host, invalid_rows, job
from qdp_jax._eager.job import prepare
from qdp_jax._encodings.registry import resolve
from qdp_jax._readers import Block
from tests import oracle
from tests.upload.common import LAYOUTS, SMALL_CHUNK, TILE, cpu_sharding, random

TOLERANCE = 5e-6


def amplitude_job(width, **options):
    return prepare(resolve("amplitude", None), width, np.float64, **options)


@pytest.mark.parametrize("encoding", oracle.ENCODINGS)
def test_every_encoding_in_parts(staged, small_parts, encoding):
    x = oracle.sample(encoding, 3, (2048,), size=1000, dtype=np.float64)
    states = qdp_jax.encode(x.astype(np.float64), 3, encoding)
    assert oracle.error(states, oracle.state(encoding, x, 3)) < TOLERANCE


def test_the_parquet_row(route):
    first = qdp_jax.encode(np.array([[0.1, 0.2, 0.3]]), encoding="angle")[0, 0]
    assert abs(first - 0.9316157966884513) < 1e-6


@pytest.mark.parametrize("shape", [(SMALL_CHUNK, 3), (3, 2 * SMALL_CHUNK + 1)])
def test_chunks_change_nothing(staged, shape):
    x = random(*shape)
    whole = qdp_jax.amplitude(jnp.asarray(x, np.float32))
    assert oracle.error(qdp_jax.encode(x), np.asarray(whole)) < 1e-7
    assert oracle.error(qdp_jax.encode(x), oracle.amplitude(x)) < TOLERANCE


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("width", [2, 5000, SMALL_CHUNK + 1])
def test_rows_beyond_float32(route, width, dtype):
    x = random(8, width, dtype=dtype)
    x[1, width // 2 :] = 0
    x[2, -1] *= 1e50  # The scale is set by the last piece alone.
    sizes = np.array([1e300, 1e-50, 1, 1e-300, 1, 2.0**59, 2.0**-67, 1e-44])[:, None]
    assert oracle.error(qdp_jax.encode(x * sizes), oracle.amplitude(x)) < TOLERANCE


def test_the_ends_of_float64(route):
    states = qdp_jax.encode(np.array([[3 * 5e-324, 4 * 5e-324], [1.2e308, 1.6e308], [3, 4]]))
    assert oracle.error(states, np.array([[0.6, 0.8]] * 3)) < 1e-6


def test_angles_of_any_size(route):
    sizes = np.concatenate([[0, np.pi, 2.0**20, 1e8, 1e22, 1.7e308], np.geomspace(1, 1e300, 2000)])
    x = np.concatenate([sizes, -sizes, np.linspace(-(2.0**20), 2.0**20, 2000)])[:, None]
    states = qdp_jax.encode(x, encoding="angle")
    assert oracle.error(states, np.concatenate([np.cos(x), np.sin(x)], 1)) < 5e-7


def test_indices_are_checked_before_narrowing(route):
    for bad in [[-1, 2.5, np.nan, np.inf, 8, 5 + 1e-12, 2.0**32 + 5], [2**32 + 5, -(2**32) + 5]]:
        states = np.asarray(qdp_jax.encode(np.array([5, *bad]), 3, "basis", invalid="nan"))
        np.testing.assert_array_equal(states[0], np.eye(8)[5])
        assert np.isnan(states[1:]).all()


def test_complex128_keeps_float64(route, small_parts, x64):
    x = random(256, 4)
    assert oracle.error(qdp_jax.encode(x), oracle.amplitude(x)) < 1e-12


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(route, small_parts, layout):
    x = random(600, 4)
    sizes = np.where(np.arange(600) % 7, 1, 1e200)[:, None]
    assert oracle.error(qdp_jax.encode(LAYOUTS[layout](x * sizes)), oracle.amplitude(x)) < TOLERANCE


def encode_arrays(arrays, count):
    blocks = (Block(range(len(array)), array) for array in arrays)
    return from_host.encode_blocks(blocks, count, amplitude_job(4), None)


def test_blocks_of_any_sizes_compile_once(route, small_parts):
    x = random(600, 4)
    job._remembered.cache_clear()
    job._row_counts.cache_clear()
    encode_arrays([x], 600)
    programs = compiled.cache_info().misses
    blocks = np.split(x, [0, 1, 1, 255, 256, 300, 513, 600])
    blocks = [layout(block) for layout, block in zip([*LAYOUTS.values()] * 2, blocks, strict=False)]
    assert oracle.error(encode_arrays(blocks, 600), oracle.amplitude(x)) < TOLERANCE
    assert compiled.cache_info().misses == programs


def test_a_stream_of_blocks_is_not_hoarded(route, small_parts):
    seen, held = [], []

    def blocks():
        for seed in range(32):
            held.append(sum(block() is not None for block in seen))
            block = random(256, 4, seed=seed)
            seen.append(weakref.ref(block))
            yield block

    states = encode_arrays(blocks(), 32 * 256)
    assert oracle.error(states[-256:], oracle.amplitude(random(256, 4, seed=31))) < TOLERANCE
    assert max(held) <= from_host._UNCHECKED_PARTS + 3


def test_blocks_that_do_not_add_up(small_parts):
    with pytest.raises(ValueError, match="fewer rows than it declared"):
        encode_arrays([np.ones((599, 4))], 600)


@pytest.mark.parametrize("row", [0, 255, 256, 2047])
def test_the_first_invalid_row_is_named(route, small_parts, row):
    x = random(2048, 4)
    x[row, 2], x[row + 1 :: 300] = np.inf, 0
    with pytest.raises(ValueError, match=f"Row {row} .* inf in column 2"):
        qdp_jax.encode(x)
    valid = np.isfinite(x).all(1) & x.any(1)
    states = np.asarray(qdp_jax.encode(x, invalid="zero"))
    assert not states[~valid].any()
    assert oracle.error(states[valid], oracle.amplitude(x[valid])) < TOLERANCE


@pytest.mark.gpu
def test_a_single_part_sets_a_flag_from_inside_its_call(staged, monkeypatch):
    monkeypatch.delattr(invalid_rows, "read_scalar")
    x, device = random(9, 4), jax.devices()[-1]
    assert not qdp_jax.encode(x).committed
    states = qdp_jax.encode(x, device=device)
    assert states.committed
    assert states.device == device
    assert oracle.error(states, oracle.amplitude(x)) < TOLERANCE
    x[7, 2] = np.inf
    with pytest.raises(ValueError, match=r"Row 7 .* inf in column 2"):
        qdp_jax.encode(x)


@pytest.mark.parametrize("rows", [4, 600])
def test_the_rows_may_be_overwritten_at_once(route, small_parts, rows):
    x = random(rows, 4, dtype=np.float32)
    expected = oracle.amplitude(x)
    states = qdp_jax.encode(x, invalid="nan")
    x[:] = 0
    assert oracle.error(states, expected) < TOLERANCE


def test_the_users_own_functions(route, small_parts):
    x = random(600, 4)
    x /= x.sum(1, keepdims=True)
    np.testing.assert_allclose(qdp_jax.encode(x, encoding=jnp.sqrt), np.sqrt(x), rtol=1e-6)
    ignoring = qdp_jax.encode(x, encoding=lambda rows: jnp.full((len(rows), 4), 0.5))
    np.testing.assert_array_equal(ignoring, np.full((600, 4), 0.5))


@pytest.mark.parametrize(
    ("spec", "kind"),
    [(("a",), AxisType.Explicit), (("a",), AxisType.Auto), (("b", "a"), AxisType.Auto)],
)
def test_shardings(route, small_parts, spec, kind):
    x, sharding = random(1024, 8), cpu_sharding(*spec, kind=kind)
    sizes = np.where(np.arange(1024) % 3, 1, 1e-200)[:, None]
    states = qdp_jax.encode(x * sizes, device=sharding)
    assert states.sharding.is_equivalent_to(sharding, 2)
    assert oracle.error(states, oracle.amplitude(x)) < TOLERANCE
    x[1000] = 0
    with pytest.raises(ValueError, match="Row 1000 "):
        qdp_jax.encode(x, device=sharding)


def test_the_sharding_of_a_partial(staged):
    x, sharding = random(8, 3), cpu_sharding("a")
    with jax.set_mesh(sharding.mesh):
        encoding = functools.partial(qdp_jax.angle, out_sharding=sharding.spec)
        states = qdp_jax.encode(x, encoding=encoding)
    assert states.sharding == sharding
    assert oracle.error(states, oracle.angle(x)) < TOLERANCE


def test_the_stages_show_in_the_profiler(staged, tmp_path):
    host = qdp_jax.HostArray(random(4, 4))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([qdp_jax.encode(random(4, 4)), host.take([1])])
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert {"qdp_jax.post", "qdp_jax.stage", "qdp_jax.encode"} <= names


@pytest.mark.parametrize("layout", ["read_only", "unaligned"])
@pytest.mark.parametrize("width", [TILE + 3, 2 * TILE + 21])
@pytest.mark.parametrize("peak", [-1.0, -1e300, 1e-300, np.nan])
def test_the_peak_of_a_long_row_is_found_in_any_column(peak, width, layout):
    """Dense rows are narrowed by vectors, with single values at both ends of each tile."""
    columns = np.r_[0:16, TILE - 8 : TILE, -16:0]
    x = random(len(columns), width) * (1e-303 if peak == 1e-300 else 1e-3)
    x[np.arange(len(columns)), columns] = peak
    dense, strided = (qdp_jax.encode(LAYOUTS[k](x), invalid="nan") for k in (layout, "strided"))
    np.testing.assert_array_equal(dense, strided)
    assert np.isnan(dense).all() if np.isnan(peak) else np.isfinite(dense).all()
