"""Mahout's benchmark builder: host rows to finished states, a batch at a time."""

import dataclasses
import time
import warnings
from typing import Self

from qdp_jax.compat.qumat import _arguments, _inputs
from qdp_jax.compat.qumat._engines import Route
from qdp_jax.compat.qumat._errors import QdpError


@dataclasses.dataclass
class ThroughputResult:
    """What `QdpBenchmark.run_throughput` measured.

    Args:
        duration_sec: The time for all batches.
        vectors_per_sec: Rows encoded in a second.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> qumat_qdp.ThroughputResult(2.0, 500.0).vectors_per_sec
        500.0
    """

    duration_sec: float
    vectors_per_sec: float


@dataclasses.dataclass
class LatencyResult:
    """What `QdpBenchmark.run_latency` measured.

    Args:
        duration_sec: The time for all batches.
        latency_ms_per_vector: That time, in milliseconds, over the number of rows.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> qumat_qdp.LatencyResult(2.0, 0.5).latency_ms_per_vector
        0.5
    """

    duration_sec: float
    latency_ms_per_vector: float


def run_throughput_pipeline_py(
    device_id: int,
    num_qubits: int,
    batch_size: int,
    total_batches: int,
    encoding_method: str,
    warmup_batches: int = 0,
    seed: int | None = None,
    dtype: str = "f64",
) -> tuple[float, float, float]:
    """Times the way from synthetic host rows to finished complex64 states.

    Args:
        device_id: The number of the device, on the best backend present.
        num_qubits: Of each state.
        batch_size: Rows in a batch.
        total_batches: How many are timed.
        encoding_method: "amplitude", "angle", "basis", "phase", "iqp" or "iqp-z".
        warmup_batches: How many run untimed. At least one does, to leave compilation out.
        seed: Where the test pattern starts.
        dtype: The type of the host rows, "f32" or "f64".

    Returns:
        The seconds taken, vectors a second, and milliseconds a vector.

    Raises:
        RuntimeError: For a bad argument. It is a ValueError too.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> seconds, rate, _ = qumat_qdp.run_throughput_pipeline_py(0, 2, 4, 3, "amplitude")
        >>> round(seconds * rate)
        12
    """
    method, num_qubits = _arguments.method(encoding_method), _arguments.qubits(num_qubits)
    size = _arguments.integer("batch_size", batch_size)
    total = _arguments.integer("total_batches", total_batches)
    warmup = max(1, _arguments.integer("warmup_batches", warmup_batches, 0))
    pattern = _arguments.seed(seed), _arguments.precision(dtype, "dtype")
    route = Route(None, device_id, "float32")

    def seconds(count: int) -> float:
        batches = _inputs.synthetic_batches(method, num_qubits, size, count, *pattern)
        start = time.perf_counter()
        for rows in batches:
            route.encode(rows, num_qubits, method).block_until_ready()
        return time.perf_counter() - start

    seconds(warmup)
    duration = seconds(total)
    return duration, total * size / duration, 1e3 * duration / (total * size)


class QdpBenchmark:
    """Times the encoding of the synthetic source. Each setter returns the benchmark itself.

    Args:
        device_id: The number of the device, on the best backend present.

    Raises:
        RuntimeError: For a bad setting, or a run before `qubits` and `batches` are set. It is a
            ValueError too.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> result = qumat_qdp.QdpBenchmark().qubits(2).batches(3, size=4).run_throughput()
        >>> round(result.duration_sec * result.vectors_per_sec)
        12
    """

    def __init__(self, device_id: int = 0) -> None:
        self._device_id = device_id
        self._num_qubits: int | None = None
        self._total: int | None = None
        self._size, self._method, self._warmup, self._dtype = 64, "amplitude", 0, "f64"

    def qubits(self, n: int) -> Self:
        """Sets the number of qubits."""
        self._num_qubits = n
        return self

    def encoding(self, method: str) -> Self:
        """Sets it to "amplitude", "angle", "basis", "phase", "iqp" or "iqp-z"."""
        self._method = method
        return self

    def batches(self, total: int, size: int = 64) -> Self:
        """Sets how many batches are timed, and the rows in each."""
        self._total, self._size = total, size
        return self

    def prefetch(self, n: int) -> Self:
        """Ignored, as in Mahout."""
        return self

    def warmup(self, n: int) -> Self:
        """Sets how many batches run untimed. At least one does."""
        self._warmup = n
        return self

    def dtype(self, name: str | None = None, *, dtype: str | None = None) -> Self:
        """The type of the host rows. `dtype` is Mahout's keyword for it."""
        self._dtype = _arguments.precision(name if dtype is None else dtype, "dtype").name
        return self

    def backend(self, name: str) -> Self:
        """Takes "rust", or with a warning "pytorch". Both time the same kernels."""
        if _arguments.choice("backend", name, "rust", "pytorch") == "pytorch":
            warnings.warn(
                "qdp_jax has no PyTorch implementation to time, so both backends time its kernels.",
                RuntimeWarning,
                stacklevel=2,
            )
        return self

    def run_throughput(self) -> ThroughputResult:
        """Runs the batches, and gives the rows a second."""
        duration, throughput, _ = self._run()
        return ThroughputResult(duration, throughput)

    def run_latency(self) -> LatencyResult:
        """Runs the batches, and gives the milliseconds a row."""
        duration, _, latency = self._run()
        return LatencyResult(duration, latency)

    def _run(self) -> tuple[float, float, float]:
        if self._num_qubits is None or self._total is None:
            raise QdpError("Set qubits and batches first, as in .qubits(16).batches(100, 64).")
        return run_throughput_pipeline_py(
            self._device_id,
            self._num_qubits,
            self._size,
            self._total,
            self._method,
            self._warmup,
            dtype=self._dtype,
        )
