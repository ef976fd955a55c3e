"""Fidelity matrices and single states over 8 virtual CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import collectives, cpu_mesh, each_sharding_mode, encoder, under

ALL = ("a", "b")
close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-5)


@each_sharding_mode
@pytest.mark.parametrize(
    "encoding",
    ["phase", encoder("iqp", 3, implementation="interpret"), lambda x: qdp_jax.angle(2 * x)],
    ids=["closed form", "kernel", "function"],
)
def test_fidelity_rows_stay_sharded(encoding, mode):
    x, y = oracle.sample("iqp", 3, (16,)), oracle.sample("iqp", 3, (5,), seed=1)
    kernel = functools.partial(qdp_jax.fidelity_kernel, encoding=encoding, memory_limit=18_000)
    with under(mode, kernel, [x, y], [P("a"), P()], P("a")) as (compiled, placed):
        matrix = compiled(*placed)
    assert not collectives(compiled)
    assert matrix.sharding.is_equivalent_to(placed[0].sharding, 2)
    close(matrix, kernel(x, y))


@each_sharding_mode
def test_fidelity_gradients_sum_only_that_of_y(mode):
    x, y = oracle.sample("iqp", 2, (16,)), oracle.sample("iqp", 2, (5,), seed=1)

    def gradients(x, y):
        matrix, pull_back = jax.vjp(
            functools.partial(qdp_jax.fidelity_kernel, encoding="iqp"), x, y
        )
        return pull_back(matrix)

    with under(mode, gradients, [x, y], [P("a"), P()], (P("a"), P())) as (compiled, placed):
        results = compiled(*placed)
    assert collectives(compiled) == ["all-reduce"]
    assert results[0].sharding.is_equivalent_to(placed[0].sharding, 2)
    jax.tree.map(close, results, jax.jit(gradients)(x, y))


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
@pytest.mark.parametrize("name", ["angle", "amplitude"])
def test_a_symmetric_matrix_gathers_only_the_input(name, mode):
    x = oracle.sample(name, 3, (16,))
    kernel = functools.partial(qdp_jax.fidelity_kernel, encoding=name)
    with under(mode, kernel, [x], [P(ALL)]) as (compiled, placed):
        matrix = compiled(*placed)
    assert collectives(compiled) == ["all-gather"]
    assert matrix.sharding.is_equivalent_to(placed[0].sharding, 2)
    close(matrix, kernel(x))
    assert (np.diag(matrix) == 1).all()


@each_sharding_mode
def test_symmetric_matrices_mapped_over_a_sharded_axis(mode):
    x = oracle.sample("amplitude", 2, (8, 3))
    with under(mode, jax.vmap(qdp_jax.fidelity_kernel), [x], [P(ALL)], P(ALL)) as (
        compiled,
        placed,
    ):
        matrices = np.asarray(compiled(*placed))
    close(matrices, abs(np.einsum("kaj,kbj->kab", *[oracle.amplitude(x)] * 2)) ** 2)
    assert (np.diagonal(matrices, 0, 1, 2) == 1).all()


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
@pytest.mark.parametrize("specs", [[P("a", "b"), P("a")], [P(ALL), P(ALL)]], ids=str)
def test_fidelity_matrices_mapped_over_a_sharded_axis(specs, mode):
    x, y = oracle.sample("angle", 3, (8, 6)), oracle.sample("angle", 3, (8, 5), seed=1)

    def with_gradients(x, y):
        kernel = jax.vmap(functools.partial(qdp_jax.fidelity_kernel, encoding="angle"))
        matrices, pull_back = jax.vjp(kernel, x, y)
        return matrices, pull_back(matrices)

    with under(mode, with_gradients, [x, y], specs) as (compiled, placed):
        matrices, gradients = compiled(*placed)
    close(matrices, abs(np.einsum("kaj,kbj->kab", oracle.angle(x), oracle.angle(y))) ** 2)
    jax.tree.map(close, gradients, jax.jit(with_gradients)(x, y)[1])
    if mode == "explicit":
        assert matrices.sharding.is_equivalent_to(placed[0].sharding, 3)


SPLIT = {
    "angle": (functools.partial(qdp_jax.angle, order="big"), 6, []),
    "iqp_z": (qdp_jax.iqp_z, 6, []),
    "amplitude": (qdp_jax.amplitude, 64, ["all-reduce"]),
    "padded": (functools.partial(pennylane.amplitude_embedding, pad_with=0.5), 37, ["all-reduce"]),
    "iqp": (qdp_jax.iqp, 21, ["all-to-all"]),
    "no layer": (pennylane.iqp_embedding, 6, []),
    "two layers": (functools.partial(qiskit.zz_feature_map, reps=3), 6, ["all-to-all"] * 2),
}


@pytest.mark.parametrize(
    ("mode", "spec", "implementation"),
    [("automatic", P(None, ALL), "xla"), ("explicit", P("b", "a"), "interpret")],
)
@pytest.mark.parametrize("case", SPLIT)
def test_a_split_state(case, mode, spec, implementation):
    function, width, expected = SPLIT[case]
    x = oracle.sample("angle", width, (4,))
    x[2, 1] = np.inf
    split = lambda x: function(  # noqa: E731
        x,
        out_sharding=NamedSharding(jax.typeof(x).sharding.mesh, spec),
        implementation=implementation,
    )
    with under(mode, split, [x], [spec if case == "amplitude" else P(spec[0])]) as (
        compiled,
        placed,
    ):
        states = compiled(*placed)
    assert collectives(compiled) == expected
    assert states.sharding.is_equivalent_to(NamedSharding(placed[0].sharding.mesh, spec), 2)
    assert np.isnan(np.asarray(states)[2]).all()
    assert oracle.error(np.delete(states, 2, 0), np.delete(np.asarray(function(x)), 2, 0)) < 2e-6


@pytest.mark.parametrize("case", ["iqp_z", "amplitude", "iqp"])
def test_the_gradient_of_a_split_state(case):
    function, width, _ = SPLIT[case]
    x, weights = oracle.sample("angle", width, (2,)), oracle.sample("angle", 64, (2,), size=1)
    x[1, 0] = np.nan

    def loss(x, **options):
        return jnp.sum(function(x, **options).real * weights)

    sharding = NamedSharding(cpu_mesh(), P(None, ALL))
    gradient = jax.jit(jax.grad(functools.partial(loss, out_sharding=sharding)))(x)
    close(gradient, jax.jit(jax.grad(loss))(x), equal_nan=False)


@pytest.mark.parametrize("name", ["angle", "basis", "iqp", "amplitude"])
def test_33_qubits_compile_within_each_device(name):
    x = (
        np.ones(3, np.float32)
        if name == "amplitude"
        else oracle.sample(name, 30 if name == "basis" else 33)
    )
    split = encoder(name, 33, out_sharding=NamedSharding(cpu_mesh(), P(ALL)))
    compiled = jax.jit(split).lower(x).compile()
    assert compiled.memory_analysis().output_size_in_bytes == 8 << 30


def test_impossible_splits():
    sharding = NamedSharding(cpu_mesh(), P(ALL))
    with pytest.raises(ValueError, match="at most 33 on 8 devices; got 34"):
        qdp_jax.angle(np.ones(34), out_sharding=sharding)
    with pytest.raises(ValueError, match="at least 6 qubits; got 5"):
        qdp_jax.iqp(np.ones(15), out_sharding=sharding)
    three = jax.sharding.Mesh(jax.devices("cpu")[:3], "a")
    with pytest.raises(ValueError, match="power of two"):
        qdp_jax.angle(np.ones(5), out_sharding=NamedSharding(three, P("a")))


@pytest.mark.parametrize("name", ["amplitude", "iqp"])
@pytest.mark.parametrize(
    ("batch", "spec"), [((2,), P("b", "a")), ((), P(ALL)), ((4, 2), P("a", "b"))]
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_encode_onto_a_sharding(name, batch, spec, kind):
    x, sharding = (
        oracle.sample(name, 6, batch, dtype=np.float64),
        NamedSharding(cpu_mesh(kind), spec),
    )
    states = qdp_jax.encode(x, encoding=name, device=sharding)
    assert states.sharding.is_equivalent_to(sharding, states.ndim)
    assert oracle.error(states, oracle.state(name, x, 6)) < 5e-6


def test_rows_that_do_not_divide_over_the_devices():
    x, y = oracle.sample("angle", 3, (6,)), oracle.sample("angle", 3, (2,), seed=1)
    sharding = NamedSharding(cpu_mesh(), P("a"))

    def loss(x, y, place):
        return qdp_jax.fidelity_kernel(place(x), y, encoding="angle").sum()

    def gradients(place):
        return jax.jit(jax.grad(functools.partial(loss, place=place), (0, 1)))

    placed = jax.device_put((x, y), NamedSharding(cpu_mesh(), P()))
    uneven = gradients(lambda x: jax.lax.with_sharding_constraint(x, sharding))
    jax.tree.map(close, uneven(*placed), gradients(lambda x: x)(x, y))


def test_the_gradient_of_an_encoder_on_uneven_shards():
    x, mesh = oracle.sample("iqp", 2, (8,)), cpu_mesh()
    gradient = jax.grad(lambda x: qdp_jax.iqp(x[:6])[:, 0].real.sum())
    close(jax.jit(gradient)(jax.device_put(x, NamedSharding(mesh, P("a")))), jax.jit(gradient)(x))


def test_mixed_placements_on_an_explicit_mesh():
    x, mesh = oracle.sample("amplitude", 3, (4,)), cpu_mesh(AxisType.Explicit)
    expected = qdp_jax.fidelity_kernel(x)
    with jax.set_mesh(mesh):
        close(qdp_jax.fidelity_kernel(x, jax.device_put(x, P("a"))), expected)
        split = functools.partial(qdp_jax.amplitude, out_sharding=P("a"))
        assert oracle.error(qdp_jax.encode(x[0], encoding=split), oracle.amplitude(x[0])) < 5e-6
        x[2] = 0
        with pytest.raises(ValueError, match="Row 2"):
            qdp_jax.encode(jax.device_put(x, P("a")))
