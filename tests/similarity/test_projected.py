"""`projected_kernel` against the reduced states of the oracle's, and what both kernels promise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax import fidelity_kernel, projected_kernel
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import each_implementation, each_kernel_mode, encoder

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=5e-6)
each_kernel = pytest.mark.parametrize("kernel", [fidelity_kernel, projected_kernel])


def gaussian(a, b, gamma=1.0):
    r, s = (oracle.bloch_vectors(states).reshape(len(states), -1) for states in (a, b))
    return np.exp(-gamma * np.square(r[:, None] - s[None]).sum(-1))


@pytest.mark.parametrize("name", ["amplitude", "angle", "phase", "basis", "iqp"])
def test_built_in_encodings(name):
    x, y = oracle.sample(name, 3, (9,)), oracle.sample(name, 3, (4,), seed=1)
    matrix = projected_kernel(x, y, encoding=name, num_qubits=3, gamma=0.3)
    assert matrix.dtype == np.float32
    close(matrix, gaussian(oracle.state(name, x, 3), oracle.state(name, y, 3), 0.3))


@each_kernel_mode
@pytest.mark.parametrize("counts", [[130], [70, 3]])
def test_distances_over_several_programs(counts, implementation):
    sets = [oracle.sample("phase", 5, (n,), seed=n, size=1) for n in counts]
    encoding = encoder("phase", 5, implementation=implementation)
    matrix = projected_kernel(*sets, encoding=encoding, gamma=0.3)
    close(matrix, gaussian(oracle.phase(sets[0]), oracle.phase(sets[-1]), 0.3))


@pytest.mark.parametrize(
    ("encoding", "states"),
    [
        (pennylane.iqp_embedding, oracle.iqp_embedding),
        (functools.partial(qiskit.zz_feature_map, reps=1), lambda x: oracle.zz_feature_map(x, 1)),
        (qiskit.zz_feature_map, oracle.zz_feature_map),
        (lambda x: qdp_jax.Circuit(4).ry(2 * x), oracle.angle),
    ],
)
def test_values_and_gradients_in_tiles(encoding, states, x64):
    x, dx = (oracle.sample("angle", 4, (7,), seed=k, dtype=np.float64) for k in range(2))
    weights = np.random.default_rng(0).normal(size=(7, 7))

    def loss(x, gamma):
        matrix = projected_kernel(x, encoding=encoding, gamma=gamma, memory_limit=18_000)
        return jnp.sum(weights * matrix), matrix

    def expected(step):
        moved = states(x + step * dx)
        return gaussian(moved, moved, 0.4 + step)

    (gx, slope), matrix = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, 0.4)
    close(matrix, expected(0), atol=1e-12)
    close(np.sum(gx * dx) + slope, np.sum(weights * (expected(1e-7) - expected(-1e-7))) / 2e-7)


def test_one_layer_of_phases_on_hundreds_of_qubits():
    # Only neighbours 2k and 2k + 1 are entangled, so the state is a product of pairs.
    x = oracle.sample("angle", 200, (1,)) + oracle.sample("angle", 200, (3,), size=0.01)
    pairs = [(k, k + 1) for k in range(0, 200, 2)]
    encoding = functools.partial(qiskit.zz_feature_map, reps=1, entanglement=pairs)
    factors = [gaussian(*[oracle.zz_feature_map(x[:, pair], 1)] * 2) for pair in pairs]
    expected = np.prod(factors, 0)
    assert 0.01 < expected.min() < 0.9
    close(projected_kernel(x, encoding=encoding), expected)


@each_implementation
def test_an_invalid_row_spoils_no_gradient(implementation):
    x, encoding = (
        oracle.sample("amplitude", 3, (3,)),
        encoder("amplitude", 3, implementation=implementation),
    )
    x[1] = 0

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(x, gamma):
        return jnp.nansum(projected_kernel(x, encoding=encoding, gamma=gamma))

    (gx, slope), (valid_gx, valid_slope) = gradients(x, 0.5), gradients(x[::2], 0.5)
    close(gx, np.insert(valid_gx, 1, 0, axis=0))
    close(slope, valid_slope)
    assert valid_slope < 0


def test_the_compiled_plan_keeps_to_the_budget():
    x, limit = jax.ShapeDtypeStruct((128, 14), np.float32), 16 << 20
    kernel = functools.partial(projected_kernel, encoding=qiskit.zz_feature_map, memory_limit=limit)
    plan = jax.jit(jax.grad(lambda x: kernel(x).sum())).lower(x).compile().memory_analysis()
    assert plan.temp_size_in_bytes <= limit + 4 * 4 * 128**2


@pytest.mark.parametrize("gamma", [-1, np.nan, [1, 2], 1j, "scale"])
def test_a_bad_gamma(gamma):
    with pytest.raises(ValueError, match="gamma"):
        projected_kernel([[1.0]], encoding="angle", gamma=gamma)


@each_kernel
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows(kernel, axis_type):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,))
    x = oracle.sample("iqp", 2, (6,))
    matrix = kernel(jax.device_put(x, NamedSharding(mesh, P("rows"))), encoding="iqp")
    assert matrix.sharding.shard_shape(matrix.shape) == (3, 6)
    assert (np.diag(np.asarray(matrix)) == 1).all()
    close(matrix, kernel(x, encoding="iqp"))


@each_kernel
def test_a_matrix_that_other_code_can_trust(kernel):
    x = oracle.sample("angle", 2, (40,))
    matrix = np.asarray(kernel(x, x, encoding=qiskit.zz_feature_map))
    assert (np.diag(matrix) == 1).all()
    assert (matrix == matrix.T).all()
    for encoding in ("amplitude", qiskit.zz_feature_map):
        matrix = np.asarray(kernel(x, x.copy(), encoding=encoding))
        assert 0 <= matrix.min() <= 0.9999 < matrix.max() <= 1


def test_the_second_derivative_where_rounding_passes_one():
    def entry(t):
        return fidelity_kernel(jnp.array([[2, 3 + t]]), jnp.array([[2.0, 3.0]]))[0, 0]

    assert entry(0.0) <= 1
    close(jax.jit(jax.hessian(entry))(0.0), -2 * (2 / 13) ** 2)


@each_kernel
def test_invalid_host_rows_warn_or_raise(kernel):
    kernel = functools.partial(kernel, encoding="amplitude")
    good, bad = np.ones((3, 2)), np.array([[1, 2], [0, 0], [np.nan, 1]])
    with pytest.warns(RuntimeWarning, match="Row 1 of `y` .* its norm is zero"):
        assert np.isnan(kernel(good, bad)).tolist() == [[False, True, True]] * 3
    assert np.isnan(kernel(jnp.array(bad))[1]).all()
    for x, y, row, reason in [
        (jnp.array(bad), None, 1, "its norm"),
        (good, bad[::-1], 0, "in `y`, values must be finite"),
        (good, np.zeros((3, 2)), 0, "in `y`"),
        (np.zeros((3, 2)), good, 0, "its norm"),
    ]:
        with pytest.raises(qdp_jax.InvalidRowError) as caught:
            kernel(x, y, invalid="raise")
        assert caught.value.row == row
        assert caught.value.reason.startswith(reason)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(functools.partial(kernel, invalid="raise"))(good)


@each_kernel
def test_a_matrix_that_cannot_fit(kernel):
    with pytest.raises(MemoryError, match="2,000,000 by 2,000,000"):
        kernel(np.ones((2_000_000, 1), np.float32), encoding="angle")


def test_sharded_states_and_matrices_that_cannot_fit():
    rows = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
    with pytest.raises(MemoryError, match="4,000,000 by 4,000,000"):
        fidelity_kernel(jax.device_put(np.ones((4_000_000, 1), np.float32), rows))
    x = np.ones((8_000, 30), np.float32)
    for given, where in [(jax.device_put(x, rows), None), (x, rows)]:
        with pytest.raises(MemoryError, match=f"need {1_000 << 33:,} bytes"):
            qdp_jax.angle(given, out_sharding=where)


def test_frames_and_tensors():
    expected = [[1, 0.64], [0.64, 1]]
    frame = pytest.importorskip("pandas").DataFrame({"a": [0.75, 0.0], "b": [True, True]})
    close(fidelity_kernel(frame), expected)
    tensor = pytest.importorskip("torch").tensor([[0.75, 1], [0, 1]], requires_grad=True)
    close(fidelity_kernel(tensor), expected)
    close(fidelity_kernel(tensor.bfloat16()), expected)
