"""File formats, a module each.

A module has `SUFFIXES`, and `open_file(file, selection)`, which returns a `Reader`. Modules are
found by looking in this folder, and import their optional dependencies only when used.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

import pyarrow as pa

from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection

# How pyarrow and NumPy report bad bytes.
FAILURES = (pa.ArrowException, ValueError, OSError, EOFError)


@functools.cache
def _by_suffix() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {suffix: module for module in modules for suffix in module.SUFFIXES}


def is_data(name: str) -> bool:
    return name.lower().endswith(tuple(_by_suffix()))


def open_file(file: File, selection: Selection) -> Reader:
    for suffix, module in _by_suffix().items():
        if file.path.lower().endswith(suffix):
            if not file.size:
                raise Refusal("it is empty.")
            return module.open_file(file, selection)
    known = ", ".join(suffix for suffix in _by_suffix() if suffix.count(".") == 1)
    raise Refusal(f"its suffix is of no known format. Use one of {known}.")
