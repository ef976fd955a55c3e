"""The cache of compiled kernels on disk."""

import concurrent.futures
import dataclasses
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import pytest

from qdp_jax.pallas_kernels.backend import cache, compiler, installed
from qdp_jax.pallas_kernels.backend.target import Target
from tests.pallas_kernels.compiling import needs_triton

SOURCE = "@jit\ndef one(out):\n    tl.store(out, 1)\n"
REQUEST = compiler.Request("one", SOURCE, ("int32",), 1, Target("cuda", "", "sm_90"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QDP_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def stand_in(request):
    return compiler.Compiled(repr(request).encode() * 1000, 70_000 + request.warps)


@pytest.fixture
def compiled(monkeypatch):
    """The requests that reach the compiler."""
    requests = []
    monkeypatch.setattr(compiler, "compile_kernel", lambda r: requests.append(r) or stand_in(r))
    return requests


def test_all_that_changes_a_kernel_is_in_its_key(compiled, monkeypatch):
    changes = {"source": SOURCE + " ", "dtypes": ("int64",), "warps": 2}
    changes["target"] = Target("cuda", "", "sm_89")
    requests = [REQUEST, *(dataclasses.replace(REQUEST, **{k: v}) for k, v in changes.items())]
    assert [*map(cache.compiled, requests * 2)] == [*map(stand_in, requests * 2)]
    assert compiled == requests
    monkeypatch.setattr(installed, "triton_version", lambda: "99.0")
    cache.compiled(REQUEST)
    assert compiled == [*requests, REQUEST]


@pytest.mark.parametrize("switch", ["TRITON_DEBUG", "DISABLE_MMA_V5", "AMDGCN_USE_BUFFER_OPS"])
def test_tritons_switches_are_in_the_key(switch, compiled, monkeypatch):
    for value in ("0", "1", "0", "1"):
        monkeypatch.setenv(switch, value)
        cache.compiled(REQUEST)
    assert len(compiled) == 2


@needs_triton
def test_the_installed_triton_has_no_other_switch():
    """Triton names only the switches that are set, so this sets every name in its library."""
    from triton._C import libtriton

    library = pathlib.Path(libtriton.__file__).read_bytes()
    names = list({name.decode() for name in re.findall(rb"\0([A-Z][A-Z0-9_]{6,})(?=\0)", library)})
    switches = set()
    for first in range(0, len(names), 500):
        with mock.patch.dict(os.environ, dict.fromkeys(names[first : first + 500], "1")):
            switches.update(libtriton.get_cache_invalidating_env_vars())
    assert "DISABLE_MMA_V5" in switches
    assert not [name for name in switches if not name.startswith(cache.SWITCH_PREFIXES)]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_replaced(damage, compiled, folder):
    cache.compiled(REQUEST)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.compiled(REQUEST) == cache.compiled(REQUEST) == stand_in(REQUEST)
    assert len(compiled) == 2


def test_a_folder_that_cannot_be_made_is_one_warning(compiled, folder):
    folder.touch()
    with pytest.warns(
        RuntimeWarning, match="cannot keep compiled kernels.*QDP_CACHE_DIR"
    ) as warned:
        assert cache.compiled(REQUEST) == cache.compiled(REQUEST) == stand_in(REQUEST)
    assert len(warned) == 1


def test_only_the_kernels_longest_unused_are_removed(compiled, folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 4)
    folder.mkdir()
    (folder / "notes.kernel").touch()
    for warps in range(2, 12):
        cache.compiled(REQUEST)
        cache.compiled(dataclasses.replace(REQUEST, warps=warps))
        for path in folder.iterdir():
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
    assert compiled.count(REQUEST) == 1
    assert (folder / "notes.kernel").exists()
    assert len([*folder.iterdir()]) <= 5


def test_threads_that_write_and_remove_the_same_files(compiled, monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 4)
    requests = [dataclasses.replace(REQUEST, warps=k // 8 % 7) for k in range(400)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert [*threads.map(cache.compiled, requests)] == [*map(stand_in, requests)]


def test_threads_that_want_the_same_kernel_compile_it_once(compiled):
    requests = [dataclasses.replace(REQUEST, warps=k // 8) for k in range(80)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(cache.compiled, requests))
    assert sorted(request.warps for request in compiled) == [*range(10)]


@needs_triton
def test_processes_share_kernels_and_a_later_one_needs_no_triton(folder):
    script = f"""
import sys
from qdp_jax.pallas_kernels.backend.cache import compiled
from qdp_jax.pallas_kernels.backend.compiler import Request, Target
print(b".entry one" in compiled({REQUEST!r}).code, "triton" in sys.modules, end="")
"""

    def output(_=None):
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert "True True" in [*threads.map(output, range(2))]
    assert output() == "True False"
    assert len([*folder.iterdir()]) == 1
