import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import qdp_jax
from tests.common import collectives, each_sharding_mode, under

WEIGHTS = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
ROWS = np.random.default_rng(1).normal(size=(8, 3)).astype(np.float32)


def circuit(weights, x, implementation=None):
    result = qdp_jax.Circuit(3, initial=qdp_jax.angle(x), implementation=implementation)
    for layer in weights:
        result = result.rx(x).rot(layer).cx([(0, 1), (1, 2)])
    return result


@each_sharding_mode
def test_rows_stay_on_their_devices(mode):
    def readouts(weights, x):
        source = circuit(weights, x)
        sums = qdp_jax.expectation(source, ["Z2", {"X0": 2, "Y1": 1}])
        return source.state(), sums, qdp_jax.probabilities(source, [2, 0])

    with under(mode, readouts, [WEIGHTS, ROWS], [P(), P("a")], P("a")) as (compiled, placed):
        results = compiled(*placed)
    assert not collectives(compiled)
    for actual, expected in zip(results, jax.jit(readouts)(WEIGHTS, ROWS), strict=True):
        assert actual.sharding.shard_shape(actual.shape) == (2, actual.shape[1])
        np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("mode", "implementation"),
    [("automatic", "interpret"), ("explicit", None), ("shard_map", None)],
)
def test_the_weights_gradient_takes_one_all_reduce(mode, implementation):
    def gradients(weights, x, implementation=implementation):
        def loss(weights, x):
            return jnp.sum(qdp_jax.expectation(circuit(weights, x, implementation), "Z2") ** 2)

        return jax.grad(loss, (0, 1))(weights, x)

    with under(mode, gradients, [WEIGHTS, ROWS], [P(), P("a")], (P(), P("a"))) as (
        compiled,
        placed,
    ):
        results = compiled(*placed)
    assert collectives(compiled) == ["all-reduce"]
    for actual, expected in zip(results, gradients(WEIGHTS, ROWS, None), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_samples_stay_on_their_devices(mode):
    def outcomes(bits):
        return qdp_jax.sample(jax.random.key(0), qdp_jax.Circuit(3).rx(np.pi * bits), 5)

    bits = np.float32(np.arange(8)[:, None] >> np.arange(3) & 1)
    with under(mode, outcomes, [bits], [P("a")]) as (compiled, placed):
        np.testing.assert_array_equal(compiled(*placed), np.arange(8).repeat(5).reshape(8, 5))
    assert not collectives(compiled)
