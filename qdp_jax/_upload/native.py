"""Registers the upload's handlers with XLA, and describes arrays to them."""

import ctypes
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_void_p
from typing import Any

import jax
import numpy as np

from qdp_jax._core.arrays import IntegerRangeError
from qdp_jax._core.library import Handlers
from qdp_jax._core.narrowing import Narrowing

# These follow the enumerations in ffi/upload/.
PLATFORMS = ("cpu", "CUDA", "ROCM")
_TARGETS = ("qdp_jax_open", "qdp_jax_receive", "qdp_jax_take")
_TYPES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "bfloat16", *"fdFD")
_NARROWINGS = (Narrowing.CAST, Narrowing.SCALE_ROWS, Narrowing.REDUCE_ANGLES, Narrowing.CHECK_INDEX)
PENDING, _FAILED, _OUT_OF_RANGE = 1, 2, 3
# Short waits let Ctrl-C through, and notice a call that ended short of its handler.
POLL_MILLISECONDS = 50

TYPE_CODES = {np.dtype(name): code for code, name in enumerate(_TYPES)}
NARROWING_CODES = {narrowing: code for code, narrowing in enumerate(_NARROWINGS)}

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "qdp_last_error": (c_char_p, []),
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


def _register(loaded: ctypes.CDLL) -> None:
    for platform_code, platform in enumerate(PLATFORMS):
        for target_code, target in enumerate(_TARGETS):
            handler = jax.ffi.pycapsule(loaded.qdp_handler(platform_code, target_code))
            jax.ffi.register_ffi_target(target, handler, platform=platform)


_handlers = Handlers(_SIGNATURES, _register)


def library() -> ctypes.CDLL:
    """The library, with the upload's handlers registered. A RuntimeError says why there is none."""
    return _handlers.library()


def library_if_any() -> ctypes.CDLL | None:
    try:
        return library()
    except RuntimeError:
        return None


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
    """The words that `ParseView` in ffi/upload/python_api.cc reads."""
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
