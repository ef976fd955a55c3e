"""Parquet. Row groups decode in parallel, and a large one streams page by page."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from qdp_jax._readers import tables
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection

SUFFIXES = (".parquet", ".pq")


class _Parquet(tables.TableReader):
    seekable = False

    def __init__(self, file: File, selection: Selection) -> None:
        self._file = file
        with file.open() as handle:
            parquet = pq.ParquetFile(handle)
            self._metadata, schema = parquet.metadata, parquet.schema_arrow
        groups = range(self._metadata.num_row_groups)
        rows = [self._metadata.row_group(group).num_rows for group in groups]
        if sum(rows) != self._metadata.num_rows:
            raise Refusal("its row groups do not add up to its number of rows, so it is corrupt.")
        super().__init__(schema, rows, selection)

    def batches(
        self, part: int, start: int, stop: int, columns: list[int], step: int
    ) -> Iterator[Sequence[pa.Array]]:
        names = [self._schema.field(position).name for position in columns]
        if any(self._schema.get_field_index(name) < 0 for name in names):
            raise Refusal("several of its columns have the same name. Rename them.")
        # Each column has a buffer, and each refill of a remote file's is a request.
        buffer_size = max(2**16, (2**20 if self._file.is_local else 2**25) // len(names))
        with self._file.open() as handle:
            parquet = pq.ParquetFile(
                handle,
                metadata=self._metadata,
                buffer_size=buffer_size,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            unique = list(dict.fromkeys(names))
            # Few large row groups are in flight at once, so their columns get the threads.
            by_column = len(unique) > 1 and stop - start > step
            decoded = parquet.iter_batches(min(step, stop), [part], unique, use_threads=by_column)
            for batch in tables.windows(decoded, start, stop, step):
                yield batch.select(names).columns


def open_file(file: File, selection: Selection) -> Reader:
    return _Parquet(file, selection)
