"""From the rows of a `Source` to states, on one device or on the devices of many processes."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_host
from qdp_jax._eager.job import Job, prepare
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._encodings.spec import Spec
from qdp_jax._interop import tensors_in
from qdp_jax._readers import (
    Columns,
    Format,
    Selection,
    Source,
    Transform,
    is_file_or_table,
    is_sliced,
    open_source,
)

_READING = ("columns", "nulls", "labels", "format", "transform")


def open_rows(
    data: Any,
    spec: Spec,
    *,
    columns: Columns,
    nulls: str,
    labels: Any = None,
    format: Format = None,
    transform: Transform = None,
) -> Source:
    """Opens the data as the rows that the encoding takes."""
    selection = Selection.checked(columns, nulls, labels, spec.row_axes == 0, format)
    if not (is_file_or_table(data) or is_sliced(data)):
        data = np.asarray(tensors_in.as_array(data))
    return open_source(data, selection, transform)


def open_job(
    data: Any, encoding: EncodingLike, num_qubits: int | None, **keywords: Any
) -> tuple[Source, Job]:
    """Opens the data, and checks the rest of `encode`'s keywords against its rows."""
    spec = resolve(encoding, num_qubits)
    reading = {name: keywords.pop(name) for name in _READING if name in keywords}
    source = open_rows(data, spec, **reading)
    try:
        return source, prepare(spec, source.width, source.dtype, num_qubits=num_qubits, **keywords)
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
    own = from_host.own_rows(count, job.destination(device))
    with contextlib.closing(source.blocks(own)) as blocks:
        try:
            states = from_host.encode_blocks(blocks, count, job, device)
        except InvalidRowError as error:
            source.check_unchanged(own)
            raise located(error, source, error.row) from None
    source.check_unchanged(own)
    return states


def located(error: InvalidRowError, source: Source, row: int) -> InvalidRowError:
    """The error, naming the file that holds a row of the source and the row's place there."""
    name, place = source.locate(row)
    if source.file_names:
        return InvalidRowError(f"{place} of {name}", error.reason)
    return InvalidRowError(place, error.reason)


def divides(count: int, device: Any) -> bool:
    """Whether so many rows can be shared evenly among the devices."""
    if not isinstance(device, Sharding):
        return True
    # An array with a row and a column for each device can be split in any way.
    devices = device.num_devices
    rows_in_a_shard, _ = device.shard_shape((devices, devices))
    row_shards = devices // rows_in_a_shard
    return count % row_shards == 0
