"""The public `Loader`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Generator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from qdp_jax._core import checks
from qdp_jax._eager import from_files
from qdp_jax._encodings.registry import EncodingLike
from qdp_jax._loader import order, pickling, small_batches, state
from qdp_jax._loader.batches import Batching, Group, host_groups
from qdp_jax._loader.encoder import BatchEncoder, Started
from qdp_jax._readers import (
    AmbiguousTextError,
    Columns,
    Format,
    Selection,
    Transform,
    as_values,
    rereadable,
    threads,
)


@dataclasses.dataclass
class _Place:
    epoch: int = 0
    batch: int = 0  # The next one.
    is_taken: bool = False  # Whether an iterator has started from here.


class Loader:
    """Batches of states from data of any size, read, uploaded and encoded ahead of their use.

    Each iteration is one epoch, of `states` or, with `labels`, of `(states, labels)`. A pickled or
    copied loader goes on from the place that `get_state` gives.

    Args:
        source: What `read` takes, or an array in host memory, which is not copied. An array's
            first axis counts the rows, and the others are flattened.
        encoding: As for `encode`, like `num_qubits`, `dtype`, `columns`, `nulls`, `invalid`,
            `format` and `transform`.
        batch_size: Rows in a batch, over all devices and processes.
        labels: A column's name or position, which is then no feature, or an array with an entry
            for each row. Labels come as NumPy arrays, of the rows that this process holds.
        shuffle: Whether rows come in an order that depends on `seed` and on the epoch.
        drop_last: Whether to leave out a last batch that is not full.
        shuffle_buffer: How many rows are shuffled at a time, after the parts of the files have
            been. By default 2**25 values' worth, and at most 2**20 rows.
        prefetch: How many batches wait on the device. Small ones are encoded several at a time,
            so more of them may. With 0, each is encoded when it is asked for.
        device: A device, or a sharding of (batch, amplitudes). Each process then reads and uploads
            only its own rows.

    Raises:
        ValueError: For bad arguments or data. Bad rows raise in the loop, in place of their batch.
        FileNotFoundError: If there is no such file.
        MemoryError: If a batch cannot fit.

    Example:
        >>> import numpy as np
        >>> from qdp_jax import Loader
        >>> for states, labels in Loader(np.ones((3, 4)), batch_size=2, labels=["a", "b", "c"]):
        ...     print(states.shape, labels)
        (2, 4) ['a' 'b']
        (1, 4) ['c']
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
        format: Format = None,
        transform: Transform = None,
    ) -> None:
        source, columns = rereadable(source), Selection.checked(columns, nulls).columns
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        self._x64 = jax.enable_x64.value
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
            format=format,
            transform=transform,
        )
        rows = self._source.num_rows
        self._labels = None if is_column or labels is None else np.asarray(as_values(labels))
        if self._labels is not None and self._labels.shape[:1] != (rows,):
            raise ValueError(
                f"`labels` must have an entry for each of the {rows} rows, got the shape "
                f"{self._labels.shape}."
            )
        self._shuffle = None
        if shuffle:
            stored = self._source.stored
            buffer = shuffle_buffer or order.default_buffer(max(self._source.width, stored.width))
            self._shuffle = order.Shuffle(stored, seed, buffer, batch_size)

        self._drop_last = bool(drop_last)
        if drop_last and rows < batch_size:
            warnings.warn(
                f"The loader has no batch: drop_last=True leaves out all {rows} rows, which are "
                f"fewer than batch_size={batch_size}.",
                stacklevel=2,
            )
        rows -= rows % batch_size if drop_last else 0
        if not from_files.divides(batch_size, device):
            raise ValueError(f"`batch_size` must divide evenly over {device}, got {batch_size}.")
        sizes = {min(batch_size, rows), rows % batch_size} - {0}
        full_batches = rows // batch_size if self._prefetch else 0
        group_size = small_batches.group_size(job, device, batch_size, full_batches)
        self._encoder = BatchEncoder(self._source, job, device, sizes, group_size)
        self._batching = Batching(rows, batch_size, self._encoder.own_rows, group_size)
        self._place = _Place()

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._batching)

    def __iter__(self) -> Generator[Any]:
        """The next epoch, or the rest of the one that `set_state` restored."""
        place = _Place(self._place.epoch + 1) if self._place.is_taken else self._place
        self._place, place.is_taken = place, True
        if place.batch < len(self):
            self._refresh()
            with contextlib.closing(self._started(place.epoch, place.batch)) as groups:
                for started, labels in groups:
                    for index, states in enumerate(self._encoder.finish(started)):
                        place.batch += 1
                        yield states if labels is None else (states, labels[index])
                    del started, states
        if self._place is place:
            self._place = _Place(place.epoch + 1)

    def get_state(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as a small dict fit for JSON.

        After a `break` that is still in mid-epoch, although this loader's own next loop starts
        the next epoch.
        """
        return state.saved(self._place.epoch, self._place.batch, self._identity)

    def set_state(self, saved: Mapping[str, Any], /) -> None:
        """Makes the next iteration go on from a place that `get_state` returned.

        Raises:
            ValueError: If it was saved with other data, or with settings that give other batches.
        """
        self._place = _Place(*state.restored(saved, self._identity, self._batching))

    def __copy__(self) -> "Loader":
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _place=_Place(self._place.epoch, self._place.batch))
        return copied

    def __deepcopy__(self, memo: dict) -> "Loader":
        """The data is shared, since no loader changes it."""
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        arguments = dict(self._arguments)
        device = pickling.dump_placement(arguments.pop("device"))
        return {
            "arguments": arguments,
            "device": device,
            "x64": self._x64,
            "place": self.get_state(),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        with jax.enable_x64(saved["x64"]):
            device = pickling.load_placement(saved["device"])
            self._reopen(saved["arguments"] | {"device": device}, saved["place"])

    def _reopen(self, arguments: dict[str, Any], place: Mapping[str, Any]) -> None:
        """Where text is ambiguous, the saved state tells how it was read: it describes the rows."""
        untried, tried = [arguments["format"]], set()
        errors = []
        while untried:
            tried.add(format := untried.pop(0))
            vars(self).clear()
            try:
                Loader.__init__(self, **arguments | {"format": format})
                return self.set_state(place)
            except ValueError as error:
                errors.append(error)
                if isinstance(error, AmbiguousTextError):
                    untried += [choice for choice in error.formats if choice not in tried]
        raise errors[0]

    @functools.cached_property
    def _identity(self) -> dict:
        batch_size = self._batching.batch_size
        return state.identity(self._source.stored, self._shuffle, batch_size, self._drop_last)

    def _refresh(self) -> None:
        """Opens again the files that were replaced."""
        if (source := self._source.refreshed()) is not self._source:
            self._source = source
            vars(self).pop("_identity", None)

    def _started(self, epoch: int, first_batch: int) -> Generator[tuple[Started, Any]]:
        """Each group, with the labels of its batches."""
        source, encoder = self._source, self._encoder

        def start_all(groups: Generator[Group], own_thread: bool = False) -> Generator[Any]:
            if own_thread:
                encoder.prepare_thread()
            with contextlib.closing(groups):
                for group in groups:
                    started = encoder.start(group), self._labels_of(group)
                    if self._shuffle is None:  # Shuffled rows were checked as they were copied.
                        source.check_unchanged(block.rows for block in group.blocks)
                    yield started
                    del started

        groups = host_groups(source, self._batching, self._shuffle, epoch, first_batch)
        if not self._prefetch:
            return start_all(groups)
        if encoder.starts_on_demand:
            return start_all(threads.run_ahead(groups, self._prefetch))
        depth = max(min(2, self._prefetch), -(-self._prefetch // self._batching.group_size))
        return threads.run_ahead(start_all(groups, own_thread=True), depth)

    def _labels_of(self, group: Group) -> np.ndarray | None:
        """A new array, with the group's batches along its first axis."""
        if self._labels is not None:
            labels = self._labels[np.concatenate([block.rows for block in group.blocks])]
        elif self._source.label_dtype is not None:
            parts: list[Any] = [block.labels for block in group.blocks]
            labels = np.concatenate(parts)
        else:
            return None
        return labels.reshape(group.batches, len(labels) // group.batches, *labels.shape[1:])
