"""The public `Loader`."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from qdp_jax._core import checks
from qdp_jax._eager import from_files
from qdp_jax._encodings.registry import EncodingLike
from qdp_jax._loader import order, state
from qdp_jax._loader.batches import Batching, host_batches
from qdp_jax._loader.encoder import BatchEncoder, Started
from qdp_jax._readers import Block, Columns, threads


@dataclasses.dataclass
class _Place:
    epoch: int = 0
    batch: int = 0  # The next one.
    is_taken: bool = False  # Whether an iterator has started from here.


class Loader:
    """Batches of states from data of any size, read, uploaded and encoded ahead of their use.

    Each iteration is one epoch, of `states` or, with `labels`, of `(states, labels)`.

    Args:
        source: A path, URL, folder, glob or list of them, a pyarrow or pandas object, or an array
            in host memory, which is not copied.
        encoding: As for `encode`, like `num_qubits`, `dtype`, `columns`, `nulls` and `invalid`.
        batch_size: Rows in a batch, over all devices and processes.
        labels: A column's name or position, which is then no feature, or an array with an entry
            for each row. Labels come as NumPy arrays, of the rows that this process holds.
        shuffle: Whether rows come in an order that depends on `seed` and on the epoch.
        drop_last: Whether to leave out a last batch that is not full.
        shuffle_buffer: How many rows are shuffled at a time, after the parts of the files have
            been. By default 2**25 values' worth, and at most 2**20 rows.
        prefetch: How many batches wait on the device.
        device: A device, or a sharding of (batch, amplitudes). Each process then reads and uploads
            only its own rows.
    """

    def __init__(
        self,
        source: Any,
        encoding: EncodingLike = "amplitude",
        *,
        batch_size: int,
        num_qubits: int | None = None,
        labels: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        shuffle_buffer: int | None = None,
        prefetch: int = 2,
        dtype: DTypeLike | None = None,
        columns: Columns = None,
        nulls: Literal["reject", "fill_zero"] = "reject",
        invalid: Literal["raise", "nan", "zero"] = "raise",
        device: jax.Device | Sharding | None = None,
    ) -> None:
        batch_size = checks.whole_number("batch_size", batch_size, 1)
        seed = checks.whole_number("seed", seed)
        self._prefetch = checks.whole_number("prefetch", prefetch, 0)
        if shuffle_buffer is not None:
            shuffle_buffer = checks.whole_number("shuffle_buffer", shuffle_buffer, 1)
        is_column = isinstance(labels, str | int | np.integer)
        self._source, job = from_files.open_job(
            source,
            encoding,
            num_qubits=num_qubits,
            columns=columns,
            nulls=nulls,
            labels=labels if is_column else None,
            dtype=dtype,
            invalid=invalid,
            device=device,
        )
        rows = self._source.num_rows
        self._labels = None if is_column or labels is None else np.asarray(labels)
        if self._labels is not None and self._labels.shape[:1] != (rows,):
            raise ValueError(
                f"`labels` must have an entry for each of the {rows} rows, got the shape "
                f"{self._labels.shape}."
            )
        self._shuffle = None
        if shuffle:
            buffer = shuffle_buffer or order.default_buffer(self._source.width)
            self._shuffle = order.Shuffle(self._source, seed, buffer, batch_size)

        self._drop_last = bool(drop_last)
        rows -= rows % batch_size if drop_last else 0
        if not from_files.divides(batch_size, device):
            raise ValueError(f"`batch_size` must divide evenly over {device}, got {batch_size}.")
        sizes = {min(batch_size, rows), rows % batch_size} - {0}
        self._encoder = BatchEncoder(self._source, job, device, sizes)
        self._batching = Batching(rows, batch_size, self._encoder.own_rows)
        self._place = _Place()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._batching)

    def __iter__(self) -> Generator[Any]:
        """The next epoch, or the rest of the one that `set_state` restored."""
        place = _Place(self._place.epoch + 1) if self._place.is_taken else self._place
        self._place, place.is_taken = place, True
        if place.batch < len(self):
            with contextlib.closing(self._started(place.epoch, place.batch)) as batches:
                for started in batches:
                    states, labels = self._encoder.finish(started), self._labels_of(started.blocks)
                    place.batch += 1
                    yield states if labels is None else (states, labels)
                    del started, states
        if self._place is place:
            self._place = _Place(place.epoch + 1)

    def get_state(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as a small dict fit for JSON."""
        return state.saved(self._place.epoch, self._place.batch, self._identity)

    def set_state(self, saved: Mapping[str, Any], /) -> None:
        """Makes the next iteration go on from a place that `get_state` returned.

        Raises:
            ValueError: If it was saved with other data, or with settings that give other batches.
        """
        self._place = _Place(*state.restored(saved, self._identity, self._batching))

    @functools.cached_property
    def _identity(self) -> dict:
        batch_size = self._batching.batch_size
        return state.identity(self._source, self._shuffle, batch_size, self._drop_last)

    def _started(self, epoch: int, first_batch: int) -> Generator[Started]:
        def start_all(batches: Generator[list[Block]]) -> Generator[Started]:
            with contextlib.closing(batches):
                for index, blocks in enumerate(batches, first_batch):
                    yield self._encoder.start(self._batching.size(index), blocks)

        batches = host_batches(self._source, self._batching, self._shuffle, epoch, first_batch)
        if not self._prefetch:
            return start_all(batches)
        if self._encoder.has_collectives:
            return start_all(threads.run_ahead(batches, self._prefetch))
        return threads.run_ahead(start_all(batches), self._prefetch)

    def _labels_of(self, blocks: list[Block]) -> np.ndarray | None:
        if self._labels is not None:
            return self._labels[np.concatenate([block.rows for block in blocks])]
        labels = [block.labels for block in blocks if block.labels is not None]
        return np.concatenate(labels) if labels else None
