"""Writes one matrix in every format, with the formats' own libraries or straight from a spec."""

import gzip
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def matrix(rows=23, width=3, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, width))


def unit_rows(x):
    """The amplitude states of real rows."""
    padded = np.zeros((len(x), max(2, 1 << (x.shape[1] - 1).bit_length())))
    padded[:, : x.shape[1]] = x
    return padded / np.linalg.norm(padded, axis=1, keepdims=True)


def list_table(x, **others):
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]), **others})


def wide_table(x, **others):
    return pa.table({f"f{i}": column for i, column in enumerate(x.T)} | others)


def write_ipc(path, table, rows=5, compression=None, stream=False):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    opener = pa.ipc.new_stream if stream else pa.ipc.new_file
    with opener(str(path), table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=rows)


def text(x, delimiter=","):
    return "".join(delimiter.join(map(repr, row)) + "\n" for row in x.tolist())


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def tensor_proto(dtype, shape, number, payload):
    dims = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    return b"\x08" + varint(dtype) + field(2, dims) + field(number, payload)


def _torch(path, x):
    torch = pytest.importorskip("torch")
    torch.save(torch.from_numpy(x), path)


def _proto(path, x):
    pytest.importorskip("google.protobuf")
    path.write_bytes(tensor_proto(2, x.shape, 6, struct.pack(f"<{x.size}d", *x.ravel())))


def _hdf5(path, x):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["x"] = x


def _npy(path, x):
    with open(path, "wb") as file:
        np.save(file, x)


def _npz(path, x):
    with open(path, "wb") as file:
        np.savez_compressed(file, x=x)


WRITERS = {
    "list.parquet": lambda path, x: pq.write_table(list_table(x), path, row_group_size=5),
    "wide.parquet": lambda path, x: pq.write_table(wide_table(x), path, row_group_size=7),
    "list.arrow": lambda path, x: write_ipc(path, list_table(x)),
    "lz4.feather": lambda path, x: write_ipc(path, wide_table(x), compression="lz4"),
    "stream.arrow": lambda path, x: write_ipc(path, list_table(x), stream=True),
    "c.npy": _npy,
    "fortran.npy": lambda path, x: _npy(path, np.asfortranarray(x)),
    "big_endian.npy": lambda path, x: _npy(path, x.astype(">f8")),
    "x.npz": _npz,
    "x.h5": _hdf5,
    "x.pt": _torch,
    "x.pth": _torch,
    "x.pb": _proto,
    "x.csv": lambda path, x: path.write_text(text(x)),
    "x.tsv": lambda path, x: path.write_text(text(x, "\t")),
    "x.csv.gz": lambda path, x: path.write_bytes(gzip.compress(text(x).encode(), mtime=0)),
}

every_format = pytest.mark.parametrize("name", WRITERS)


def write(folder, name, x, prefix=""):
    path = folder / (prefix + name)
    WRITERS[name](path, x)
    return path
