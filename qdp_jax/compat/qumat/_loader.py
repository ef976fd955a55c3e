"""Mahout's loader builder."""

import functools
from collections.abc import Iterator
from typing import Any, Self

import qdp_jax
from qdp_jax._interop import tensors_in
from qdp_jax.compat.qumat import _arguments
from qdp_jax.compat.qumat._engines import Route
from qdp_jax.compat.qumat._errors import QdpError


class QuantumDataLoader:
    """Batches of states from a file or a test pattern. Each setter returns the loader itself.

    Iterating over it gives a `NativeQuantumTensor` of (batch_size, 2**num_qubits) for each batch.

    Args:
        device_id: The number of the device, on the best backend present.
        num_qubits: Of each state.
        batch_size: Rows in a batch.
        total_batches: How many batches the test pattern has.
        encoding_method: "amplitude", "angle", "basis", "phase", "iqp" or "iqp-z".
        seed: Where the test pattern starts.

    Raises:
        RuntimeError: For a bad setting, file or row. For a setting or row it is a ValueError too.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> loader = qumat_qdp.QuantumDataLoader().qubits(2).batches(3, size=4).source_synthetic()
        >>> len(list(loader))
        3
    """

    def __init__(
        self,
        device_id: int = 0,
        num_qubits: int = 16,
        batch_size: int = 64,
        total_batches: int = 100,
        encoding_method: str = "amplitude",
        seed: int | None = None,
    ) -> None:
        self._device_id = _arguments.integer("device_id", device_id, 0)
        self._path: str | None = None
        self._is_synthetic = False
        self.qubits(num_qubits).batches(total_batches, batch_size).encoding(encoding_method)
        self.seed(seed).null_handling("fill_zero").backend("rust")

    def qubits(self, n: int) -> Self:
        """Sets the number of qubits."""
        self._num_qubits = _arguments.integer("num_qubits", n)
        return self

    def encoding(self, method: str) -> Self:
        """Sets it to "amplitude", "angle", "basis", "phase", "iqp" or "iqp-z"."""
        self._method = _arguments.method(method)
        return self

    def batches(self, total: int, size: int = 64) -> Self:
        """A file is read to its end whatever `total` is, except with the "pytorch" backend."""
        self._total, self._size = (
            _arguments.integer("total_batches", total),
            _arguments.integer("batch_size", size),
        )
        return self

    def source_synthetic(self, total_batches: int | None = None) -> Self:
        """Takes rows from the test pattern, which is also the default."""
        self.batches(self._total if total_batches is None else total_batches, self._size)
        self._is_synthetic = True
        return self

    def source_file(self, path: Any, streaming: bool = False) -> Self:
        """Files always stream where their format allows, so `streaming` is only checked."""
        path = _arguments.path(path)
        if streaming and not path.lower().endswith(".parquet"):
            raise QdpError(
                f"streaming=True supports only .parquet files, got {path}. Use streaming=False, "
                "which also reads in bounded memory where the format allows."
            )
        self._path = path
        return self

    def dtype(self, name: str) -> Self:
        """Changes nothing: files are read in their own type, and narrowed without harm."""
        _arguments.precision(name, "dtype")
        return self

    def seed(self, s: int | None = None) -> Self:
        """Sets where the test pattern starts."""
        self._seed = _arguments.seed(s)
        return self

    def null_handling(self, policy: str) -> Self:
        """Sets whether a file's nulls are read as 0, "fill_zero", or refused, "reject"."""
        self._nulls = _arguments.choice("null_handling", policy, "fill_zero", "reject")
        return self

    def backend(self, name: str) -> Self:
        """With "pytorch", batches are complex128 `torch.Tensor`s. The kernels are the same."""
        self._backend = _arguments.choice("backend", name, "rust", "pytorch", "auto")
        return self

    def as_torch_dataset(self) -> Any:
        """An `IterableDataset` of whole batches, for `DataLoader(dataset, batch_size=None)`."""
        return _dataset_type()(self)

    def __iter__(self) -> Iterator[Any]:
        if self._is_synthetic and self._path is not None:
            raise QdpError(
                "Cannot set both synthetic and file sources. Call one of source_synthetic and "
                "source_file."
            )
        as_torch = self._backend == "pytorch"
        route = Route(None, self._device_id, "float64" if as_torch else "float32")
        shape = self._size, self._num_qubits, self._method
        if self._path is None:
            batches = route.synthetic(self._total, *shape, self._seed)
        else:
            limit = self._total if as_torch else None
            batches = route.file(self._path, *shape, limit, self._nulls, pads=as_torch)
        return map(qdp_jax.to_torch if as_torch else route.wrapped, batches)


@functools.cache
def _dataset_type() -> type:
    try:
        import torch
    except ImportError:
        raise QdpError("as_torch_dataset() requires PyTorch: pip install torch.") from None

    class QuantumDataset(torch.utils.data.IterableDataset):
        def __init__(self, loader: QuantumDataLoader) -> None:
            self._loader = loader

        def __iter__(self) -> Iterator[torch.Tensor]:
            tensors_in.refuse_torch_workers()
            for batch in self._loader:
                yield batch if isinstance(batch, torch.Tensor) else torch.from_dlpack(batch)

    return QuantumDataset
