"""One numbering of rows over any number of files, decoded on threads."""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from qdp_jax._readers import threads
from qdp_jax._readers.reader import (
    BLOCK_BYTES,
    CHANGED,
    MIN_MAPPED_BYTES,
    Block,
    Reader,
    Refusal,
    check_fits_memory,
    errors_naming,
    listing,
)
from qdp_jax._readers.transform import RowTransform, Transform

if TYPE_CHECKING:
    from qdp_jax._readers.files import File

# Reading across a gap smaller than this is cheaper than starting a new read.
_GAP_BYTES = 2**18
_TASK_BYTES = 2**22
_TASK_READS = 64


@dataclasses.dataclass(frozen=True)
class Member:
    """One file, table or array of a source.

    Attributes:
        failures: The exceptions by which its library reports bad bytes.
        reopen: Opens the file as it is now.
    """

    name: str
    reader: Reader
    failures: tuple[type[Exception], ...] = ()
    file: "File | None" = None
    reopen: "Callable[[], Member] | None" = None

    def check_unchanged(self) -> None:
        if self.file is not None and self.file.has_changed():
            raise ValueError(f"{self.name}: {CHANGED}")

    def refreshed(self) -> "Member":
        if self.file is None or not self.file.has_changed():
            return self
        member = self.reopen() if self.reopen else None
        if member is None or member.reader.layout != self.reader.layout:
            raise ValueError(f"{self.name}: {CHANGED}")
        return member


class Source:
    """Members with the same columns, end to end.

    Attributes:
        width: Of the rows that it yields, like `dtype`: after the transform, if there is one.
    """

    def __init__(self, members: Sequence[Member], transform: Transform = None) -> None:
        self._members, self._function = members, transform
        readers = [(member.name, member.reader) for member in members]
        self.file_names = [member.name for member in members if member.file]
        self._is_local = all(member.file.is_local for member in members if member.file)
        self.name, first = readers[0]
        named = next((pair for pair in readers if pair[1].names), readers[0])
        for name, reader in readers:
            _check_alike(*named, name, reader)
        if len(readers) > 1:
            self.name += f" and {len(readers) - 1} more"
        self.width, self.names = first.width, named[1].names
        self.dtype = np.result_type(*{reader.dtype for _, reader in readers})
        label_dtypes = {r.label_dtype for _, r in readers if r.label_dtype is not None}
        self.label_dtype = np.result_type(*label_dtypes) if label_dtypes else None
        parts = [(i, rows) for i, (_, r) in enumerate(readers) for rows in r.part_rows if rows]
        self._part_reader = [index for index, _ in parts]
        self.part_starts = np.cumsum([0, *(rows for _, rows in parts)])
        self.part_is_seekable = [readers[index][1].seekable for index in self._part_reader]
        self.file_starts = np.cumsum([0, *(sum(reader.part_rows) for _, reader in readers)])
        self.num_rows = int(self.file_starts[-1])
        self._row_bytes = self.width * self.dtype.itemsize
        self._gives_views = transform is None and all(
            reader.gives_views and reader.dtype == self.dtype for _, reader in readers
        )
        self._stored: Source | None = None
        self._transform: RowTransform | None = None
        if transform is not None:
            self._stored = Source(members)
            if not self.num_rows:
                raise ValueError(f"{self.name}: it has no rows to give to `transform`.")
            (row,) = self._stored.blocks([range(1)])
            self._transform = RowTransform(transform, row, members[0].name)
            self.width, self.dtype, self.names = self._transform.width, self._transform.dtype, None
            self._row_bytes = max(self._row_bytes, self.width * self.dtype.itemsize)

    @property
    def stored(self) -> "Source":
        """The same source without the transform."""
        return self._stored or self

    def packed(self) -> "Source":
        """The same rows with the numbers that their files store, before any is scaled."""
        members = self._members
        return Source([dataclasses.replace(m, reader=m.reader.packed or m.reader) for m in members])

    def refreshed(self) -> "Source":
        """The source over its files as they are now. Each must have kept its layout."""
        if not self._is_local:
            with concurrent.futures.ThreadPoolExecutor(threads.num_workers()) as pool:
                members = list(pool.map(Member.refreshed, self._members))
        else:
            members = [member.refreshed() for member in self._members]
        is_same = all(new is old for new, old in zip(members, self._members, strict=True))
        return self if is_same else Source(members, self._function)

    def check_unchanged(self, spans: Iterable[range | np.ndarray]) -> None:
        """Call it once these runs of rows are copied: a mapped block shows later writes."""
        if self.file_names:
            ends = [(span[0], span[-1]) for span in spans if len(span)]
            files = np.searchsorted(self.file_starts, ends, side="right") - 1
            for index in {i for first, last in files for i in range(first, last + 1)}:
                if (member := self._members[index]).file and member.file.is_local:
                    member.check_unchanged()

    def gather(self) -> Block:
        """All rows, and their labels, in new arrays."""
        check_fits_memory(self.num_rows * self.width * self.dtype.itemsize, self.name)
        features, labels = np.empty((self.num_rows, self.width), self.dtype), None
        if self.label_dtype is not None:
            shape = self.num_rows, *self._members[0].reader.label_shape
            labels = np.empty(shape, self.label_dtype)
        for block in self.blocks():
            rows = slice(block.rows[0], block.rows[-1] + 1)
            features[rows] = block.features
            if labels is not None:
                labels[rows] = block.labels
        self.check_unchanged([range(self.num_rows)])
        return Block(range(self.num_rows), features, labels)

    def locate(self, row: int) -> tuple[str, int]:
        """The name of the file that holds a row, and the row's number in it."""
        index = int(np.searchsorted(self.file_starts, row, side="right")) - 1
        return self._members[index].name, row - int(self.file_starts[index])

    def blocks(self, spans: Iterable[range] | None = None) -> Generator[Block]:
        """Yields the rows of each span in turn, or all rows. Close it to stop its threads."""
        tasks = self._tasks([range(self.num_rows)] if spans is None else spans)
        if self._gives_views:  # Making views takes less time than starting threads.
            return (block for task, _ in tasks for block in task)
        return threads.chain_ahead(tasks)

    def picker(self) -> Callable[[np.ndarray], Block] | None:
        """As `Reader.picker`. The pages of a mapped file are let go along with the function."""
        if len(self._members) > 1 or self._transform is not None:
            return None
        (member,) = self._members
        with errors_naming(member.name, *member.failures):
            if (pick := member.reader.picker()) is None:
                return None

        def pick_unchanged(rows: np.ndarray) -> Block:
            member.check_unchanged()  # To read a mapped page that is gone would end the process.
            block = pick(rows)
            member.check_unchanged()
            return block

        return pick_unchanged

    def _tasks(self, spans: Iterable[range]) -> Iterator[tuple[Iterator[Block], int]]:
        """Tasks for threads, each with its bytes. Short reads, being cheap, share a task."""
        reads: list[Iterator[Block]] = []
        nbytes = 0
        for part, group in self._reads(spans):
            size = (group[-1].stop - group[0].start) * self._row_bytes
            is_cheap = self.part_is_seekable[part] and self._is_local
            if reads and (not is_cheap or nbytes + size > _TASK_BYTES or len(reads) == _TASK_READS):
                yield itertools.chain(*reads), nbytes
                reads, nbytes = [], 0
            if is_cheap and size < _TASK_BYTES:
                reads.append(self._decode(part, group))
                nbytes += size
            else:
                yield self._decode(part, group), size
        if reads:
            yield itertools.chain(*reads), nbytes

    def _reads(self, spans: Iterable[range]) -> Iterator[tuple[int, list[range]]]:
        """Cuts spans at the ends of parts, and groups those that one pass over a part serves."""
        block_rows = max(1, BLOCK_BYTES // self._row_bytes)
        group: list[range] = []
        group_part = -1
        for span in spans:
            start = span.start
            while start < span.stop:
                part = int(np.searchsorted(self.part_starts, start, side="right")) - 1
                stop = min(span.stop, int(self.part_starts[part + 1]))
                joins = part == group_part and start >= group[-1].stop
                if self.part_is_seekable[part]:
                    stop = min(stop, start + block_rows)
                    joins = joins and stop - group[0].start <= block_rows
                    joins = joins and (start - group[-1].stop) * self._row_bytes <= _GAP_BYTES
                if not joins:
                    if group:
                        yield group_part, group
                    group, group_part = [], part
                group.append(range(start, stop))
                start = stop
        if group:
            yield group_part, group

    def _decode(self, part: int, spans: list[range]) -> Iterator[Block]:
        index = self._part_reader[part]
        member, offset = self._members[index], int(self.file_starts[index])
        try:
            for block in self._read(member, offset, spans):
                if self._transform is None:
                    yield block
                else:
                    yield from self._transform.blocks(block, member.name, offset)
        except ValueError:
            member.check_unchanged()  # If the file has changed, that is the better error.
            raise

    def _read(self, member: Member, offset: int, spans: list[range]) -> Iterator[Block]:
        position, stop = spans[0].start, spans[-1].stop
        remaining = iter(spans)
        span: range | None = next(remaining)
        with errors_naming(member.name, *member.failures):
            for _, features, labels in member.reader.blocks(position - offset, stop - offset):
                rows = range(position, position + len(features))
                copy = features.nbytes < MIN_MAPPED_BYTES
                if labels is not None:
                    labels = labels.astype(self.label_dtype, copy=copy)
                block = Block(rows, features.astype(self.stored.dtype, copy=copy), labels)
                # A local file is checked once its rows are copied, by `check_unchanged`.
                if member.file and not member.file.is_local and member.file.has_changed():
                    raise Refusal(CHANGED)
                while span is not None and span.start < rows.stop:
                    yield block.take(slice(max(span.start - position, 0), span.stop - position))
                    if span.stop > rows.stop:
                        break
                    span = next(remaining, None)
                position = rows.stop
            if position != stop:
                raise Refusal(
                    f"it declares at least {stop - offset} rows, but its data ends at row "
                    f"{position - offset}. It is corrupt, or has changed since it was opened."
                )


def is_reordered(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    """Whether two tables have the same columns, in different orders."""
    return names != others and sorted(names or ()) == sorted(others or ())


def _check_alike(first_name: str, first: Reader, name: str, reader: Reader) -> None:
    if reader.width != first.width:
        difference = f"rows of {reader.width} values", f"{first.width}"
    elif first.names and reader.names and reader.names != first.names:
        difference = f"the columns {listing(reader.names)}", listing(first.names)
    elif _label_kind(reader) != _label_kind(first):
        difference = f"labels of type {reader.label_dtype}", f"{first.label_dtype}"
    elif reader.label_shape != first.label_shape:
        difference = f"labels of shape {reader.label_shape}", f"{first.label_shape}"
    else:
        return
    raise ValueError(
        f"{name}: it has {difference[0]}, but {first_name} has {difference[1]}. "
        "Files that are read together must be alike; `columns` can choose what they share."
    )


def _label_kind(reader: Reader) -> str | None:
    if reader.label_dtype is None:
        return None
    return "number" if reader.label_dtype.kind in "biuf" else reader.label_dtype.kind
