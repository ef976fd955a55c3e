"""Gathers, on the host, the rows of each batch that this process's devices hold."""

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator

import numpy as np

from qdp_jax._loader.order import Shuffle
from qdp_jax._readers import Block, Cutter, Source, threads


@dataclasses.dataclass(frozen=True)
class Batching:
    """How an epoch is cut into batches.

    Attributes:
        num_rows: In the epoch, without any that are dropped.
        own_rows: By the size of a batch, the rows of it that this process needs, in order.
    """

    num_rows: int
    batch_size: int
    own_rows: dict[int, list[range]]

    def __len__(self) -> int:
        return -(-self.num_rows // self.batch_size)

    def size(self, batch: int) -> int:
        return min(self.batch_size, self.num_rows - batch * self.batch_size)

    def places(self, start: int, stop: int) -> Iterator[range]:
        """This process's places in the epoch, from the start of one batch to that of another."""
        stop = min(stop, self.num_rows)
        if all(sum(map(len, own)) == size for size, own in self.own_rows.items()):
            yield range(start, stop)
            return
        for first in range(start, stop, self.batch_size):
            for rows in self.own_rows[min(self.batch_size, stop - first)]:
                yield range(first + rows.start, first + rows.stop)


def host_batches(
    source: Source, batching: Batching, shuffle: Shuffle | None, epoch: int, first_batch: int
) -> Generator[list[Block]]:
    start = first_batch * batching.batch_size
    if shuffle is None:
        blocks = source.blocks(batching.places(start, batching.num_rows))
    else:
        blocks = threads.run_ahead(_shuffled(source, batching, shuffle, epoch, start), 1)
    with contextlib.closing(blocks):
        cutter = Cutter(blocks)
        for batch in range(first_batch, len(batching)):
            yield list(cutter.take(sum(map(len, batching.own_rows[batching.size(batch)]))))


def _shuffled(
    source: Source, batching: Batching, shuffle: Shuffle, epoch: int, start: int
) -> Generator[Block]:
    """Yields, for each window, this process's rows of it in the order that batches take them."""
    bounds = shuffle.window_starts
    first = bisect.bisect_right(bounds, start) - 1
    with contextlib.closing(source.blocks(shuffle.stream(epoch, bounds[first]))) as blocks:
        cutter = Cutter(blocks)
        for index, (begin, end) in enumerate(itertools.pairwise(bounds[first:]), first):
            order = shuffle.window(epoch, index)
            places = batching.places(max(start, begin), end)
            wanted = np.concatenate([order[p.start - begin : p.stop - begin] for p in places])
            destinations = np.full(end - begin, -1)
            destinations[wanted] = np.arange(len(wanted))
            yield _scattered(cutter.take(end - begin), destinations, len(wanted))


def _scattered(blocks: Iterator[Block], destinations: np.ndarray, count: int) -> Block:
    """Copies each row to its destination, unless that is -1. Labels travel with their rows."""
    head = next(blocks)

    def empty_like(array: np.ndarray) -> np.ndarray:
        return np.empty((count, *array.shape[1:]), array.dtype)

    labels = None if head.labels is None else empty_like(head.labels)
    rows, features = np.empty(count, np.int64), empty_like(head.features)

    def scatter(block: Block, places: np.ndarray) -> Iterator[None]:
        block = block._replace(rows=np.arange(block.rows[0], block.rows[-1] + 1))
        if places.min() < 0:
            block, places = block.take(places >= 0), places[places >= 0]
        rows[places], features[places] = block.rows, block.features
        if labels is not None:
            labels[places] = block.labels
        yield

    def tasks() -> Iterator[tuple[Iterator[None], int]]:
        done = 0
        for block in itertools.chain([head], blocks):
            yield scatter(block, destinations[done : done + len(block.rows)]), block.features.nbytes
            done += len(block.rows)

    for _ in threads.chain_ahead(tasks()):
        pass
    return Block(rows, features, labels)
