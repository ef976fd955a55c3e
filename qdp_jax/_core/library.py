"""Finds and loads the compiled library that holds the handlers of ffi/."""

import ctypes
import functools
import pathlib
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jaxlib.version

_FILE_NAME = "libqdp_ffi.so"
# The type of a function's result, and those of its arguments.
Signatures = Mapping[str, tuple[Any, list[Any]]]


class Handlers:
    """One part's functions in the library. The first use declares them, and calls `register`."""

    def __init__(self, signatures: Signatures, register: Callable[[ctypes.CDLL], None]) -> None:
        self._signatures, self._register = signatures, register
        self._loading = threading.Lock()

    def library(self) -> ctypes.CDLL:
        """A RuntimeError says why there is none."""
        with self._loading:
            loaded = self._loaded
        if isinstance(loaded, str):
            raise RuntimeError(loaded)
        return loaded

    @functools.cached_property
    def _loaded(self) -> ctypes.CDLL | str:
        # In an editable install the package spans the checkout and site-packages.
        paths = [pathlib.Path(folder, _FILE_NAME) for folder in sys.modules[__package__].__path__]
        built = [path for path in paths if path.exists()]
        if not built:
            return (
                f"{_FILE_NAME} was not built. Reinstall qdp-jax with a C++17 compiler on the PATH "
                "and QDP_NO_FFI unset. If Python starts in a clone, it imports that instead"
            )
        try:
            loaded = ctypes.CDLL(str(max(built, key=lambda path: path.stat().st_mtime)))
            loaded.qdp_jaxlib_version.restype = ctypes.c_char_p
            for name, signature in self._signatures.items():
                function = getattr(loaded, name)
                function.restype, function.argtypes = signature
        except (OSError, AttributeError) as error:
            return f"{error}. Reinstall qdp-jax"
        # A handler that is newer than jaxlib would stop its backends from starting.
        built_for, running = loaded.qdp_jaxlib_version().decode(), jaxlib.version.__version__
        if _release(built_for) > _release(running):
            return f"it was built for jaxlib {built_for} or later, got {running}. Reinstall qdp-jax"
        self._register(loaded)
        return loaded


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
