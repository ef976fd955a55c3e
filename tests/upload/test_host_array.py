import gc
import pickle
import time
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax import HostArray
from tests import oracle
from tests.upload.common import LAYOUTS, SMALL_CHUNK, cpu_sharding, random

FAILURE = (ValueError, jax.errors.JaxRuntimeError)


def take(host, indices):
    """Traced anew, so that each route is."""
    return jax.jit(lambda host, indices: host.take(indices))(host, indices)


def assert_rows(rows, expected):
    np.testing.assert_array_equal(rows, expected.astype(rows.dtype), strict=True)


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("shape", [(9,), (9, 3), (9, 2, 5), (9, SMALL_CHUNK + 1)])
def test_shapes(route, shape):
    x = random(*shape)
    for indices in [4, [], [[8, 0, 8], [1, 2, 3]]]:
        assert_rows(HostArray(x).take(indices), x[np.array(indices, int)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_many_chunks(staged, layout):
    x, indices = random(50, 7, 11), np.random.default_rng(0).integers(0, 50, 3000)
    assert_rows(take(HostArray(LAYOUTS[layout](x)), indices), x[indices])


def test_more_indices_than_a_pinned_buffer_holds(staged):
    x, indices = random(99), np.arange(300_000) % 99
    assert_rows(take(HostArray(x), indices), x[indices])


def test_a_shuffled_epoch_over_a_memory_map_is_one_call(route, tmp_path):
    x = random(96, 784)
    np.save(tmp_path / "x.npy", x)
    host = HostArray(np.load(tmp_path / "x.npy", mmap_mode="r"))

    @jax.jit
    def epoch(host, key):
        batches = jax.random.permutation(key, len(host)).reshape(-1, 8)
        step = lambda _, indices: (None, qdp_jax.amplitude(host.take(indices)))  # noqa: E731
        return batches, jax.lax.scan(step, None, batches)[1]

    batches, states = epoch(host, jax.random.key(0))
    assert oracle.error(states, oracle.amplitude(x[batches])) < 5e-6


def test_vmap_and_grad(route):
    x, y, indices = random(9, 3), random(9, 3, seed=1), np.arange(6).reshape(2, 3)
    first, second = HostArray(x), HostArray(y)
    assert_rows(jax.vmap(jax.vmap(first.take), 1)(indices), x[indices.T])
    both = jax.tree.map(lambda *handles: jnp.stack(handles), first, second)
    assert_rows(jax.vmap(take)(both, indices), np.stack([x[:3], y[3:6]]))
    gradient = jax.grad(lambda weights: weights @ first.take(jnp.argmax(weights)))
    assert_rows(jax.jit(gradient)(jnp.array([0.0, 0, 1])), x[2])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_indices(staged, kind):
    x, sharding = random(9, 3), cpu_sharding("a", kind=kind)
    host, indices = HostArray(x), jax.device_put(np.arange(8), sharding)
    total = jax.shard_map(
        lambda host, indices: jax.lax.psum(host.take(indices), "a"),
        in_specs=(P(), P("a")),
        out_specs=P(),
    )
    with jax.set_mesh(sharding.mesh):
        assert_rows(take(host, indices), x[:8])
        assert_rows(jax.shard_map(host.take, in_specs=P("a"), out_specs=P("a"))(indices), x[:8])
        summed = jax.jit(total)(host, indices)
    np.testing.assert_allclose(summed, x[:8].reshape(4, 2, 3).sum(0), rtol=1e-6)


def test_another_array_compiles_nothing(route):
    function = jax.jit(lambda host: host.take(jnp.arange(2)))
    for x in [random(9, 3), np.asfortranarray(random(9, 3, seed=1))]:
        assert_rows(function(HostArray(x)), x[:2])
    assert function._cache_size() == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64])
def test_an_index_out_of_range_gives_nan(route, dtype):
    x = random(11, 3, dtype=dtype)[1:-1]
    host = HostArray(x)
    with jax.enable_x64(True):
        wide = take(host, jnp.array([8, 2**32 + 5, -(2**32) + 5]))
    for rows in [
        wide,
        host.take(np.array([8, 2**32 + 5, -1])),
        take(host, jnp.array([8, 9, -1, 2**31 - 1, -(2**31)])),
        take(host, jnp.array([8, 2**32 - 1], np.uint32)),
    ]:
        assert_rows(rows[0], x[8])
        assert np.isnan(rows[1:]).all()
    assert np.isnan(HostArray(x[:0]).take([0])).all()


def test_integer_data_fails_instead(route):
    x = np.array([[1, 2], [3, 2**40]])
    host = HostArray(x)
    with pytest.raises(ValueError, match="below 2, got 7"):
        host.take([0, 7])
    with pytest.raises(FAILURE, match="below 2, got -1"):
        take(host, jnp.array([0, -1])).block_until_ready()
    with pytest.raises(FAILURE, match="fit"):
        take(host, jnp.array([0, 1])).block_until_ready()
    assert_rows(take(host, jnp.array([0, 0])), x[[0, 0]])


def traced_but_not_compiled(function):
    closed = jax.make_jaxpr(function)(0)
    return lambda index: jax.extend.core.jaxpr_as_fun(closed)(index)[0]


def late_row(host, work):
    """Takes row 1, but only after enough work for the caller to have moved on."""
    work = jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), work)
    return host.take((work[0, 0] > 0).astype(int))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, work: jax.jit(late_row)(HostArray(x), work),
        lambda x, work: jax.jit(late_row)(jax.device_put(HostArray(x)), work),
        lambda x, work: jax.jit(lambda work: late_row(HostArray(x), work))(work),
    ],
    ids=["argument", "copied", "closure"],
)
def test_the_array_outlives_work_in_flight(staged, call):
    row = call(random(2, 1 << 16), jnp.ones((400, 400)))
    gc.collect()
    assert_rows(row, random(2, 1 << 16)[1])


@pytest.mark.parametrize(
    "keep",
    [
        lambda host: jax.jit(host.take).lower(0).compile(),
        lambda host: jax.jit(lambda host: host)(host).take,
        lambda host: traced_but_not_compiled(host.take),
    ],
    ids=["executable", "copy", "jaxpr"],
)
def test_the_array_is_kept_for_as_long_as_it_can_be_asked_for(staged, keep):
    x = random(2, 3)
    alive = weakref.ref(x)
    taker = keep(HostArray(x))
    # Once a later array has gone, so would this one have.
    later = random(1)
    later_alive = weakref.ref(later)
    del x
    gc.collect()
    HostArray(later)
    del later
    assert eventually(lambda: later_alive() is None)
    assert_rows(taker(1), random(2, 3)[1])
    del taker
    assert eventually(lambda: alive() is None)


def test_a_forgotten_handle_is_an_error():
    _, structure = jax.tree.flatten(HostArray(random(2, 3)))
    with pytest.raises(FAILURE, match="no longer exists"):
        take(structure.unflatten([np.int32([-7])]), 0).block_until_ready()


def test_pickling_and_attributes():
    x = random(9, 3)
    host = pickle.loads(pickle.dumps(HostArray(x)))
    assert (len(host), host.shape, host.dtype) == (9, (9, 3), np.float32)
    assert_rows(host.take(3), x[3])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: HostArray(1.0), ValueError, "first axis"),
        (lambda: HostArray(np.broadcast_to(1.0, (1 << 31,))), ValueError, "fewer than"),
        (lambda: HostArray(["a"]), TypeError, "numbers"),
        (lambda: HostArray(np.ones(2, np.longdouble)), TypeError, "cannot hold"),
        (lambda: jax.jit(HostArray)(np.ones(2)), TypeError, "traced"),
        (lambda: HostArray([1.0]).take([0.5]), TypeError, "integers"),
        (lambda: take(HostArray([1.0]), True), TypeError, "integers"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_it_runs_under_a_transfer_guard():
    x = random(4, 3, dtype=np.float32)
    host, indices = HostArray(x), jax.device_put(np.array([2, 0]))
    with jax.transfer_guard("disallow"):
        taken = [host.take([2, 0]), jax.jit(host.take)(indices), take(host, indices)]
    for rows in taken:
        assert_rows(np.asarray(rows), x[[2, 0]])
