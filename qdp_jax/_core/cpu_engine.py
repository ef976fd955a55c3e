"""Loads the native CPU engine of ffi/circuits/, and chooses its instructions and threads."""

import ctypes
import itertools
import os
from ctypes import c_char_p, c_int, c_void_p
from typing import NamedTuple

import jax

from qdp_jax._core.library import Handlers

# In the order of ffi/circuits/handlers.cc.
TARGETS = ("states", "pull_back", "expectations", "pull_back_expectations")
_SIGNATURES = {
    "qdp_circuit_handler": (c_void_p, [c_int]),
    "qdp_instruction_set": (c_char_p, [c_int]),
    "qdp_configure_circuits": (None, [c_int, c_int]),
}


class Settings(NamedTuple):
    """`threads` is a limit, and 0 leaves the number to XLA, which takes one for each core."""

    instructions: str
    threads: int


def target_name(target: str) -> str:
    return f"qdp_jax_{target}"


def obstacle() -> str | None:
    """Why the engine cannot run, if it cannot."""
    try:
        _handlers.library()
    except RuntimeError as error:
        return str(error)
    return None


def instruction_sets() -> list[str]:
    """Those that this processor has, the widest first."""
    return _instruction_sets(_handlers.library())


def default_settings() -> Settings:
    return _default_settings(_handlers.library())


def configure(settings: Settings) -> None:
    """It holds for every later call, compiled already or not."""
    _configure(_handlers.library(), settings)


def _instruction_sets(library: ctypes.CDLL) -> list[str]:
    names = map(library.qdp_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def _default_settings(library: ctypes.CDLL) -> Settings:
    available = _instruction_sets(library)
    instructions = os.environ.get("QDP_CPU_INSTRUCTIONS") or available[0]
    if instructions not in available:
        raise ValueError(
            f"On this processor QDP_CPU_INSTRUCTIONS must be one of {', '.join(available)}; got "
            f"{instructions!r}."
        )
    threads = os.environ.get("QDP_CPU_THREADS") or "0"
    if not threads.isdecimal() or len(threads) > 6:
        raise ValueError(f"QDP_CPU_THREADS must be a number of threads, got {threads!r}.")
    return Settings(instructions, int(threads))


def _configure(library: ctypes.CDLL, settings: Settings) -> None:
    position = _instruction_sets(library).index(settings.instructions)
    library.qdp_configure_circuits(position, settings.threads)


def _register(library: ctypes.CDLL) -> None:
    _configure(library, _default_settings(library))
    for code, target in enumerate(TARGETS):
        handler = jax.ffi.pycapsule(library.qdp_circuit_handler(code))
        jax.ffi.register_ffi_target(target_name(target), handler, platform="cpu")


_handlers = Handlers(_SIGNATURES, _register)
