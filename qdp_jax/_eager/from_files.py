"""From the rows of a `Source` to states, on one device or on the devices of many processes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from qdp_jax._eager import from_host
from qdp_jax._eager.job import EncodingLike, InvalidRowError, Job, prepare, resolve
from qdp_jax._encodings.spec import EncoderSpec, host_array
from qdp_jax._interop import tensors_in
from qdp_jax._readers import (
    Block,
    Columns,
    Cutter,
    Selection,
    Source,
    is_file_or_table,
    open_source,
)


def open_rows(
    data: Any, function: Any, *, columns: Columns, nulls: str, labels: Any = None
) -> Source:
    """Opens the data as the rows that `function`, which comes from `resolve`, takes."""
    takes_scalars = isinstance(function, EncoderSpec) and function.encoding.row_axes == 0
    selection = Selection.checked(columns, nulls, labels, vector_is_column=takes_scalars)
    data = data if is_file_or_table(data) else host_array(tensors_in.as_array(data))
    return open_source(data, selection)


def open_job(
    data: Any,
    encoding: EncodingLike,
    num_qubits: int | None,
    *,
    columns: Columns,
    nulls: str,
    labels: Any = None,
    **keywords: Any,
) -> tuple[Source, Job]:
    """Opens the data, and checks the rest of `encode`'s keywords against its rows."""
    function = resolve(encoding, num_qubits)
    source = open_rows(data, function, columns=columns, nulls=nulls, labels=labels)
    try:
        return source, prepare(
            function, source.width, source.dtype, num_qubits=num_qubits, **keywords
        )
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None


def encode_source(source: Source, job: Job, device: Any) -> jax.Array:
    """The states of all rows, of which a process reads only those that its devices hold."""
    count = source.num_rows
    if not divides(count, device):
        raise ValueError(
            f"{source.name}: its {count} rows do not divide evenly over {device}. "
            "Use a Loader, which takes any number of rows."
        )
    own = own_rows(count, device)
    with contextlib.closing(source.blocks(own)) as blocks:
        try:
            return encode_own(blocks, own, count, job, device)
        except InvalidRowError as error:
            raise located(error, source, error.row) from None


def encode_own(
    blocks: Iterable[Block], own: list[range], count: int, job: Job, device: Any
) -> jax.Array:
    """Encodes `count` rows, given the blocks that hold this process's `own` ones."""

    def others(rows: int) -> np.ndarray:
        # They take no memory, and the upload passes over them.
        return np.broadcast_to(np.zeros((), job.row_dtype), (rows, job.width))

    def all_rows() -> Iterator[np.ndarray]:
        cutter, done = Cutter(iter(blocks)), 0
        for rows in own:
            if rows.start > done:
                yield others(rows.start - done)
            yield from (block.features for block in cutter.take(len(rows)))
            done = rows.stop
        if count > done:
            yield others(count - done)

    return from_host.encode_blocks(all_rows(), count, job, device)


def located(error: InvalidRowError, source: Source, row: int) -> InvalidRowError:
    """The error, naming the file that holds a row of the source and the row's place there."""
    name, place = source.locate(row)
    return InvalidRowError(f"{place} of {name}" if source.file_names else place, error.reason)


def divides(count: int, device: Any) -> bool:
    if not isinstance(device, Sharding):
        return True
    rows_each = device.shard_shape((device.num_devices,) * 2)[0]
    return count % (device.num_devices // rows_each) == 0


def own_rows(count: int, device: Any) -> list[range]:
    """The rows that this process's devices hold, in order."""
    if not isinstance(device, Sharding) or device.is_fully_addressable:
        return [range(count)]
    indices = device.addressable_devices_indices_map((count, device.num_devices))
    spans = {range(count)[index[0]] for index in indices.values() if index}
    return sorted(spans, key=lambda rows: rows.start)
