"""Readouts that take their rows in chunks give what they give at once, in bounded memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax import Circuit
from qdp_jax._circuits import outcomes
from qdp_jax._core import memory
from tests.circuits.common import WEIGHTS, closed_form, random_states

# Room for three rows of two qubits.
LIMIT = 400
X = np.random.default_rng(0).normal(size=(40, 2)).astype("f")


def circuit_of(weights, x):
    return Circuit(2).ry(x).ry(weights[:2]).cx((0, 1)).rx(weights[2], 1)


def chunked(weights, x):
    return qdp_jax.expectation(circuit_of(weights, x), {"Z1": weights[0]}, memory_limit=LIMIT)


def plain(weights, x):
    return weights[0] * closed_form(weights, x)


def step(model):
    return jax.value_and_grad(lambda *point: jnp.sum(model(*point) ** 2), (0, 1))


TRANSFORMS = {
    "as it is": lambda f: f,
    "gradient": step,
    "gradient of vmap": lambda f: jax.jit(step(jax.vmap(f, (None, 0)))),
    "vmap over weights": lambda f: jax.jit(
        lambda w, x: jax.vmap(step(f), (0, None))(jnp.stack([w, 2 * w]), x)
    ),
    "forward mode": lambda f: jax.jit(jax.jacfwd(f)),
}


def assert_trees_close(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_and_derivatives(name):
    assert_trees_close(*(TRANSFORMS[name](f)(WEIGHTS, X) for f in (chunked, plain)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_of_a_mesh_takes_its_own_rows_in_chunks(kind):
    mesh = jax.make_mesh((2,), "r", (kind,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, P("r")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step(chunked)).lower(WEIGHTS, x).compile()
        actual = compiled(WEIGHTS, x)
    assert "all-gather" not in compiled.as_text()
    assert_trees_close(actual, step(plain)(WEIGHTS, X))


def test_every_readout_takes_a_limit(monkeypatch):
    draw = functools.partial(qdp_jax.sample, jax.random.key(0), shots=7)
    for source in circuit_of(WEIGHTS, X), random_states(0, 40, 2):
        for readout in qdp_jax.probabilities, qdp_jax.bloch_vectors, draw:
            assert_trees_close(readout(source, memory_limit=LIMIT), readout(source))
    monkeypatch.setattr(outcomes, "_MOST_DRAWS", 100)
    in_pieces = qdp_jax.sample(jax.random.key(0), source, 9)
    np.testing.assert_array_equal(in_pieces[:, :7], draw(source))


def temporaries(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def energy(weights, x, **options):
    return qdp_jax.expectation(Circuit(14).ry(x).rot(weights), "Z0", **options)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.vmap(f, (None, 0))])
def test_a_larger_batch_needs_no_more_memory(wrap):
    function = step(wrap(functools.partial(energy, memory_limit=4 << 20)))
    assert max(temporaries(function, (14, 3), (rows, 14)) for rows in (32, 320)) < 4 << 20


def test_by_default_a_batch_that_does_not_fit_goes_in_chunks(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 16 << 20)
    assert temporaries(step(energy), (14, 3), (320, 14)) < 4 << 20


def test_many_shots_need_little_more_than_their_result():
    def draw(x):
        return qdp_jax.sample(jax.random.key(0), Circuit(3).ry(x), 10**7)

    assert temporaries(draw, (10, 3)) < 0.2 * 4 * 10**8


def test_many_keys_share_one_run_of_the_circuit():
    def draw(x, keys):
        return jax.vmap(lambda key: qdp_jax.sample(key, Circuit(14).ry(x), 5, [0]))(keys)

    keys = jax.random.split(jax.random.key(0), 100)
    assert temporaries(functools.partial(draw, keys=keys), (14,)) < 10 * (8 << 14)


def test_bad_limits():
    with pytest.raises(MemoryError, match=r"One of the 2-qubit states needs \d+ bytes"):
        qdp_jax.probabilities(Circuit(2).h(), memory_limit=10)
    with pytest.raises(ValueError, match="`memory_limit` must be at least 1"):
        qdp_jax.probabilities(Circuit(2).h(), memory_limit=0)
