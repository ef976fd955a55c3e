import io
import pathlib
import pickle
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import read
from qdp_jax._readers import Selection, open_source
from tests.readers import samples
from tests.readers.samples import every_format, matrix, tensor_proto, varint, write


@every_format
def test_every_format_gives_the_same_values(tmp_path, name):
    x = matrix()
    result = read(write(tmp_path, name, x))
    assert_array_equal(result, x, strict=True)
    assert result.flags.writeable
    assert result.flags.owndata


@every_format
def test_suffix_in_upper_case(tmp_path, name):
    path = write(tmp_path, name, matrix()).rename(tmp_path / name.upper())
    assert_array_equal(read(str(path)), matrix())


@every_format
def test_empty_and_garbled_files_are_named(tmp_path, name):
    path = write(tmp_path, name, matrix())
    for content in (b"", bytes(range(256)) * 3):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            read(path)


@pytest.mark.parametrize("name", [n for n in samples.WRITERS if not n.endswith((".csv", ".tsv"))])
def test_truncated_files_are_named(tmp_path, name):
    path = write(tmp_path, name, matrix())
    whole = path.read_bytes()
    for length in (3, len(whole) // 2 + 1, len(whole) - 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            read(path)


@pytest.mark.parametrize("name", ["list.parquet", "list.arrow", "c.npy", "x.npz", "x.csv"])
def test_a_file_without_rows_says_so(tmp_path, name):
    path = write(tmp_path, name, matrix(0))
    if name == "x.csv":
        path.write_text("a,b\n")
    with pytest.raises(ValueError, match=f"{name}: it has no rows"):
        read(path)


@pytest.mark.parametrize("name", ["c.npy", "fortran.npy", "x.npz", "x.pt", "x.pb"])
def test_images_flatten_to_a_row_each(tmp_path, name):
    images = matrix(5, 12).reshape(5, 2, 3, 2)
    assert_array_equal(read(write(tmp_path, name, images)), images.reshape(5, 12))


def test_a_vector_is_one_row(tmp_path):
    assert_array_equal(read(write(tmp_path, "c.npy", np.arange(3))), [[0, 1, 2]])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.complex64])
def test_arrays_keep_their_type(tmp_path, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    assert_array_equal(read(write(tmp_path, "c.npy", x)), x, strict=True)


def test_array_columns_are_chosen_by_position(tmp_path):
    path = write(tmp_path, "c.npy", matrix())
    assert_array_equal(read(path, columns=[-1, 0]), matrix()[:, [2, 0]])
    with pytest.raises(ValueError, match="no names"):
        read(path, columns="x")
    with pytest.raises(ValueError, match="no column 3"):
        read(path, columns=3)


def test_the_arrays_of_an_archive_are_its_columns(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=matrix(), a=np.arange(4), b=np.ones(4))
    with pytest.raises(ValueError, match=r"'x', 'a', 'b'.*`columns`"):
        read(path)
    assert_array_equal(read(path, columns="x"), matrix())
    assert_array_equal(read(path, columns=["b", "a"]), [[1, 0], [1, 1], [1, 2], [1, 3]])
    with pytest.raises(ValueError, match="equal length"):
        read(path, columns=["x", "a"])


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize("name", ["c.npy", "x.npz", "x.pt"])
def test_objects_are_never_unpickled(tmp_path, name):
    tripwire = Tripwire(tmp_path / "unpickled")
    if name == "x.pt":
        pytest.importorskip("torch").save(tripwire, tmp_path / name)
    else:
        write(tmp_path, name, np.array([tripwire]))
    with pytest.raises(ValueError, match="never unpickled"):
        read(tmp_path / name)
    assert not tripwire.path.exists()
    pickle.loads(pickle.dumps(tripwire))
    assert tripwire.path.exists()


def test_versions_of_npy(tmp_path):
    with open(path := tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, matrix(), version=(3, 0))
    assert_array_equal(read(path), matrix())
    path.write_bytes(path.read_bytes().replace(b"NUMPY\x03", b"NUMPY\x04"))
    with pytest.raises(ValueError, match=r"version 4\.0"):
        read(path)


def test_the_first_version_of_feather_is_named(tmp_path):
    (path := tmp_path / "a.feather").write_bytes(b"FEA1" + bytes(64) + b"FEA1")
    with pytest.raises(ValueError, match="Feather version 1"):
        read(path)


@pytest.mark.parametrize("name", ["list.arrow", "c.npy", "x.pt"])
def test_only_large_blocks_keep_a_mapping(tmp_path, name):
    if not (maps := pathlib.Path("/proc/self/maps")).exists():
        pytest.skip("needs Linux")
    for width, is_mapped in [(3, False), (2**11, True)]:
        path = write(tmp_path, name, matrix(10, width), str(width))
        source = open_source(path, Selection())
        blocks = list(source.blocks())
        assert (str(path) in maps.read_text()) == is_mapped
        assert_array_equal(np.vstack([block.features for block in blocks]), matrix(10, width))


def test_text_arrays_are_refused(tmp_path):
    with pytest.raises(ValueError, match="must be numbers"):
        read(write(tmp_path, "c.npy", np.array([["1", "2"]])))


def test_torch_containers_and_types(tmp_path):
    torch = pytest.importorskip("torch")
    x, path = torch.tensor([[1.5, -2], [3, 4]]), tmp_path / "a.pt"
    for saved, columns in [
        ({"x": x, "epoch": 3}, "x"),
        ((x, torch.zeros(2)), 0),
        (x.bfloat16(), None),
        (x.T.contiguous().T, None),
        (torch.nn.Parameter(x), None),
    ]:
        torch.save(saved, path)
        assert read(path, columns=columns).tolist() == x.tolist()
    torch.save(x, path, _use_new_zipfile_serialization=False)
    assert read(path).tolist() == x.tolist()
    torch.save({"x": "text"}, path)
    with pytest.raises(ValueError, match="expected a tensor, got str"):
        read(path)


@pytest.mark.parametrize(
    ("dtype", "number", "payload", "expected"),
    [
        (2, 4, struct.pack("<2d", 0.1, -2), np.array([0.1, -2])),
        (1, 5, struct.pack("<2f", 0.1, -2), np.array([0.1, -2], np.float32)),
        (6, 7, varint(5) + varint(-2), np.array([5, -2], np.int8)),
        (9, 10, varint(2**40) + varint(-2), np.array([2**40, -2])),
        (10, 11, b"\x01\x00", np.array([True, False])),
        (19, 13, varint(0x3E00) + varint(0xC000), np.array([1.5, -2], np.float16)),
        (8, 9, struct.pack("<4f", 1, 2, 3, 4), np.array([1 + 2j, 3 + 4j], np.complex64)),
    ],
)
def test_tensor_proto_types(tmp_path, dtype, number, payload, expected):
    pytest.importorskip("google.protobuf")
    (path := tmp_path / "a.pb").write_bytes(tensor_proto(dtype, [2], number, payload))
    assert_array_equal(read(path), expected[None], strict=True)


def test_tensor_proto_must_hold_what_it_declares(tmp_path):
    pytest.importorskip("google.protobuf")
    (path := tmp_path / "a.pb").write_bytes(tensor_proto(2, [2**40, 2**20], 6, bytes(8)))
    with pytest.raises(ValueError, match=r"at most 2\*\*46 values"):
        read(path)
    path.write_bytes(tensor_proto(2, [2, 3], 6, struct.pack("<d", 1.5)))
    assert read(path).tolist() == [[1.5] * 3] * 2  # As TensorFlow writes a constant.
    path.write_bytes(tensor_proto(2, [2, 3], 6, bytes(16)))
    with pytest.raises(ValueError, match="holds 2 values"):
        read(path)


def huge_header():
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (2**40, 2**20)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def test_arrays_that_declare_more_than_they_hold(tmp_path):
    (tmp_path / "a.npy").write_bytes(huge_header())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", huge_header())
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="truncated"):
            read(tmp_path / name)


def test_small_files_that_declare_huge_tables(tmp_path):
    def write_nulls(rows):
        column = pa.Array.from_buffers(pa.null(), rows, [None])
        samples.write_ipc(tmp_path / "a.arrow", pa.table({"x": column}), rows=2**31 - 1)
        return tmp_path / "a.arrow"

    with pytest.raises(MemoryError, match=r"a\.arrow needs 8,796,093,022,208 bytes"):
        read(write_nulls(2**40), nulls="fill_zero")
    wide = pa.list_(pa.list_(pa.float64(), 2**16), 2**16)
    pq.write_table(pa.table({"x": pa.array([], wide)}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"1 to 2\*\*30 values, got 4294967296"):
        read(tmp_path / "a.parquet")


def test_a_tensor_that_declares_a_huge_shape(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(1).expand(2**30, 2**20), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"at most 2\*\*46 values"):
        read(tmp_path / "a.pt")


def test_parquet_checksums_are_verified(tmp_path):
    path, x = tmp_path / "a.parquet", matrix()
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(samples.wide_table(x), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(x[3, 1].tobytes(), bytes(8)))
    with pytest.raises(ValueError, match=r"a\.parquet.*checksum"):
        read(path)
