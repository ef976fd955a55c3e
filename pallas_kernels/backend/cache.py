"""Keeps compiled kernels on disk, so that a later process need not even import Triton."""

import contextlib
import functools
import hashlib
import os
import pathlib
import tempfile
import threading
import warnings
import weakref
import zlib

from qdp_jax.pallas_kernels.backend import ahead, compiler, installed

# Most take 5 to 50 kB. Those that have gone unused for longest are removed first.
MAX_KERNELS = 4096
_SUFFIX = ".kernel"
# How the names of Triton's environment variables begin. Asking Triton would mean importing it.
SWITCH_PREFIXES = (
    "TRITON_",
    "ALLOW_LHS_",
    "AMDGCN_",
    "DISABLE_",
    "LLVM_",
    "MLIR_",
    "NVPTX_",
    "PTXAS_",
    "USE_IR_LOC",
)
# A thread that wants a kernel which another is compiling waits for that one.
_locks = weakref.WeakValueDictionary[pathlib.Path, threading.Lock]()


def folder() -> pathlib.Path:
    if chosen := os.environ.get("QDP_CACHE_DIR"):
        return pathlib.Path(chosen)
    return pathlib.Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qdp_jax"
    )


def compiled(request: compiler.Request) -> compiler.Compiled:
    """The kernel from the cache, or newly compiled if it is missing or damaged there."""
    path = folder() / f"{_key(request)}{_SUFFIX}"
    with _locks.setdefault(path, threading.Lock()):
        kernel = _read(path)
        if kernel is None:
            ahead.start()
            kernel = compiler.compile_kernel(request)
            _keep(path, zlib.compress(kernel.shared_bytes.to_bytes(4) + kernel.code))
    return kernel


def _read(path: pathlib.Path) -> compiler.Compiled | None:
    try:
        # zlib's checksum shows any damage.
        content = zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return compiler.Compiled(content[4:], int.from_bytes(content[:4]))


def _key(request: compiler.Request) -> str:
    target = request.target
    kernel = request.source, request.dtypes, request.options
    # A kernel that is found here is not checked against the card's limits again.
    card = target.architecture, target.most_shared_bytes, target.tensor_memory_columns
    switches = sorted(item for item in os.environ.items() if item[0].startswith(SWITCH_PREFIXES))
    text = repr((kernel, card, installed.triton_version(), switches))
    return hashlib.sha256(text.encode()).hexdigest()


def write_whole(path: pathlib.Path, content: bytes) -> None:
    """No reader, in any thread or process, sees a part of the file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
        draft = pathlib.Path(temporary, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _keep(path: pathlib.Path, content: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
        return
    kept = list(path.parent.glob("[0-9a-f]" * len(path.stem) + _SUFFIX))
    # Another process may be removing the same files.
    with contextlib.suppress(OSError):
        if len(kept) > MAX_KERNELS:
            for old in sorted(kept, key=os.path.getmtime)[: -(MAX_KERNELS * 3 // 4)]:
                old.unlink()


@functools.cache
def _warn_once(path: pathlib.Path, reason: str | None) -> None:
    warnings.warn(
        f"qdp_jax cannot keep compiled kernels in {path} ({reason}), so each process compiles "
        "them again. Set QDP_CACHE_DIR to a folder that it can write to.",
        RuntimeWarning,
        stacklevel=1,
    )
