import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from qdp_jax._circuits import outcomes
from tests.circuits import oracle
from tests.circuits.common import circuit_of, random_calls, random_states
from tests.test_examples import accuracies

each_order = pytest.mark.parametrize("order", ["little", "big"])


@each_order
def test_sums_and_shapes(order):
    states = random_states(0, 6, 3)
    z, xy = oracle.expectations(states, ["Z0", "X1 Y2"], order).T
    weighted = {"Z0": 2, "Y2 X1": jnp.float32(-0.5), "I": 0.25}
    actual = qdp_jax.expectation(states.reshape(2, 3, 8), [weighted, "Z0", {}], order=order)
    expected = np.stack([2 * z - xy / 2 + 0.25, z, 0 * z], -1).reshape(2, 3, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    one = qdp_jax.expectation(states[0], "Z0", order=order)
    assert (one.shape, one.dtype) == ((), np.float32)
    np.testing.assert_allclose(one, z[0], atol=1e-6)
    assert qdp_jax.expectation(states, []).shape == (6, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_own_observable(bad):
    states = random_states(0, 2, 2)
    z, x, y = oracle.expectations(states, ["Z0", "X1", "Y0"]).T
    sums = [{"Z0": 1, "X1": 2}, {"X1": jnp.float32(bad), "Y0": 1}, "Y0", {"Y0": 3, "Z0": -1}]
    actual = np.asarray(qdp_jax.expectation(states, sums))
    assert not np.isfinite(actual[:, 1]).any()
    np.testing.assert_allclose(actual.T[[0, 2, 3]], [z + 2 * x, y, 3 * y - z], atol=1e-6)


@each_order
def test_readouts_of_a_circuit_use_its_own_order(order):
    calls = random_calls(0, 4, 2)
    circuit, states = circuit_of(4, calls, order=order), oracle.states(4, calls, 2, order=order)
    other = "big" if order == "little" else "little"
    products = [f"{letter}{wire}" for wire in range(4) for letter in "XYZ"]
    expected = oracle.expectations(states, products, order).reshape(2, 4, 3)
    np.testing.assert_allclose(qdp_jax.bloch_vectors(circuit, order=other), expected, atol=5e-6)
    actual = qdp_jax.probabilities(circuit, order=other)
    np.testing.assert_allclose(actual, abs(states) ** 2, atol=5e-6)


@each_order
@pytest.mark.parametrize("wires", [[3, 0], [1, 2, 4], [4, 0, 3, 1, 2], 2, []])
def test_probabilities_of_some_wires(order, wires):
    states, listed = random_states(0, 2, 5), np.atleast_1d(wires).tolist()
    expected = np.zeros((2, 1 << len(listed)))
    for index in range(32):
        digits = f"{index:05b}"[:: -1 if order == "little" else 1]
        outcome = "".join(digits[wire] for wire in listed)[:: -1 if order == "little" else 1]
        expected[:, int("0" + outcome, 2)] += abs(states[:, index]) ** 2
    actual = qdp_jax.probabilities(states, wires, order=order)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_samples_follow_the_probabilities():
    states = random_states(0, 4, 4)
    states[0, 1::2], states[2], states[3] = 0, np.nan, 0
    samples = np.asarray(qdp_jax.sample(jax.random.key(0), states, 40_000, [2, 0, 3]))
    assert (samples.shape, samples.dtype) == ((4, 40_000), np.int32)
    assert (samples[2:] == -1).all()
    for state, drawn in zip(states[:2], samples, strict=False):
        expected = (abs(state) ** 2).reshape(2, 2, 2, 2).sum(2).transpose(0, 2, 1).ravel()
        expected *= 40_000 / expected.sum()
        assert (abs(np.bincount(drawn, minlength=8) - expected) <= 4.5 * np.sqrt(expected)).all()


def test_an_outcome_of_vanishing_probability_is_never_drawn(monkeypatch):
    """Its probability is 2e-15. The draws are the least and the greatest that 23 bits can be."""
    for word in 1 << 8, 0xFFFFFEFF:
        words = jnp.full((1, 3, 2), word, np.uint32)
        monkeypatch.setattr(outcomes, "_random_words", lambda *_, words=words: words)
        for angle, expected in (np.pi, 15), (1e-7, 0):
            weights = qdp_jax.probabilities(Circuit(4).ry(angle))
            assert weights[expected ^ 1] > 0
            drawn = outcomes.Draws((0, 1, 2, 3), 3).xla(weights[None], jnp.zeros((1, 2), "u4"))
            assert drawn.tolist() == [[expected] * 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: Circuit(30).ry(np.zeros((1000, 30))).state(),
        lambda: qdp_jax.probabilities(Circuit(30).ry(np.zeros((1000, 30)))),
        lambda: jax.grad(lambda x: Circuit(30).ry(x).state().real.sum())(jnp.zeros((1000, 30))),
        lambda: jax.vmap(lambda x: Circuit(30).ry(x).state())(jnp.zeros((1000, 30))),
        lambda: Circuit(2).rx(np.zeros((10**6, 1)), 0).rx(np.zeros(10**6), 1).state(),
        lambda: qdp_jax.sample(jax.random.key(0), Circuit(2).h(), 10**11),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_made(call):
    with pytest.raises(MemoryError, match=r"need [\d,]+ bytes"):
        call()


@each_order
def test_wires_that_no_gate_touches_are_left_out(order):
    wires, calls = [3, 60, 61, 126], random_calls(1, 4, 2)
    spread = [(name, [[wires[k] for k in p] for p in places], x) for name, places, x in calls]
    circuit, states = circuit_of(127, spread, order=order), oracle.states(4, calls, 2, order=order)
    xy, z = oracle.expectations(states, ["X0 Y3", "Z1"], order).T
    actual = qdp_jax.expectation(circuit, ["X3 Z5 Y126", "Z60 Y100", {"X0": 2, "Z60": 3}, "Z99"])
    np.testing.assert_allclose(actual, np.stack([xy, 0 * z, 3 * z, z**0], 1), atol=5e-6)
    np.testing.assert_allclose(qdp_jax.bloch_vectors(circuit)[:, 7], [[0, 0, 1]] * 2, atol=5e-6)

    # Either way, wire 60 is the highest or the lowest of three bits.
    set_bit = 4 if order == "little" else 1
    expected = np.zeros((2, 8))
    expected[:, 0], expected[:, set_bit] = (1 + z) / 2, (1 - z) / 2
    np.testing.assert_allclose(qdp_jax.probabilities(circuit, [9, 8, 60]), expected, atol=5e-6)
    drawn = np.asarray(qdp_jax.sample(jax.random.key(0), circuit, 4000, [9, 8, 60]))
    assert set(drawn.ravel()) == {0, set_bit}
    np.testing.assert_allclose(np.mean(drawn == 0, 1), expected[:, 0], atol=0.035)


def test_the_limits_of_a_wide_circuit():
    with pytest.raises(ValueError, match="A state has 1 to 30 qubits, got 127"):
        Circuit(127).h(0).state()
    with pytest.raises(ValueError, match="touch at most 30 wires, got 127"):
        qdp_jax.expectation(Circuit(127).h(), "Z0")
    with pytest.raises(ValueError, match="Name the `wires`"):
        qdp_jax.sample(jax.random.key(0), Circuit(127).h(0), 1)
    invalid = Circuit(127).rx(np.nan, 0)
    assert np.isnan(qdp_jax.expectation(invalid, ["X5", "Z5"])).all()
    assert np.isnan(qdp_jax.probabilities(invalid, [5, 0])).all()


def test_rounding_at_even_odds_changes_no_sample():
    draws = [
        qdp_jax.sample(jax.random.key(0), np.float32([1, 1 + change]), 1000)
        for change in (-2e-7, 0, 2e-7)
    ]
    assert np.ptp(draws, axis=0).max() == 0


def test_rows_are_sampled_apart():
    circuit = Circuit(3, initial=np.eye(8)[[0, 0]]).h()
    first, second = qdp_jax.sample(jax.random.key(1), circuit, 2000)
    assert 0.09 < np.mean(first == second) < 0.16


@pytest.mark.slow
def test_the_reuploading_example(tmp_path):
    plot = tmp_path / "plot.png"
    (accuracy,) = accuracies("reuploading_classifier.py", ["optax", "matplotlib"], "--plot", plot)
    assert accuracy > 0.8
    assert plot.read_bytes().startswith(b"\x89PNG")
