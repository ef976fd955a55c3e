"""From the rows of a `Source` to states, on one device or on the devices of many processes."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from qdp_jax import _host, _placement, _tensors
from qdp_jax._job import EncodingLike, InvalidRowError, Job, prepare, resolve
from qdp_jax._narrowing import narrow
from qdp_jax._plan import Plan, host_array
from qdp_jax._readers import Columns, Selection, Source, is_file_or_table, open_source

RowReader = Callable[[range], Iterable[np.ndarray]]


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
    takes_scalars = isinstance(function, Plan) and function.encoding.row_axes == 0
    selection = Selection.checked(columns, nulls, labels, vector_is_column=takes_scalars)
    data = data if is_file_or_table(data) else host_array(_tensors.as_array(data))
    source = open_source(data, selection)
    try:
        return source, prepare(
            function, source.width, source.dtype, num_qubits=num_qubits, **keywords
        )
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None


def encode_source(source: Source, job: Job, device: Any) -> jax.Array:
    """The states of all rows, of which a process reads only those that its devices hold."""
    with contextlib.ExitStack() as reads, naming_rows(source, int):

        def read(rows: range) -> Iterator[np.ndarray]:
            blocks = reads.enter_context(contextlib.closing(source.blocks([rows])))
            return (block.features for block in blocks)

        count = source.num_rows
        if not isinstance(device, Sharding):
            return _host.encode_blocks(read(range(count)), count, job, device)
        if not divides(count, device):
            raise ValueError(
                f"{source.name}: its {count} rows do not divide evenly over {device}. "
                "Use a Loader, which takes any number of rows."
            )
        if device.is_fully_addressable:
            return _host.encode_blocks(read(range(count)), count, job, device)
        return encode_shards(read, count, job, device)


@contextlib.contextmanager
def naming_rows(source: Source, row_of: Callable[[int], int]) -> Iterator[None]:
    """Makes the error for an invalid row name its file, and its place there."""
    try:
        yield
    except InvalidRowError as error:
        name, row = source.locate(row_of(error.row))
        raise InvalidRowError(
            f"{row} of {name}" if source.is_files else row, error.reason
        ) from None


def splits_states(device: Any) -> bool:
    return _placement.pieces(device, 2) > 1


def divides(num_rows: int, sharding: Sharding) -> bool:
    rows_each = sharding.shard_shape((sharding.num_devices,) * 2)[0]
    return num_rows % (sharding.num_devices // rows_each) == 0


def with_whole_rows(sharding: Sharding, num_rows: int) -> Sharding:
    """`sharding` without its split of the rows, for a last batch that does not divide."""
    if not isinstance(sharding, NamedSharding):
        raise ValueError(
            f"The last batch, of {num_rows} rows, does not divide evenly over {sharding}. "
            "Pass a NamedSharding, or drop_last=True."
        )
    warnings.warn(
        f"The last batch, of {num_rows} rows, does not divide evenly over the devices, so each "
        "device gets all of its rows. Pass drop_last=True to leave it out.",
        stacklevel=3,
    )
    return sharding.update(spec=PartitionSpec(None, *sharding.spec[1:]))


def local_rows(num_rows: int, sharding: Sharding) -> dict[jax.Device, range]:
    """The rows that each of this process's devices holds."""
    indices = sharding.addressable_devices_indices_map((num_rows, sharding.num_devices))
    return {device: range(num_rows)[index[0]] for device, index in indices.items() if index}


def encode_shards(read: RowReader, num_rows: int, job: Job, sharding: Sharding) -> jax.Array:
    """Encodes this process's rows. Unless states are split, no device waits for another."""
    if splits_states(sharding):
        return _encode_split_states(read, num_rows, job, sharding)
    shards: dict[range, jax.Array] = {}
    arrays = []
    with jax.set_mesh(None):
        for device, rows in local_rows(num_rows, sharding).items():
            if rows not in shards:
                try:
                    shards[rows] = _host.encode_blocks(read(rows), len(rows), job, device)
                except InvalidRowError as error:
                    raise InvalidRowError(rows[error.row], error.reason) from None
            with job.scope():
                arrays.append(jax.device_put(shards[rows], device))
    with job.scope():
        shape = num_rows, job.state_size
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=job.dtype)


def _encode_split_states(read: RowReader, num_rows: int, job: Job, sharding: Sharding) -> jax.Array:
    job.require_memory(num_rows, sharding, input_rows=num_rows)
    held = {
        rows: np.concatenate([*read(rows)]) for rows in {*local_rows(num_rows, sharding).values()}
    }
    narrowed = {rows: narrow(x, job.narrowing, job.row_dtype) for rows, x in held.items()}

    def shard(index: Any) -> np.ndarray:
        return narrowed[range(num_rows)[index[0]]][:, index[1]]

    with job.scope():
        placement = job.row_placement(sharding)
        placed = jax.make_array_from_callback((num_rows, job.width), placement, shard)
    states, first_invalid = job.run(placed)
    if first_invalid is not None and (number := int(first_invalid)) >= 0:
        for rows, values in held.items():
            if number in rows:
                raise job.error(number, values[number - rows.start])
    return states
