"""Quantum kernels and features for scikit-learn, Qiskit Machine Learning and `qml.kernels`.

Importing this module turns off JAX's preallocation of GPU memory, so that the workers of `n_jobs`
can share a GPU, unless JAX has started or the user has set a policy.
"""

import abc
import contextlib
import functools
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from qdp_jax._circuits.arguments import in_order
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax._encodings.registry import EncodingLike, resolve, unwrapped
from qdp_jax._interop import tensors_in
from qdp_jax._similarity import calls
from qdp_jax._similarity.fidelity import fidelity_kernel
from qdp_jax._similarity.forms import Observables
from qdp_jax._similarity.projected import Expectations, projected_kernel
from qdp_jax.compat.pennylane import amplitude_embedding

try:
    from scipy.sparse import issparse
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.gaussian_process.kernels import Hyperparameter, Kernel
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise ImportError(
        "qdp_jax.sklearn needs scikit-learn: pip install 'qdp-jax[sklearn]'."
    ) from None

__all__ = ["FidelityKernel", "PauliFeatures", "ProjectedKernel"]

tensors_in.share_gpu_memory()

# Where a Gaussian process tunes a hyperparameter by default, as for scikit-learn's own kernels.
_BOUNDS = 1e-5, 1e5
_DIAGONAL_ROWS = 128


def _host(x: Any, y: Any = None) -> tuple[np.ndarray, np.ndarray | None]:
    if y is None or y is x:
        rows = np.asarray(tensors_in.as_array(x))
        return rows, None if y is None else rows
    x, y = tensors_in.as_aligned_arrays(x, y, vector_is_row=True)
    return np.asarray(x), np.asarray(y)


def _hyperparameter(name: str, bounds: Any, size: int = 1) -> Hyperparameter:
    if isinstance(bounds, str):
        is_valid = bounds == "fixed"
    else:
        pairs = np.asarray(bounds, float)
        is_valid = pairs.shape in ((2,), (1, 2), (size, 2)) and bool(
            np.all((pairs[..., 0] > 0) & (pairs[..., 0] <= pairs[..., 1]))
        )
    if not is_valid:
        raise ValueError(
            f'`{name}_bounds` must be "fixed" or (low, high), with 0 < low <= high; got {bounds!r}.'
        )
    return Hyperparameter(name, "numeric", bounds, size)


def _scaled(rows: np.ndarray, scale: Any) -> np.ndarray:
    factors = np.asarray(scale)
    is_real = factors.dtype.kind in "iuf" and np.isfinite(factors).all()
    if not is_real or factors.shape not in ((), (1,), rows.shape[-1:]):
        raise ValueError(
            f"`scale` must be a finite number, or one for each of the {rows.shape[-1]} features; "
            f"got {scale!r}."
        )
    if rows.dtype.kind in "iu" and rows.itemsize == 8 and (factors == 1).all():
        # As floats, large indices would be rounded.
        return rows
    # An overflow makes an invalid row, which is reported as one.
    with np.errstate(over="ignore", invalid="ignore"):
        return rows * factors.astype(np.float64)


@contextlib.contextmanager
def _precision(dtype: Any) -> Iterator[np.dtype]:
    """Leaves any trace, and sets the 64-bit mode for a real `dtype`. Yields the states' type."""
    name = checks.one_of("dtype", np.dtype(dtype).name, ("float32", "float64"))
    with jax.core.eval_context(), jax.enable_x64(name == "float64"):
        yield np.result_type(name, np.complex64)


class _QuantumKernel(Kernel):
    encoding: EncodingLike
    scale: Any
    num_qubits: int | None
    dtype: Any
    # Version 0.1.0's pickles have none of their own.
    scale_bounds: Any = _BOUNDS

    @abc.abstractmethod
    def _matrix(self, x: Any, y: Any, **options: Any) -> jax.Array:
        """The exact kernel of rows that are already scaled."""

    def _finished(self, matrix: np.ndarray, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        return matrix

    @property
    def hyperparameter_scale(self) -> Hyperparameter:
        return _hyperparameter("scale", self.scale_bounds, np.size(self.scale))

    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """The (A, B) matrix of (A, F) and (B, F) rows, or a number for two 1-D rows.

        With `eval_gradient`, also its (A, A, hyperparameters) derivatives in their logarithms.
        """
        x, y = _host(X, Y)
        matrix = self.evaluate(x, y)
        if not eval_gradient:
            return matrix[0, 0] if y is not None and x.ndim == y.ndim == 1 else matrix
        if y is not None:
            raise ValueError("A kernel's gradient is given only when `Y` is None.")
        slopes = self._slopes(_scaled(1.0 * np.atleast_2d(x), self.scale), matrix)
        return matrix, np.stack(slopes, -1) if slopes else np.empty((*matrix.shape, 0))

    def evaluate(self, x_vec: Any, y_vec: Any = None) -> np.ndarray:
        """The (A, B) matrix, by the name that Qiskit calls. A 1-D argument is one row."""
        x, y = _host(x_vec, y_vec)
        x, y = np.atleast_2d(x), None if y is None else np.atleast_2d(y)
        y = None if y is None or np.array_equal(x, y) else _scaled(y, self.scale)
        x = _scaled(x, self.scale)
        with _precision(self.dtype) as dtype:
            matrix = np.array(self._matrix(x, y, dtype=dtype, invalid="raise"))
        return self._finished(matrix, x, y)

    def diag(self, X: Any) -> np.ndarray:
        """Each row's kernel with itself, which is 1 for every valid state."""
        x = np.atleast_2d(_host(X)[0])
        if resolve(self.encoding, self.num_qubits).is_opaque and len(x):
            # A user's function need not give unit norms.
            blocks = np.split(x, range(_DIAGONAL_ROWS, len(x), _DIAGONAL_ROWS))
            return np.concatenate([np.diag(self.evaluate(block)) for block in blocks])
        return np.ones_like(self.evaluate(x, x[:1]), shape=len(x))

    def is_stationary(self) -> bool:
        return False

    def _slopes(self, x: np.ndarray, matrix: np.ndarray) -> list[np.ndarray]:
        """The derivatives in the logarithms of the free `hyperparameters`, in their order."""
        if self.hyperparameter_scale.fixed:
            return []
        moved = np.eye(x.shape[1]) if np.size(self.scale) > 1 else np.ones((1, 1))
        with _precision(self.dtype) as dtype:
            kernel = functools.partial(self._matrix, y=None, dtype=dtype)
            return [np.array(jax.jvp(kernel, (x,), (x * mask,))[1]) for mask in moved]

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            is_circuit = hasattr(value, "num_parameters")
            return f"<{value.name}>" if is_circuit else getattr(value, "__name__", repr(value))

        values = {
            k: v.tolist() if hasattr(v, "tolist") else v
            for k, v in self.get_params().items()
            if not k.endswith("_bounds")
        }
        return f"{type(self).__name__}({', '.join(f'{k}={shown(v)}' for k, v in values.items())})"


class FidelityKernel(_QuantumKernel):
    """`qdp_jax.fidelity_kernel` as a scikit-learn kernel, which is called on whole matrices.

    Pass it as the `kernel` of `SVC`, `SVR`, `KernelRidge`, `KernelPCA`, `Nystroem` or a Gaussian
    process, as the `quantum_kernel` of `QSVC`, or to `qml.kernels`. It returns NumPy arrays.

    Args:
        encoding: As for `qdp_jax.encode`, like `num_qubits`.
        scale: What rows are multiplied by before they are encoded: a number, or one for each
            feature.
        scale_bounds: The range in which a Gaussian process tunes `scale`: (low, high), such a pair
            for each feature, or "fixed".
        shots: If given, each entry is estimated from this many shots, and the scale is fixed. The
            matrix stays symmetric with 1 on its diagonal, but may have negative eigenvalues.
        dtype: "float64", which needs no JAX flag, or "float32".
        random_state: For the shots. With an integer, the same rows always give the same matrix.

    Raises:
        InvalidRowError: When it is called on a row that has no state.

    Example:
        >>> from sklearn.svm import SVC
        >>> from qdp_jax.sklearn import FidelityKernel
        >>> machine = SVC(kernel=FidelityKernel("angle", scale=0.5)).fit([[0.0], [2.0]], ["a", "b"])
        >>> print(machine.predict([[0.3], [1.8]]))
        ['a' 'b']
    """

    def __init__(
        self,
        encoding: EncodingLike = "amplitude",
        *,
        scale: Any = 1.0,
        scale_bounds: Any = _BOUNDS,
        num_qubits: int | None = None,
        shots: int | None = None,
        dtype: Any = "float64",
        random_state: Any = None,
    ) -> None:
        self.encoding, self.scale, self.num_qubits = encoding, scale, num_qubits
        self.shots, self.dtype, self.random_state = shots, dtype, random_state
        self.scale_bounds = scale_bounds

    @property
    def hyperparameter_scale(self) -> Hyperparameter:
        bounds = self.scale_bounds if self.shots is None else "fixed"
        return _hyperparameter("scale", bounds, np.size(self.scale))

    def _matrix(self, x: Any, y: Any, **options: Any) -> jax.Array:
        return fidelity_kernel(x, y, encoding=self.encoding, num_qubits=self.num_qubits, **options)

    def _finished(self, matrix: np.ndarray, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        if self.shots is None:
            return matrix
        shots, seed = checks.whole_number("shots", self.shots, 1), self.random_state
        if isinstance(seed, numbers.Integral):
            # The seed alone would give other rows the same noise.
            sums = [zlib.crc32(rows.tobytes()) for rows in (x, x if y is None else y)]
            seed = np.random.default_rng([int(seed), *sums])
        random = seed if isinstance(seed, np.random.Generator) else check_random_state(seed)
        counts = random.binomial(shots, matrix)
        counts = np.triu(counts) + np.triu(counts, 1).T if y is None else counts
        return (counts / shots).astype(matrix.dtype)


class ProjectedKernel(_QuantumKernel):
    """`qdp_jax.projected_kernel` as a scikit-learn kernel, for the same uses as `FidelityKernel`.

    Args:
        encoding: As for `FidelityKernel`, like `scale`, `scale_bounds`, `num_qubits` and `dtype`.
        gamma: The factor of the squared distance.
        gamma_bounds: The range in which a Gaussian process tunes `gamma`: (low, high), or "fixed".

    Raises:
        InvalidRowError: When it is called on a row that has no state.

    Example:
        >>> from qdp_jax.sklearn import ProjectedKernel
        >>> print(ProjectedKernel("angle", gamma=2.0)([[0.0], [0.5]]).round(3))
        [[1.    0.159]
         [0.159 1.   ]]
    """

    # Version 0.1.0's pickles have none of their own.
    gamma_bounds: Any = _BOUNDS

    def __init__(
        self,
        encoding: EncodingLike = "angle",
        *,
        scale: Any = 1.0,
        scale_bounds: Any = _BOUNDS,
        gamma: float = 1.0,
        gamma_bounds: Any = _BOUNDS,
        num_qubits: int | None = None,
        dtype: Any = "float64",
    ) -> None:
        self.encoding, self.scale, self.gamma = encoding, scale, gamma
        self.scale_bounds, self.gamma_bounds = scale_bounds, gamma_bounds
        self.num_qubits, self.dtype = num_qubits, dtype

    @property
    def hyperparameter_gamma(self) -> Hyperparameter:
        return _hyperparameter("gamma", self.gamma_bounds)

    def _matrix(self, x: Any, y: Any, **options: Any) -> jax.Array:
        options |= {"gamma": self.gamma, "num_qubits": self.num_qubits}
        return projected_kernel(x, y, encoding=self.encoding, **options)

    def _slopes(self, x: np.ndarray, matrix: np.ndarray) -> list[np.ndarray]:
        slopes = super()._slopes(x, matrix)
        if self.hyperparameter_gamma.fixed:
            return slopes
        return [matrix * np.log(np.where(matrix > 0, matrix, 1)), *slopes]


def _encoder_order(encoding: EncodingLike, num_qubits: int | None) -> str:
    """How a built-in encoder or a preset numbers its wires."""
    # Its description is that of any other row of amplitudes, which has no wires.
    if unwrapped(encoding)[0] is amplitude_embedding:
        return "big"
    return getattr(resolve(encoding, num_qubits).encoding, "order", "little")


class PauliFeatures(TransformerMixin, BaseEstimator):
    """A transformer from rows to the expectations of observables in their states, in float64.

    It gives what `qdp_jax.expectation(encoding(scale * X), observables)` does, in bounded memory.
    Wires are numbered as the encoder, preset or circuit numbers them. If a function of your own
    returns an array, wire k is bit k of its index.

    Args:
        encoding: As for `FidelityKernel`, like `scale` and `num_qubits`.
        observables: A list of strings such as "Z0 X1", or of dicts from such strings to weights.
            By default X0, Y0, Z0, X1, …, which need no state where `projected_kernel` needs none.

    Attributes:
        n_features_in_: The width of the rows that it was fitted on.
        n_features_out_: The number of observables.

    Raises:
        InvalidRowError: From `transform`, for a row that has no state.

    Example:
        >>> from qdp_jax.sklearn import PauliFeatures
        >>> features = PauliFeatures("angle")
        >>> print(features.fit_transform([[0.5]]).round(3), features.get_feature_names_out())
        [[0.841 0.    0.54 ]] ['X0' 'Y0' 'Z0']
    """

    # `fit` sets it. What version 0.1.0 fitted has none, and read every encoder in this order.
    _encoder_order = "little"

    def __init__(
        self,
        encoding: EncodingLike = "angle",
        *,
        observables: Any = None,
        scale: Any = 1.0,
        num_qubits: int | None = None,
    ) -> None:
        self.encoding, self.observables = encoding, observables
        self.scale, self.num_qubits = scale, num_qubits

    def fit(self, X: Any, y: Any = None) -> Self:
        """Checks the options against (rows, F) data. There is nothing to learn."""
        self._encoder_order = _encoder_order(self.encoding, self.num_qubits)
        self.n_features_out_ = self._features(self._rows(X, reset=True)[:1]).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """(rows, F) to (rows, observables)."""
        check_is_fitted(self)
        return self._features(self._rows(X, reset=False))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The observable of each column, as text. `input_features` is only checked."""
        check_is_fitted(self)
        # The only public way to scikit-learn's own check of them.
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        if self.observables is None:
            names = [f"{axis}{k}" for k in range(self.n_features_out_ // 3) for axis in "XYZ"]
        else:
            names = [
                x if isinstance(x, str) else " + ".join(f"{w:g} {word}" for word, w in x.items())
                for x in self._listed()
            ]
        return np.array(names, object)

    def _rows(self, data: Any, reset: bool) -> np.ndarray:
        dense = data.toarray() if issparse(data) else data
        return _scaled(validate_data(self, dense, reset=reset), self.scale)

    def _listed(self) -> list[Any]:
        is_one = isinstance(self.observables, str | Mapping)
        listed = [self.observables] if is_one else in_order("observables", self.observables)
        if not listed or not all(isinstance(x, str | Mapping) for x in listed):
            raise ValueError(
                "`observables` must list strings such as 'Z0 X1', or dicts of such strings to "
                f"weights; got {self.observables!r}."
            )
        return listed

    def _features(self, x: np.ndarray) -> np.ndarray:
        with _precision(np.float64) as dtype:
            order, observables = self._order(x), None
            if self.observables is not None:
                sums = [{x: 1.0} if isinstance(x, str) else x for x in self._listed()]
                terms = [tuple((word, float(w)) for word, w in each.items()) for each in sums]
                observables = Observables(tuple(terms), order)
            options: Any = {"num_qubits": self.num_qubits, "dtype": dtype, "memory_limit": None}
            values = calls.compute(
                Expectations(observables),
                x,
                None,
                encoding=self.encoding,
                invalid="raise",
                **options,
            )
        if observables is None and order == "big":
            return np.array(values).reshape(len(x), -1, 3)[:, ::-1].reshape(len(x), -1)
        return np.array(values)

    def _order(self, x: np.ndarray) -> str:
        """A circuit numbers its wires itself. In an array of states, wire k is bit k."""
        if not resolve(self.encoding, self.num_qubits).is_opaque:
            return self._encoder_order
        function: Any = self.encoding
        result = jax.eval_shape(lambda rows: function(rows), x[:1])
        return result.order if isinstance(result, Circuit) else "little"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
