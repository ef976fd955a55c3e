"""Arrow IPC: the file format, which is also Feather's, and the stream format."""

import struct
from collections.abc import Iterator, Sequence

import pyarrow as pa

from qdp_jax._readers import tables
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection, check_fits_memory

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")

_MAGIC = b"ARROW1"


class _Arrow(tables.TableReader):
    def __init__(self, file: File, selection: Selection) -> None:
        self._file = file
        with file.open(mapped=True) as handle:
            magic = handle.read_at(len(_MAGIC), 0)
            if magic.startswith(b"FEA1"):
                raise Refusal(
                    "it is in Feather version 1, which is not Arrow. Save it as version 2."
                )
            self._is_stream = magic != _MAGIC
            if self._is_stream:
                handle.seek(0)
                stream = pa.ipc.open_stream(handle)
                schema, rows = stream.schema, [sum(batch.num_rows for batch in stream)]
                self.seekable = False
                if handle.tell() != file.size:
                    raise Refusal("more data follows the end of its stream, so it is corrupt.")
            else:
                schema = pa.ipc.open_file(handle).schema
                rows, is_compressed = _batch_rows(handle)
                self.seekable = file.is_local and not is_compressed
        super().__init__(schema, rows, selection)
        if not (self.seekable or self._is_stream):
            check_fits_memory(max(rows, default=0) * self.width * self.dtype.itemsize, "a batch")

    def batches(
        self, part: int, start: int, stop: int, columns: list[int], step: int
    ) -> Iterator[Sequence[pa.Array]]:
        # To leave columns out, pyarrow copies the others, even from a mapping.
        included = range(len(self._schema)) if self.seekable else sorted(set(columns))
        places = {position: place for place, position in enumerate(included)}
        fields = None if len(included) == len(self._schema) else list(included)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)

        def chosen(batch: pa.RecordBatch) -> pa.RecordBatch:
            batch = batch.select([places[position] for position in columns])
            batch.validate()
            return batch

        # A mapping keeps every page that was read, so it serves only for short reads.
        with self._file.open(mapped=self.seekable) as handle:
            if self._is_stream:
                stored = pa.ipc.open_stream(handle, options=options)
            else:
                stored = [pa.ipc.open_file(handle, options=options).get_batch(part)]
            for batch in tables.windows(map(chosen, stored), start, stop, step):
                batch.validate(full=True)  # pyarrow trusts a file's offsets until asked.
                yield batch.columns


def open_file(file: File, selection: Selection) -> Reader:
    return _Arrow(file, selection)


def _batch_rows(handle: pa.NativeFile) -> tuple[list[int], bool]:
    """Each batch's number of rows, and whether any batch is compressed.

    pyarrow tells these only by fetching and decompressing each batch, so this follows the
    footer to the batches' headers. The layouts are those of Arrow's File.fbs and Message.fbs.
    """
    rows, is_compressed = [], False
    end = handle.size() - len(_MAGIC) - 4
    try:
        (length,) = struct.unpack("<i", handle.read_at(4, end))
        footer = handle.read_at(length, end - length)
        if field := _field(footer, _follow(footer, 0), 3):  # Footer.recordBatches
            vector = _follow(footer, field)
            for index in range(struct.unpack_from("<I", footer, vector)[0]):
                offset, length = struct.unpack_from("<qi", footer, vector + 4 + 24 * index)
                if not 0 <= offset <= offset + length <= end:
                    raise Refusal(f"batch {index} lies outside the file, so it is corrupt.")
                header = handle.read_at(length, offset)
                header = header[8:] if header.startswith(b"\xff" * 4) else header[4:]
                batch = _follow(header, _field(header, _follow(header, 0), 2))  # Message.header
                field = _field(header, batch, 0)  # RecordBatch.length
                rows.append(struct.unpack_from("<q", header, field)[0] if field else 0)
                is_compressed |= bool(_field(header, batch, 3))  # RecordBatch.compression
    except struct.error:
        raise Refusal(f"the header of batch {len(rows)} is corrupt.") from None
    return rows, is_compressed


def _follow(buffer: bytes, position: int) -> int:
    return position + struct.unpack_from("<I", buffer, position)[0]


def _field(buffer: bytes, table: int, number: int) -> int:
    """Where a field of a FlatBuffers table lies, or 0 if it has its default value."""
    layout = table - struct.unpack_from("<i", buffer, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", buffer, layout)[0]:
        return 0
    (offset,) = struct.unpack_from("<H", buffer, layout + 4 + 2 * number)
    return offset and table + offset
