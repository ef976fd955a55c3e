"""Each rule of the lowering gives XLA's values: in Triton's interpreter, and on a GPU.

The operations of a group share one kernel, which takes two tiles and stores each result.
"""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import compiler, ops, rules, tickets
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.target import Target
from tests.pallas_kernels import interpreting
from tests.pallas_kernels.compiling import (
    GPUS,
    each_vendor,
    machine_code,
    printed_kernels,
)

pytestmark = pytest.mark.usefixtures("x64")
SIDE = 16
each_runner = pytest.mark.parametrize(
    "runner", ["triton", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def comparisons(x, y):
    return {op.__name__: op(x, y) for op in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)}


def integers(x, y):
    bits = 8 * x.dtype.itemsize
    amount, divisor = y & (bits - 1), jnp.where(y + 1 >> 1 == 0, 7, y)
    binary = lax.add, lax.sub, lax.mul, lax.min, lax.max, lax.bitwise_and, lax.bitwise_or
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    return {
        **comparisons(x, y),
        **{op.__name__: op(x, y) for op in (*binary, lax.bitwise_xor)},
        **{op.__name__: op(x, amount) for op in shifts},
        **{op.__name__: op(x, divisor) for op in (lax.div, lax.rem)},
        **{op.__name__: op(x) for op in (lax.neg, lax.bitwise_not, lax.population_count, jnp.abs)},
        **{f"to {t}": x.astype(t) for t in ("int16", "uint32", "int64", "float32", "float64")},
        "largest constant": x ^ x.dtype.type(jnp.iinfo(x.dtype).max),
        "least constant": x + x.dtype.type(jnp.iinfo(x.dtype).min),
        "bits as a float": lax.bitcast_convert_type(x >> 3 | 1 << bits - 4, f"float{bits}"),
        "sum": jnp.sum(x, 0, dtype=x.dtype),
        "least": x.min(1),
        "most": x.max(),
    }


def exact_floats(x, y):
    """The inputs include NaN, infinities and halves."""
    small = jnp.where(jnp.abs(x) < 100, x, 0)
    return {
        **comparisons(x, y),
        **{op.__name__: op(x, y) for op in (lax.add, lax.sub, lax.mul)},
        **{op.__name__: op(x) for op in (lax.neg, lax.abs, lax.floor, lax.ceil, lax.is_finite)},
        **{f"to {t}": x.astype(t) for t in ("float32", "float64", "bool")},
        **{f"to {t}": small.astype(t) for t in ("int32", "int64")},
        "to float16": x.astype("float32").astype("float16"),
        "to uint32": (jnp.abs(small) * 2.0**25).astype("uint32"),
        "round to even": jnp.round(x),
        "round away": lax.round(x),
        "square": jnp.square(x),
        "constants": jnp.where(x > y, np.inf, jnp.where(x < y, np.nan, -0.1)).astype(x.dtype),
        "same": lax.stop_gradient(x),
    }


def close_floats(x, y):
    size = jnp.abs(x) + 1
    return {
        **{op.__name__: op(size) for op in (lax.sqrt, lax.rsqrt)},
        **{op.__name__: op(x * 1e4) for op in (lax.sin, lax.cos)},
        "div": y / size,
        "powers": size**3 + size**-2,
        "clamp": lax.clamp(-size, y, size),
        "sign": jnp.sign(x),
        "sum of rows": x.sum(1, keepdims=True),
        "sum of columns": x.sum(0),
        "sum of all": x.sum(),
        "most": x.max(0),
        "least of all": x.min(),
        "derivative": jax.vjp(lambda x: x * x * y, x)[1](y)[0],
        "custom derivative": jax.nn.relu(x),
    }


def special_cases(x, y):
    """A minimum or maximum keeps a NaN, and a zero its sign."""
    return {
        **{op.__name__: op(x, y) for op in (lax.min, lax.max)},
        "least": x.min(0),
        "most": x.max(1),
        "all": (x > -2).all(0),
        "any": (x > 2).any(),
        "parity": lax.reduce_xor(x > y, (1,)),
        "sign of a zero": lax.bitcast_convert_type(-(x * 0) * (x == 0), f"int{8 * x.itemsize}")
        * (x == 0),
        "copy": lax.copy_p.bind(x),
        "stack first": jnp.stack([x, y]).reshape(-1, SIDE),
        "unstack first": jnp.unstack(x.reshape(2, -1, SIDE))[1],
        "three branches": [
            lax.switch(jnp.int32(k), [lambda: x, lambda: y, lambda: -x]) for k in range(3)
        ],
    }


def shapes(x, y):
    even, odd = jnp.unstack(x.reshape(SIDE, -1, 2), axis=2)
    return {
        "iota": [lax.broadcasted_iota(np.int32, (4, 8), axis) for axis in (0, 1)],
        "transpose": x.T,
        "permute": x.reshape(4, 2, 32).transpose(1, 2, 0).reshape(8, 32),
        "reshape": x.reshape(4, -1),
        "squeeze": jnp.squeeze(x.max(1, keepdims=True)),
        "broadcast": [y + x.max(0)[None], jnp.broadcast_to(x.max(1)[:, None], (SIDE, 4))],
        "stack": jnp.stack([x, y], -1).reshape(SIDE, -1),
        "unstack": [even, odd],
        "booleans": [~(x > 0), (x > 0) ^ (y > 0), ((x > 0) & (y > 0)).astype(x.dtype)],
    }


def products(x, y):
    wide = jnp.promote_types(x.dtype, np.float32)
    dot = functools.partial(lax.dot_general, precision="highest", preferred_element_type=wide)
    plain = ((1,), (0,)), ((), ())
    return {
        "plain": dot(x, y, plain),
        "accumulated": dot(x, y, plain) + dot(y, x, plain) + y.astype(wide),
        "right transposed": dot(x, y, (((1,), (1,)), ((), ()))),
        "left transposed": dot(x, y, (((0,), (0,)), ((), ()))),
    }


def small_products(x, y):
    return {"narrow": jnp.dot(x.reshape(32, 8), y.reshape(8, 32), precision="highest")}


def control(x, y):
    count = jnp.sum(x > 1, dtype=np.int32) & 7 | 1

    def step(k, pair):
        return pair[1] + k.astype(x.dtype), pair[0]

    def nested(k, total):
        return lax.cond(k & 1 == 1, lambda: lax.fori_loop(k, count, step, total), lambda: total)

    def counted(test, advance):
        return lax.while_loop(test, advance, (jnp.int32(0), count + 5, x))

    return {
        "fixed bounds": lax.fori_loop(2, 5, step, (x, y)),
        "traced bounds": lax.fori_loop(count, 2 * count + 1, step, (x, y)),
        "no steps": lax.fori_loop(count, count - 3, step, (x, y)),
        "nested": lax.fori_loop(jnp.int32(0), count, nested, (x, y)),
        "cond": [
            lax.cond(c, lambda: (x, count), lambda: (y, -count)) for c in (count > 0, count < 0)
        ],
        "steps of two": counted(lambda s: s[0] < s[1], lambda s: (s[0] + 2, s[1], s[2] + 1)),
        "moving limit": counted(lambda s: s[0] < s[1], lambda s: (s[0] + 1, s[1] - 1, s[2] + 1)),
        "test of a tile": lax.while_loop(lambda v: v.max() < 50, lambda v: v + 4, x),
    }


GROUPS = [
    *((integers, dtype) for dtype in ("int32", "uint32", "int64", "uint64")),
    *(
        (g, dtype)
        for g in (exact_floats, close_floats, special_cases)
        for dtype in ("float32", "float64")
    ),
    *((products, dtype) for dtype in ("float16", "float32", "float64")),
    *((group, "float32") for group in (small_products, shapes, control)),
]
each_group = pytest.mark.parametrize(("group", "dtype"), GROUPS)


def tiles(group, dtype):
    """Two tiles, in which each special value meets each other one."""
    rng = np.random.default_rng(0)
    if group is integers:
        info = np.iinfo(dtype)
        x, y = rng.integers(info.min, info.max, (2, SIDE, SIDE), dtype)
        special = np.array([0, 1, -1, 2, -7, 31, 63], "int64").astype(dtype)
        special = np.append(special, np.array([info.min, info.max], dtype))
    else:
        x, y = rng.normal(size=(2, SIDE, SIDE)).astype(dtype)
        special = [0, -0.0, 0.5, -0.5, 1.5, -2.5, np.nextafter(x.dtype.type(0.5), 0), 2**23 + 1]
        special = (
            [*special, np.nan, np.inf, -np.inf] if group in (exact_floats, special_cases) else []
        )
    size = len(special)
    x[:size, :size], y[:size, :size] = np.meshgrid(*[np.array(special, dtype)] * 2)
    return x, y


def matrices(group, x, y):
    """The group's results by name, each as a matrix of numbers."""
    leaves = jax.tree.leaves_with_path(group(x, y))
    return {
        jax.tree_util.keystr(path): value.astype(
            np.int32 if value.dtype == bool else value.dtype
        ).reshape((1,) * (2 - value.ndim) + value.shape)
        for path, value in leaves
    }


def in_a_kernel(group, target, x, y):
    types = jax.eval_shape(functools.partial(matrices, group), x, y)

    def kernel(x_ref, y_ref, *out_refs):
        rows, columns = ops.positions(SIDE, 0), ops.positions(SIDE, 1)
        y = ops.load(y_ref, rows, ops.max_contiguous(columns, (1, 2)))
        results = matrices(group, x_ref[...], y)
        for ref, name in zip(out_refs, types, strict=True):
            ops.store(ref, *map(ops.positions, ref.shape, (0, 1)), results[name])

    options = {"name": group.__name__, "programs": 1, "warps": 2, "target": target}
    return dict(zip(types, launch(kernel, [x, y], [*types.values()], **options), strict=True))


def run(runner, function, *arguments):
    """`function` takes a target, then the arguments."""
    if runner == "triton":
        return interpreting.through_triton(
            functools.partial(function, interpreting.TARGET), *arguments
        )
    target = backends.device_target(jax.devices()[0], "pallas")
    return jax.device_get(jax.jit(functools.partial(function, target))(*arguments))


@each_runner
@each_group
def test_values(group, dtype, runner):
    x, y = tiles(group, dtype)
    results = run(runner, functools.partial(in_a_kernel, group), x, y)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(functools.partial(matrices, group))(x, y))
    wrong = []
    for name, value in expected.items():
        is_close = group in (close_floats, products, small_products)
        bound = 64 * np.finfo(value.dtype).eps if is_close else 0
        same = (results[name] == value) | (np.isnan(results[name]) & np.isnan(value))
        if not (np.allclose(results[name], value, bound, bound) if is_close else same.all()):
            wrong.append((name, results[name][~same][:3], value[~same][:3]))
    assert not wrong


@each_vendor
@each_group
def test_rules_compile_to_machine_code(group, dtype, gpu):
    function = functools.partial(in_a_kernel, group, Target(*GPUS[gpu], gpu))
    assert machine_code(gpu, function, *tiles(group, dtype))


def test_sines_and_roots_are_not_the_fast_approximate_ones():
    pytest.importorskip("triton")
    function = functools.partial(in_a_kernel, close_floats, interpreting.TARGET)
    (request,) = printed_kernels("sm_90", function, *tiles(close_floats, "float32"))
    ptx = compiler.compile_kernel(request).code.decode()
    assert "sqrt.rn.f32" in ptx
    assert not re.findall(r"\b(?:sin|cos|sqrt)\.approx|\.ftz", ptx)


@pytest.mark.parametrize("run", [1, 2])
def test_a_warp_reads_along_a_row_whatever_the_run(run):
    pytest.importorskip("triton")

    def kernel(x_ref, out_ref):
        rows = ops.positions(32, 0)
        columns = ops.max_contiguous(128 * rows + ops.positions(64, 1), (1, run))
        ops.store(out_ref, 0, columns, ops.load(x_ref, 0, columns))

    def copy(x):
        options = {"programs": 1, "warps": 1, "target": interpreting.TARGET}
        return launch(kernel, [x], [x], name="copy", **options)

    (request,) = printed_kernels("sm_90", copy, np.ones((1, 4096), np.float32))
    layouts, _ = compiler.run_stages(request, "ttgir")
    assert f"sizePerThread = [1, {run}], threadsPerWarp = [1, 32]" in layouts
    assert "threadsPerWarp = [32, 1]" not in layouts


def test_triton_never_turns_a_sum_into_a_rounded_dot():
    pytest.importorskip("triton")

    def group(x, y):
        return {"sum": jnp.sum(x[:, :, None] * y[None], 1)}

    function = functools.partial(in_a_kernel, group, interpreting.TARGET)
    (request,) = printed_kernels("sm_90", function, *tiles(group, "float32"))
    with contextlib.suppress(compiler.RoundedError):
        assert b"tf32" not in compiler.compile_kernel(request).code


def gather_in_place(target, table, order, x):
    """Adds to each row of `x` the row of `table` that `order` names, where it names one."""

    def kernel(table_ref, order_ref, x_ref, out_ref):
        row, columns = pl.program_id(0), ops.positions(8, 1)
        line = ops.load(order_ref, row, 0, volatile=True)
        picked = ops.load(order_ref, columns, 1, columns < 5)
        values = ops.load(table_ref, line, picked, (line >= 0) & (columns < 5))

        @pl.when(row != 1)
        def write():
            total = values + ops.load(x_ref, row, columns, columns < 5)
            ops.store(out_ref, row, columns, total, columns < 5, eviction_policy="evict_first")

    options = {"name": "gather", "programs": len(x), "warps": 1, "aliases": {2: 0}}
    return launch(kernel, [table, order, x], [x], target=target, **options)[0]


def gather_arguments():
    table, x = np.random.default_rng(0).random((2, 5, 5), np.float32)
    return table, np.array([[3, 0, -1, 4, 3], [2, 4, 4, 0, 1]], np.int32).T, x


@each_runner
def test_masks_gathers_and_aliases(runner):
    table, order, x = gather_arguments()
    expected = x.copy()
    expected[[0, 3, 4]] += table[order[[0, 3, 4], 0]][:, order[:, 1]]
    np.testing.assert_array_equal(run(runner, gather_in_place, table, order, x), expected)


def sines(target, x):
    def kernel(x_ref, out_ref):
        ops.store(out_ref, 0, ops.positions(32, 1), ops.ptx("sin.approx.ftz.f32", x_ref[...]))

    return launch(kernel, [x], [x], name="sines", programs=1, warps=1, target=target)[0]


@pytest.mark.gpu
def test_inline_assembly():
    if backends.device_target(jax.devices()[0]).platform != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    x = np.linspace(-3, 3, 32, dtype=np.float32)[None]
    np.testing.assert_allclose(run("gpu", sines, x), np.sin(x), atol=1e-6)


def prefetching(target, x):
    def kernel(x_ref, out_ref):
        columns = ops.positions(32, 1)
        ops.prefetch(x_ref, 0, 2 * columns, columns < 16)
        ops.store(out_ref, 0, columns, x_ref[...])

    return launch(kernel, [x], [x], name="prefetching", programs=1, warps=1, target=target)[0]


@pytest.mark.gpu
def test_a_prefetch_changes_nothing():
    if not backends.device_target(jax.devices()[0]).can_use_l2:
        pytest.skip("needs a large NVIDIA GPU")
    x = np.arange(1, 33, dtype=np.float32)[None]
    np.testing.assert_array_equal(run("gpu", prefetching, x), x)


def relay(target, x, programs=41):
    """Each program adds its ticket to what the last one stored, with each thread at a new place."""

    def kernel(_, __, out_ref, queues):
        queue, columns = jnp.int32(0), ops.positions(x.shape[1], 1)
        ticket = tickets.draw(queues, queue)
        tickets.wait(queues, queue, ticket, ticket.number)
        last = ops.load(out_ref, ticket.number % 2, columns ^ 200)
        ops.store(out_ref, 1 - ticket.number % 2, columns, last + ticket.number)
        tickets.finish(queues, queue)

    operands = [x, tickets.new_queues(1, programs)]
    options = {"programs": programs, "warps": 4, "target": target, "aliases": {0: 0, 1: 1}}
    return launch(kernel, operands, operands, name="relay", **options)[0]


def is_relayed(result, x, programs=41):
    return np.array_equal(result[1], (x[0] ^ 200) + sum(range(programs)))


def test_a_program_waits_for_earlier_tickets_in_any_order(monkeypatch):
    x, gpu = np.arange(1024, dtype=np.int32).reshape(2, 512), interpreting.UnorderedGpu(running=5)
    function = functools.partial(relay, interpreting.TARGET)
    assert is_relayed(interpreting.through_triton(function, x, gpu=gpu), x)
    assert gpu.waits > 0
    monkeypatch.setattr(tickets, "wait", lambda *_: None)
    assert not is_relayed(interpreting.through_triton(function, x, gpu=gpu), x)


@pytest.mark.gpu
def test_more_programs_than_a_gpu_holds_wait_for_each_other():
    if not backends.device_target(jax.devices()[0]).can_use_l2:
        pytest.skip("needs a large NVIDIA GPU")
    x = np.arange(1024, dtype=np.int32).reshape(2, 512)
    assert is_relayed(run("gpu", functools.partial(relay, programs=5001), x), x, 5001)


def test_more_tickets_than_a_queue_counts():
    with pytest.raises(ValueError, match="at most 32,767 tickets"):
        tickets.new_queues(1, 1 << 15)


@pytest.mark.parametrize("is_store", [False, True])
def test_a_ref_that_is_indexed_without_ops_is_a_clear_error(is_store):
    def kernel(x_ref, out_ref):
        first = jnp.int32(0)
        if is_store:
            out_ref[first, first] = ops.load(x_ref, 0, 0)
        else:
            ops.store(out_ref, 0, 0, x_ref[first, first])

    def copy(x):
        options = {"programs": 1, "warps": 1, "target": interpreting.TARGET}
        return launch(kernel, [x], [x], name="copy", **options)

    with pytest.raises(NotImplementedError, match=r"Use `ops\.(load|store)`"):
        printed_kernels("sm_90", copy, np.ones((1, 1), np.float32))


def test_every_rule_is_tested(monkeypatch):
    unused = set(rules.RULES)

    def noting(name, rule):
        return lambda *arguments: (unused.discard(name), rule(*arguments))[1]

    for name, rule in rules.RULES.items():
        monkeypatch.setitem(rules.RULES, name, noting(name, rule))
    for group, dtype in dict(GROUPS).items():
        function = functools.partial(in_a_kernel, group, interpreting.TARGET)
        printed_kernels("sm_90", function, *tiles(group, dtype))
    for function, arguments in [
        (gather_in_place, gather_arguments()),
        (sines, [np.ones((1, 32), "f")]),
        (prefetching, [np.ones((1, 32), "f")]),
        (relay, [np.ones((2, 512), "i")]),
    ]:
        printed_kernels("sm_90", functools.partial(function, interpreting.TARGET), *arguments)
    assert not unused


@pytest.mark.parametrize("rows", [(1 << 21) + 1, (1 << 22) + 1])
def test_offsets_past_32_bits(rows, tmp_path):
    pytest.importorskip("triton")

    def kernel(x_ref, out_ref):
        columns = ops.positions(1024, 1)
        ops.store(out_ref, rows - 1, columns, ops.load(x_ref, rows - 1, columns) + 1)

    def increment(x):
        options = {"programs": 1, "warps": 1, "target": interpreting.TARGET}
        return launch(kernel, [x], [x], name="far", **options)

    (request,) = printed_kernels("sm_90", increment, jax.ShapeDtypeStruct((rows, 1024), np.uint8))
    # A sparse file, so that only its last row takes any memory.
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(rows, 1024))
    x[-1] = last = np.arange(1024) % 200
    interpreting.launch(request, 1, [x, x])
    np.testing.assert_array_equal(x[-1], last + 1)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (jnp.cumsum, r"`cumsum` of \(float32\[256\]\) to Triton: it has no rule"),
        (lambda x: jnp.stack([x] * 4).sum(0), "`stack`.*it must join two arrays"),
        (lambda x: x.reshape(4, 4, 16) @ x, "`dot_general`.*a product of two matrices"),
        (lambda x: lax.scan(lambda c, r: (c + r.sum(), None), x, x)[0], "`scan`.*only carry"),
    ],
)
def test_what_has_no_rule_is_a_clear_error(operation, message):
    def group(x, y):
        return {"result": operation(x).reshape(SIDE, SIDE)}

    function = functools.partial(in_a_kernel, group, interpreting.TARGET)
    with pytest.raises(NotImplementedError, match=message):
        printed_kernels("sm_90", function, *tiles(group, "float32"))
