"""Rows sharded over 8 virtual CPU devices stay sharded, and need no communication."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax._core.primitive import RowOp
from tests import oracle
from tests.common import collectives, cpu_mesh, each_sharding_mode, encoder, under


def states_and_gradient(name, implementation, x):
    function = encoder(name, 3, implementation=implementation)
    return function(x), jax.grad(lambda x: jnp.sum(function(x)[..., 1].real))(x)


@functools.cache
def gradient_on_one_device(name, implementation):
    both = functools.partial(states_and_gradient, name, implementation)
    return jax.jit(lambda x: both(x)[1])(oracle.sample(name, 3, (4, 6)))


@each_sharding_mode
@pytest.mark.parametrize(
    ("name", "implementation"), [("amplitude", "interpret"), ("angle", "xla"), ("iqp", "xla")]
)
def test_states_and_gradients(name, implementation, mode):
    x = oracle.sample(name, 3, (4, 6))
    both = functools.partial(states_and_gradient, name, implementation)
    spec = P("a", "b")
    with under(mode, both, [x], [spec], (spec, spec)) as (compiled, placed):
        states, gradient = compiled(*placed)
    assert not collectives(compiled)
    assert states.sharding.is_equivalent_to(placed[0].sharding, 3)
    assert gradient.sharding.is_equivalent_to(placed[0].sharding, 3)
    assert oracle.error(states, oracle.state(name, x, 3)) < 5e-6
    np.testing.assert_allclose(gradient, gradient_on_one_device(name, implementation), atol=1e-5)


@each_sharding_mode
def test_vmap_and_several_arguments(mode):
    x = oracle.sample("iqp", 3, (8, 2))
    function = jax.vmap(
        lambda x: qdp_jax.diagonal_state(x[:, :3], np.float32([1, 2, 3]), offset=x[:, 0])
    )
    with under(mode, function, [x], [P(("a", "b"))], P(("a", "b"))) as (compiled, placed):
        states = compiled(*placed)
    assert not collectives(compiled)
    assert oracle.error(states, oracle.diagonal_state(x[..., :3], [1, 2, 3], x[..., 0])) < 5e-6


@dataclasses.dataclass(frozen=True)
class OpaqueSquareRoot(RowOp):
    """Stands in for a GPU kernel: a LAPACK custom call that XLA knows nothing about."""

    implementation = "interpret"

    def result(self, x):
        return x.shape[-1], x.dtype

    def xla(self, x):
        return jnp.sqrt(x)

    def kernel(self):
        def factor(target, x):
            matrices = x[..., None, None]
            types = matrices, jax.ShapeDtypeStruct(x.shape, np.int32)
            return jax.ffi.ffi_call("lapack_spotrf_ffi", types)(matrices, uplo=np.uint8(ord("L")))[
                0
            ]

        return factor


@each_sharding_mode
def test_an_opaque_custom_call(mode):
    x = np.abs(oracle.sample("angle", 3, (8, 2)))
    # Also makes JAX load LAPACK.
    expected = jnp.linalg.cholesky(jax.device_put(x, jax.devices("cpu")[0])[..., None, None])[
        ..., 0, 0
    ]
    with under(mode, OpaqueSquareRoot().__call__, [x], [P("a", "b")], P("a", "b")) as (
        compiled,
        placed,
    ):
        np.testing.assert_allclose(compiled(*placed), expected)
    assert "lapack_spotrf_ffi" in compiled.as_text()
    assert not collectives(compiled)


def test_the_bare_custom_call_would_gather():
    x = jax.device_put(np.ones((8, 3), np.float32), NamedSharding(cpu_mesh(), P("a")))
    jnp.linalg.cholesky(x[..., None, None])
    bare = jax.jit(functools.partial(OpaqueSquareRoot().kernel(), None))
    assert collectives(bare.lower(x).compile()) == ["all-gather"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_out_sharding_moves_rows_and_split_features_are_gathered(kind):
    x, mesh = oracle.sample("amplitude", 3, (8,)), cpu_mesh(kind)
    wanted = NamedSharding(mesh, P("a"))
    with jax.set_mesh(mesh):
        states = qdp_jax.amplitude(x, out_sharding=P("a"))
    assert states.sharding.is_equivalent_to(wanted, 2)
    assert oracle.error(states, oracle.amplitude(x)) < 5e-6
    states = qdp_jax.amplitude(jax.device_put(x, NamedSharding(mesh, P("a", "b"))))
    assert oracle.error(states, oracle.amplitude(x)) < 5e-6


@pytest.mark.parametrize("manual", [False, True])
def test_a_mesh_that_is_partly_automatic(manual):
    mesh = jax.make_mesh(
        (4, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")
    )
    x = oracle.sample("phase", 3, (4, 2))
    function = encoder("phase", 3, implementation="interpret")
    if manual:
        function = jax.shard_map(
            function, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
        )
    placed = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
    compiled = jax.jit(function).lower(placed).compile()
    assert not collectives(compiled)
    assert oracle.error(compiled(placed), oracle.phase(x)) < 5e-6


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_unplaced_input_while_a_mesh_is_set(kind):
    x = oracle.sample("iqp", 2, (3,))
    with jax.set_mesh(cpu_mesh(kind)):
        assert oracle.error(qdp_jax.angle(x), oracle.angle(x)) < 5e-6
        assert oracle.error(qdp_jax.encode(x, encoding="iqp"), oracle.iqp(x)) < 5e-6
        np.testing.assert_allclose(np.diag(qdp_jax.fidelity_kernel(x)), 1, atol=1e-6)
