import subprocess
import sys

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax import Loader, read
from tests.readers.samples import WRITERS, every_format, matrix, unit_rows, wide_table, write

X = matrix(12)


@pytest.fixture
def folder(tmp_path):
    """Twelve files of a row each, among what tools leave beside them."""
    for row in range(12):
        write(tmp_path, "wide.parquet", X[row : row + 1], f"part-{row}.")
    write(tmp_path, "wide.parquet", X[:0], "part-5b.")
    (tmp_path / "_temporary").mkdir()
    write(tmp_path / "_temporary", "c.npy", X)
    for name in ("_SUCCESS", ".part-0.parquet", "README.md"):
        (tmp_path / name).write_text("not data")
    return tmp_path


def test_a_folder_is_read_in_natural_order(folder):
    assert_array_equal(read(folder), X)


def test_globs_and_lists(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert_array_equal(read("part-1?.*"), X[10:])
    assert_array_equal(read(["part-3.wide.parquet", folder / "part-[01].*"]), X[[3, 0, 1]])
    assert_array_equal(read(f"file://{folder}/*.parquet"), X)
    (folder / "a" / "b").mkdir(parents=True)
    write(folder / "a" / "b", "c.npy", X)
    assert_array_equal(read("**/*.npy"), X)


@pytest.mark.parametrize("prefix", ["[1] ", "a:b", "50%20#?"])
def test_odd_file_names_are_taken_literally(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    assert_array_equal(read(write(tmp_path, "c.npy", X, prefix).name), X)


@pytest.mark.parametrize("name", ["missing.csv", "*.csv", "missing/*", ""])
def test_missing_files(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        read(tmp_path / name)


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_a_broken_link_is_not_passed_over(folder, pattern):
    (folder / "notes.txt").symlink_to("gone")
    assert_array_equal(read(folder / pattern), X)
    (folder / "part-12.parquet").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"part-12\.parquet: it is a broken link"):
        read(folder / pattern)


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_a_link_back_up_the_tree_repeats_no_row(folder, pattern):
    (folder / "inner").mkdir()
    (folder / "inner" / "up").symlink_to(folder)
    assert_array_equal(read(folder / pattern), X)


def test_the_parent_of_a_linked_folder(tmp_path):
    (tmp_path / "real" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    write(tmp_path / "real", "c.npy", X)
    write(tmp_path, "c.npy", -X)
    assert_array_equal(read(tmp_path / "link" / ".." / "c.npy"), X)


def test_unknown_suffixes_schemes_and_types(tmp_path):
    (tmp_path / "a.xlsx").write_text("1")
    with pytest.raises(ValueError, match=r"a\.xlsx: .*`format`.*csv.*parquet"):
        read(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="s3://, gs:// or file://"):
        read("gopher://127.0.0.1/a.csv")
    with pytest.raises(TypeError, match="got ndarray"):
        read(X)


def test_files_that_are_read_together_must_be_alike(tmp_path):
    first = write(tmp_path, "wide.parquet", X)
    pq.write_table(wide_table(X).rename_columns(["f0", "f1", "g"]), tmp_path / "other.parquet")
    with pytest.raises(ValueError, match=r"other\.parquet: it has the columns .*'g'"):
        read([write(tmp_path, "c.npy", X), first, tmp_path / "other.parquet"])
    with pytest.raises(ValueError, match=r"c\.npy: it has rows of 2 values, but .* has 3"):
        read([first, write(tmp_path, "c.npy", X[:, :2])])


def test_files_of_different_types_lose_nothing(tmp_path):
    paths = [write(tmp_path, "c.npy", x, str(i)) for i, x in enumerate([np.ones((1, 3), "u1"), X])]
    assert_array_equal(read(paths), [[1, 1, 1], *X])


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The options that lead to a mock of S3, whose bucket holds a file of every format."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.delenv("AWS_PROFILE", raising=False)
        server.start()
        address = "127.0.0.1:{1}".format(*server.get_host_and_port())
        patch.setenv("AWS_ENDPOINT_URL_S3", f"http://{address}")
        options = f"?endpoint_override={address}&scheme=http&region=us-east-1"
        system, _ = pyarrow.fs.FileSystem.from_uri(f"s3://data{options}&allow_bucket_creation=true")
        system.create_dir("data")

        def put(key, name):
            with system.open_output_stream(f"data/{key}", compression=None) as stream:
                stream.write(write(tmp_path_factory.mktemp("s3"), name, X).read_bytes())
            return f"s3://data/{key}{options}"

        yield put, options
        server.stop()


@every_format
def test_every_format_on_s3(s3, name):
    put, _ = s3
    assert_array_equal(read(put(f"all/my {name}", name)), X)


def test_folders_globs_and_loaders_on_s3(s3):
    put, options = s3
    names = [name for name in WRITERS if name.endswith((".parquet", ".npy"))]
    for name in names:
        put(f"some/{name}", name)
    assert_array_equal(read(f"s3://data/some/*.npy{options}"), np.tile(X, (3, 1)))
    assert_array_equal(read("s3://data/some/c.npy"), X)  # The endpoint is in the environment.
    labels = np.tile(np.arange(12), 3)
    keywords = {"labels": labels, "shuffle": True, "shuffle_buffer": 6}
    batches = list(Loader(f"s3://data/some/*.npy{options}", batch_size=6, **keywords))
    assert len(batches) == 6
    for states, rows in batches:
        assert_allclose(states, unit_rows(X[rows]), atol=1e-6)


def test_errors_do_not_repeat_a_secret(s3):
    _, options = s3
    for error, url in [(FileNotFoundError, options), (ValueError, f"{options}&no_such_option=1")]:
        with pytest.raises(error, match="s3://") as caught:
            read(f"s3://key:dummysecret@data/missing.csv{url}")
        assert "dummysecret" not in str(caught.value)


# Answers the two requests of Google's JSON API that reading an object takes. It needs a process of
# its own, since pyarrow holds the interpreter's lock during some of them.
MOCK_GCS = """
import http.server, json, pathlib, sys

content = pathlib.Path(sys.argv[1]).read_bytes()

class OneObject(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"bucket": "data", "name": "a.parquet", "size": len(content)}).encode()
        self.send_response(206 if "alt=media" in self.path else 200)
        if "alt=media" in self.path:
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            body = content[int(first) : int(last or len(content)) + 1]
            span = f"bytes {first}-{int(first) + len(body) - 1}/{len(content)}"
            self.send_header("Content-Range", span)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), OneObject)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_google_cloud_storage(tmp_path):
    command = [sys.executable, "-c", MOCK_GCS, write(tmp_path, "list.parquet", X)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            options = f"endpoint_override=127.0.0.1:{int(server.stdout.readline())}&scheme=http"
            url = f"gs://anonymous@data/a.parquet?{options}&retry_limit_seconds=5"
            assert_array_equal(read(url), X)
        finally:
            server.kill()
