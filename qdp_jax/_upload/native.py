"""Finds the compiled library, registers its handlers with XLA, and describes arrays to it."""

import ctypes
import functools
import pathlib
import re
import sys
import threading
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_void_p
from typing import Any

import jax
import jaxlib.version
import numpy as np

from qdp_jax._core.arrays import IntegerRangeError
from qdp_jax._core.narrowing import Narrowing

# These follow the enumerations in ffi/.
PLATFORMS = ("cpu", "CUDA", "ROCM")
_TARGETS = ("qdp_jax_open", "qdp_jax_receive", "qdp_jax_take")
_TYPES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "bfloat16", *"fdFD")
_NARROWINGS = (Narrowing.CAST, Narrowing.SCALE_ROWS, Narrowing.REDUCE_ANGLES, Narrowing.CHECK_INDEX)
PENDING, _FAILED, _OUT_OF_RANGE = 1, 2, 3
# Short waits let Ctrl-C through, and notice a call that ended short of its handler.
POLL_MILLISECONDS = 50

TYPE_CODES = {np.dtype(name): code for code, name in enumerate(_TYPES)}
NARROWING_CODES = {narrowing: code for code, narrowing in enumerate(_NARROWINGS)}

_FILE_NAME = "libqdp_ffi.so"
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "qdp_last_error": (c_char_p, []),
    "qdp_jaxlib_version": (c_char_p, []),
    "qdp_handler": (c_void_p, [c_int, c_int]),
    "qdp_load_driver": (c_int, [c_int]),
    "qdp_post": (c_int, [c_void_p, c_void_p, c_int64, c_int64, c_int, c_int, c_bool]),
    "qdp_await_delivery": (c_int, [c_void_p, c_int]),
    "qdp_pin_word": (c_int, [c_void_p, c_void_p]),
    "qdp_watch_word": (c_int32, [c_void_p, c_int32, c_int]),
    "qdp_withdraw": (c_int, [c_void_p]),
    "qdp_read_back": (c_int, [c_void_p, c_void_p, c_void_p, c_int64]),
    "qdp_add_table": (c_int, [c_int32, c_int64, c_int64, c_void_p]),
    "qdp_remove_table": (c_int, [c_int32]),
    "qdp_stats": (None, [c_void_p]),
}
_loading = threading.Lock()


def library() -> ctypes.CDLL:
    """The library, with its handlers registered. A RuntimeError says why there is none."""
    with _loading:
        loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def library_if_any() -> ctypes.CDLL | None:
    try:
        return library()
    except RuntimeError:
        return None


@functools.cache
def _load() -> ctypes.CDLL | str:
    # In an editable install the package spans the checkout and site-packages.
    paths = [pathlib.Path(folder, _FILE_NAME) for folder in sys.modules[__package__].__path__]
    built = [path for path in paths if path.exists()]
    if not built:
        return (
            f"{_FILE_NAME} was not built. Reinstall qdp-jax with a C++17 compiler on the PATH and "
            "QDP_NO_FFI unset"
        )
    try:
        loaded = ctypes.CDLL(str(max(built, key=lambda path: path.stat().st_mtime)))
        for name, signature in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = signature
    except (OSError, AttributeError) as error:
        return f"{error}. Reinstall qdp-jax"
    # A handler that is newer than jaxlib would stop its backends from starting.
    built_for, running = loaded.qdp_jaxlib_version().decode(), jaxlib.version.__version__
    if _release(built_for) > _release(running):
        return f"it was built for jaxlib {built_for} or later, got {running}. Reinstall qdp-jax"
    for platform_code, platform in enumerate(PLATFORMS):
        for target_code, target in enumerate(_TARGETS):
            handler = jax.ffi.pycapsule(loaded.qdp_handler(platform_code, target_code))
            jax.ffi.register_ffi_target(target, handler, platform=platform)
    return loaded


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def check(status: int, dtype: np.dtype | None = None) -> int:
    """Raises the failure that a library call on this thread has just returned."""
    if status == _OUT_OF_RANGE:
        raise IntegerRangeError(dtype)
    if status == _FAILED:
        raise RuntimeError(f"qdp_jax: {library().qdp_last_error().decode()}")
    return status


def reads(dtype: np.dtype) -> bool:
    return _native_order(dtype) in TYPE_CODES


def _native_order(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def describe(arrays: Iterable[np.ndarray]) -> ctypes.Array[c_int64]:
    """The words that `ParseView` in ffi/python_api.cc reads."""
    words = []
    for array in arrays:
        code = TYPE_CODES[_native_order(array.dtype)]
        words += [array.ctypes.data, code, not array.dtype.isnative, array.ndim]
        for axis in zip(array.shape, array.strides, strict=True):
            words += axis
    return (c_int64 * len(words))(*words)


def outlive_interpreter(holder: object) -> None:
    """Keeps what `holder` holds through shutdown, when native threads may still be reading it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))
