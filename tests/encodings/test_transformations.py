"""jit, vmap, scan and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import each_implementation, each_kernel_mode, encoder

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float64):
    values = RNG.normal(size=shape) + 1j * RNG.normal(size=shape)
    return (values if np.issubdtype(dtype, np.complexfloating) else values.real).astype(dtype)


def diagonal(x, **options):
    return qdp_jax.diagonal_state(
        x[..., :3], x[..., 3:6], offset=x[..., 6], repeats=2, final_hadamard=True, **options
    )


DIFFERENTIABLE = {
    "amplitude": (qdp_jax.amplitude, normal(2, 5)),
    "complex amplitude": (qdp_jax.amplitude, normal(2, 3, dtype=complex)),
    "real amplitude": (functools.partial(qdp_jax.amplitude, dtype="float64"), normal(2, 4)),
    "angle": (functools.partial(qdp_jax.angle, order="big"), normal(2, 3)),
    "phase": (qdp_jax.phase, normal(2, 4)),
    "iqp_z": (qdp_jax.iqp_z, normal(2, 1)),
    "iqp": (functools.partial(qdp_jax.iqp, order="big"), normal(2, 6)),
    "product_state": (qdp_jax.product_state, normal(2, 3, 2, dtype=complex)),
    "diagonal_state": (diagonal, normal(2, 7)),
    "padded": (functools.partial(pennylane.amplitude_embedding, pad_with=0.5), normal(2, 3)),
    "angle_embedding": (functools.partial(pennylane.angle_embedding, num_qubits=3), normal(2, 2)),
    "iqp_embedding": (pennylane.iqp_embedding, normal(2, 3)),
    "z_feature_map": (qiskit.z_feature_map, normal(2, 2)),
    "zz_feature_map": (qiskit.zz_feature_map, normal(2, 3)),
}


def slope(function, x, direction, step=1e-6):
    ahead, behind = (np.asarray(function(x + sign * step * direction)) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


@each_kernel_mode
@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_derivatives_match_finite_differences(case, implementation, x64):
    function, x = DIFFERENTIABLE[case]
    direction = normal(*x.shape, dtype=x.dtype)
    expected = slope(functools.partial(function, implementation="xla"), x, direction)
    cotangent = normal(*expected.shape, dtype=expected.dtype)

    @jax.jit
    def derivatives(x):
        kernels = functools.partial(function, implementation=implementation)
        plain = functools.partial(function, implementation="xla")
        gradients = [jax.vjp(f, x)[1](cotangent)[0] for f in (kernels, plain)]
        return jax.jvp(kernels, (x,), (direction,))[1], *gradients

    tangent, gradient, plain_gradient = jax.device_get(derivatives(x))
    np.testing.assert_allclose(tangent, expected, atol=1e-7)
    np.testing.assert_allclose(gradient, plain_gradient, atol=1e-11)
    np.testing.assert_allclose(
        np.sum(gradient * direction).real, np.sum(cotangent * expected).real, atol=1e-7
    )


@pytest.mark.parametrize("case", ["amplitude", "phase", "iqp", "zz_feature_map"])
def test_hessians(case, x64):
    function, x = DIFFERENTIABLE[case]
    x, direction = x[0], normal(x.shape[1])

    def loss(x):
        return jnp.sum(jnp.abs(function(x)[:3] + 0.3j) ** 4)

    gradient = jax.jit(jax.grad(loss))
    expected = slope(gradient, x, direction)
    for hessian in (jax.jacfwd(gradient), jax.jacrev(gradient)):
        np.testing.assert_allclose(np.asarray(jax.jit(hessian)(x)) @ direction, expected, atol=1e-6)


@each_implementation
@pytest.mark.parametrize("name", ["amplitude", "angle", "iqp"])
def test_nested_vmap_over_any_axis(name, implementation):
    x = oracle.sample(name, 3, (2, 4, 5))
    function = encoder(name, 3, implementation=implementation)
    mapped = jax.vmap(jax.vmap(function, in_axes=2, out_axes=1), in_axes=1, out_axes=0)
    states = jax.jit(mapped)(x.transpose(1, 0, 3, 2))
    assert oracle.error(states, oracle.state(name, x, 3)) < 5e-6


def test_vmap_of_scalars_and_of_one_argument():
    index = np.int32([3, 0, 7])
    assert oracle.error(jax.vmap(encoder("basis", 3))(index), oracle.basis(index, 3)) == 0
    single, pair = normal(4, 3, dtype=np.float32), normal(3, dtype=np.float32)
    states = jax.vmap(qdp_jax.diagonal_state, (0, None))(single, pair)
    assert oracle.error(states, oracle.diagonal_state(single, pair)) < 5e-6


@each_implementation
def test_scan_and_checkpoint(implementation):
    x = oracle.sample("angle", 3, (4, 2))

    def loss(x, function):
        def step(total, rows):
            return total + jnp.sum(function(rows)[:, 1].real), None

        return jax.lax.scan(step, 0.0, x)[0]

    function = jax.checkpoint(functools.partial(qdp_jax.angle, implementation=implementation))
    value, gradient = jax.jit(jax.value_and_grad(loss), static_argnums=1)(x, function)
    np.testing.assert_allclose(value, oracle.angle(x)[..., 1].real.sum(), atol=1e-5)
    np.testing.assert_allclose(gradient[..., 0], np.cos(x).prod(-1), atol=1e-5)


def test_without_jit():
    with jax.disable_jit():
        np.testing.assert_allclose(qdp_jax.amplitude([3.0, 4.0]), [0.6, 0.8], atol=1e-6)


def test_a_list_of_tracers():
    gradient = jax.grad(lambda t: qdp_jax.angle([t, 0.0])[1].real)(0.3)
    np.testing.assert_allclose(gradient, np.cos(0.3), atol=1e-6)


def test_an_index_has_no_gradient():
    assert jax.grad(lambda index: qdp_jax.basis(index, 2)[1].real)(1.0) == 0
