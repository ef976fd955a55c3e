"""The package's compiled code, in caches with a bound.

A module-level `jax.jit` keeps a program for each shape and static argument, thousands in all. On a
CPU each takes about 45 memory mappings, and Linux ends a process at 65,530. So each program here
has a `jit` of its own, and JAX frees the code when the cache drops that.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

MAX_PROGRAMS = 256
MAX_COPY_PROGRAMS = 1024


@functools.lru_cache(MAX_PROGRAMS, typed=True)
def compiled(
    function: Callable[..., Any],
    shapes: Hashable,
    /,
    *static: Hashable,
    donate: int | None = None,
    **keywords: Hashable,
) -> Any:
    """`function` under jit, with its first arguments and its keywords bound.

    Call the result on arrays of these `shapes` only. `donate` is the position of one to give up.
    """

    def bound(*arrays: Any) -> Any:
        return function(*static, *arrays, **keywords)

    bound.__name__ = function.__name__
    return jax.jit(bound, donate_argnums=donate)


def run(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    *arrays: Any,
    donate: int | None = None,
) -> Any:
    """`function(*static, *arrays)`, compiled. The arrays may be in lists."""
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(arrays))
    return compiled(function, shapes, *static, donate=donate)(*arrays)


# Programs that only cut, fill or reshape are small and many, and must not push the others out.
compiled_copy = functools.lru_cache(MAX_COPY_PROGRAMS)(compiled.__wrapped__)
