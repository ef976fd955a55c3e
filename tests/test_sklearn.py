"""The scikit-learn classes in the estimators that take them, against precomputed matrices."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR

import qdp_jax
from qdp_jax.compat import pennylane
from qdp_jax.compat.qiskit import raw_feature_vector, zz_feature_map
from qdp_jax.sklearn import FidelityKernel, PauliFeatures, ProjectedKernel
from tests import oracle
from tests.interop.common import peer

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-12)
X, NEW = np.random.default_rng(0).uniform(-1, 1, (2, 30, 2))
TARGET = np.sin(3 * X[:, 0]) * X[:, 1]
LABELS = TARGET > 0


def fidelities(x, y, scale=0.7):
    return np.abs(oracle.angle(scale * x).conj() @ oracle.angle(scale * y).T) ** 2


def projections(x, y, scale=0.7):
    r, s = (oracle.bloch_vectors(oracle.angle(scale * rows)) for rows in (x, y))
    return np.exp(-0.5 * np.square(r[:, None] - s[None]).sum((2, 3)))


each_kernel = pytest.mark.parametrize(
    ("kernel", "matrix"),
    [
        (FidelityKernel("angle", scale=0.7), fidelities),
        (ProjectedKernel(scale=0.7, gamma=0.5), projections),
    ],
)


@each_kernel
def test_estimators(kernel, matrix):
    for make, target, method in [
        (functools.partial(SVC, tol=1e-9), LABELS, "decision_function"),
        (functools.partial(SVR, tol=1e-9), TARGET, "predict"),
        (KernelRidge, TARGET, "predict"),
        (functools.partial(KernelPCA, 2), None, "transform"),
    ]:
        model = pickle.loads(pickle.dumps(clone(make(kernel=kernel)).fit(X, target)))
        expected = make(kernel="precomputed").fit(matrix(X, X), target)
        close(getattr(model, method)(NEW), getattr(expected, method)(matrix(NEW, X)), atol=1e-6)
    features = Nystroem(kernel, n_components=30).fit_transform(X)
    close(features @ features.T, matrix(X, X), atol=1e-6)


@each_kernel
def test_shapes_and_types(kernel, matrix):
    assert type(kernel(X)) is np.ndarray
    close(kernel(scipy.sparse.csr_matrix(X), NEW.tolist()), matrix(X, NEW))
    close(kernel.diag(X), np.ones(30))
    assert kernel(X[0], NEW).shape == (1, 30)
    assert kernel.evaluate(X[0], X[1]).shape == (1, 1)
    assert kernel(X[0], X[1]).shape == ()
    narrow = clone(kernel).set_params(dtype="float32")(X)
    assert narrow.dtype == np.float32
    close(narrow, matrix(X, X), atol=2e-6)
    assert b"qdp_jax._" not in pickle.dumps(kernel)


@each_kernel
def test_an_invalid_row_gets_no_class(kernel, matrix):
    with pytest.raises(qdp_jax.InvalidRowError, match="Row 1"):
        SVC(kernel=kernel).fit(X, LABELS).predict([[0, 1], [np.nan, 1]])
    with pytest.raises(ValueError, match="one for each of the 2 features"):
        clone(kernel).set_params(scale=[1, 2, 3])(X)


@each_kernel
@pytest.mark.parametrize("scale", [0.7, [0.5, 1.5]])
def test_gradients_in_the_hyperparameters(kernel, matrix, scale):
    kernel = clone(kernel).set_params(scale=scale)
    values, slopes = kernel(X, eval_gradient=True)
    close(values, matrix(X, X, np.array([scale])))
    moved = [
        kernel.clone_with_theta(kernel.theta + step)(X)
        - kernel.clone_with_theta(kernel.theta - step)(X)
        for step in 1e-6 * np.eye(kernel.n_dims)
    ]
    close(slopes, np.stack(moved, -1) / 2e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("bounds", "free"),
    [({"scale_bounds": "fixed"}, [0]), ({"gamma_bounds": "fixed"}, [1])],
)
def test_a_fixed_hyperparameter_has_no_slope(bounds, free):
    both, one = (ProjectedKernel(scale=0.7, gamma=0.5, **each) for each in ({}, bounds))
    close(clone(one).theta, both.theta[free])
    close(one(X, eval_gradient=True)[1], both(X, eval_gradient=True)[1][..., free])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_gaussian_process_keeps_to_the_bounds():
    kernel = ProjectedKernel(scale=0.7, scale_bounds="fixed", gamma=20, gamma_bounds=(10, 30))
    fitted = GaussianProcessRegressor(kernel, alpha=1e-3).fit(X, X[:, 0]).kernel_
    assert (fitted.scale, fitted.gamma) == (0.7, pytest.approx(10))
    each = [(1, 2), (3, 4)]
    close(FidelityKernel(scale=[1, 3], scale_bounds=each).bounds, np.log(each))
    for wrong in ("fix", (0, 1), (2, 1), (1, 2, 3)):
        with pytest.raises(ValueError, match="`scale_bounds` must be"):
            GaussianProcessRegressor(FidelityKernel(scale_bounds=wrong)).fit(X, TARGET)


@each_kernel
def test_frames_are_matched_by_name(kernel, matrix):
    old, new = (pd.DataFrame(rows, columns=["a", "b"]) for rows in (X, NEW))
    close(kernel(old, new[["b", "a"]]), matrix(X, NEW))
    close(kernel.evaluate(old, old[["b", "a"]]), matrix(X, X))
    close(kernel(old.iloc[0], new[["b", "a"]].iloc[1]), matrix(X, NEW)[0, 1])
    machine = SVC(kernel=kernel).fit(old, LABELS)
    close(machine.decision_function(new[["b", "a"]]), machine.decision_function(new))


@pytest.mark.filterwarnings("ignore:The results of `encoding` are not states")
def test_the_diagonal_is_the_matrixs():
    close(FidelityKernel(lambda rows: rows).diag(X), np.square(X).sum(1) ** 2)


# On some CPUs the line search stalls on rounding at the optimum, also with a NumPy kernel.
@pytest.mark.filterwarnings("ignore:lbfgs failed to converge")
def test_a_gaussian_process_finds_the_scale():
    target = np.cos(2 * 1.3 * X[:, 0]) + np.random.default_rng(1).normal(0, 0.01, 30)
    process = GaussianProcessRegressor(FidelityKernel("angle") + WhiteKernel(1e-4, "fixed"))
    mean, spread = process.fit(X[:, :1], target).predict(NEW[:, :1], return_std=True)
    assert process.kernel_.k1.scale == pytest.approx(1.3, abs=0.02)
    close(mean, np.cos(2.6 * NEW[:, 0]), atol=0.03)
    assert spread.max() < 0.03


def test_large_indices_are_not_rounded():
    close(FidelityKernel("basis", num_qubits=60)([[2**55], [2**55 + 1]]), np.eye(2))


def test_the_zz_kernel_has_a_cholesky_factor():
    x = oracle.sample("angle", 2, (40,))
    matrix, states = FidelityKernel(zz_feature_map)(x), oracle.zz_feature_map(x)
    factor = np.linalg.cholesky(matrix + 1e-10 * np.eye(40))
    close(factor @ factor.T, np.abs(states.conj() @ states.T) ** 2, atol=2e-10)


def test_a_grid_search_by_name_in_other_processes():
    scales, pipeline = [0.1, 1.5], make_pipeline(SVC(kernel=FidelityKernel("angle")))
    search = GridSearchCV(pipeline, {"svc__kernel__scale": scales}, cv=2, n_jobs=2, refit=False)
    machine = SVC(kernel="precomputed")
    expected = [cross_val_score(machine, fidelities(X, X, s), LABELS, cv=2).mean() for s in scales]
    close(search.fit(X, LABELS).cv_results_["mean_test_score"], expected)
    assert expected[0] < expected[1]


def test_shots():
    kernel = FidelityKernel("angle", scale=0.7, shots=1000, random_state=0)
    matrix, exact = kernel(X), fidelities(X, X)
    assert (matrix == matrix.T).all()
    assert (np.diag(matrix) == 1).all()
    assert (matrix == kernel(X)).all()
    assert (matrix != clone(kernel).set_params(random_state=1)(X)).any()
    close(matrix * 1000, np.round(matrix * 1000), atol=1e-9)
    variance = np.mean(exact * (1 - exact)) / 1000
    assert np.mean((matrix - exact) ** 2) == pytest.approx(variance, rel=0.3)
    assert kernel(X, eval_gradient=True)[1].shape == (30, 30, kernel.n_dims) == (30, 30, 0)


@pytest.mark.parametrize(
    ("encoding", "states"),
    [
        ("phase", oracle.phase),
        ("iqp", oracle.iqp),
        (functools.partial(zz_feature_map, reps=1), lambda x: oracle.zz_feature_map(x, 1)),
        (lambda x: qdp_jax.Circuit(3, order="big").ry(2 * x), oracle.angle),
    ],
)
def test_bloch_coordinates(encoding, states):
    x = oracle.sample("angle", 3, (5,), dtype=np.float64)
    features = PauliFeatures(encoding, scale=0.5).fit(x)
    expected = oracle.bloch_vectors(states(0.5 * x)).reshape(5, -1)
    close(features.transform(x), expected)
    assert [*features.get_feature_names_out()[:4]] == ["X0", "Y0", "Z0", "X1"]


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        (pennylane.angle_embedding, [0, np.pi]),
        (functools.partial(pennylane.basis_embedding, num_qubits=2), [0, 1]),
        (pennylane.amplitude_embedding, [0, 1, 0, 0]),
        (functools.partial(pennylane.amplitude_embedding, pad_with=0), [0, 1, 0]),
        (raw_feature_vector, [0, 0, 1, 0]),
        (functools.partial(qdp_jax.angle, order="big"), [0, np.pi / 2]),
    ],
)
def test_wires_are_numbered_as_the_encoding_numbers_them(encoding, row):
    """Each row leaves wire 0 alone, and flips wire 1."""
    close(PauliFeatures(encoding, observables=["Z0", "Z1"]).fit_transform([row]), [[1, -1]])
    close(PauliFeatures(encoding).fit_transform([row]), [[0, 0, 1, 0, 0, -1]])


def test_the_iqp_presets_wires_are_pennylanes():
    a, b = X[0]
    features = PauliFeatures(pennylane.iqp_embedding).fit_transform(X[:1])
    close(features[0, [0, 3]], np.cos([a, b]) * np.cos(a * b))


def test_observables_in_a_pipeline():
    features = PauliFeatures(observables=["X0 X1", {"Z0": 2, "X1": -1}], scale=0.7)
    (x0, x1), z0 = np.sin(1.4 * X.T), np.cos(1.4 * X[:, 0])
    close(features.fit_transform(X), np.stack([x0 * x1, 2 * z0 - x1], 1))
    assert [*features.get_feature_names_out()] == ["X0 X1", "2 Z0 + -1 X1"]
    assert (
        make_pipeline(features, SVC(kernel="linear", C=100)).fit(X, LABELS).score(X, LABELS) > 0.9
    )
    with pytest.raises(ValueError, match="input_features"):
        features.get_feature_names_out(["one", "too", "many"])
    with pytest.raises(TypeError, match="a set has none"):
        PauliFeatures(observables={"Z0", "Z1"}).fit(X)
    with pytest.raises(ValueError, match="0 to 1"):
        PauliFeatures(observables=["Z2"]).fit(X)
    with pytest.raises(qdp_jax.InvalidRowError, match="Row 1"):
        PauliFeatures("amplitude").fit(X).transform([[1, 2], [0, 0]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_qsvc_with_a_circuit():
    circuit = peer("qiskit.circuit.library").zz_feature_map(2)
    qsvc = functools.partial(peer("qiskit_machine_learning.algorithms").QSVC, tol=1e-9)
    theirs = peer("qiskit_machine_learning.kernels").FidelityStatevectorKernel(feature_map=circuit)
    found, expected = (
        qsvc(quantum_kernel=kernel).fit(X, LABELS).decision_function(NEW)
        for kernel in (clone(FidelityKernel(circuit)), theirs)
    )
    close(found, expected, atol=1e-6)


def test_pennylanes_kernel_functions():
    kernels, kernel = peer("pennylane").kernels, FidelityKernel("angle", scale=0.7)
    matrix = kernels.kernel_matrix(X[:3], NEW[:2], kernel)
    assert matrix.shape == (3, 2)
    close(matrix, fidelities(X[:3], NEW[:2]))
    close(kernels.square_kernel_matrix(X[:3], kernel), fidelities(X[:3], X[:3]))
