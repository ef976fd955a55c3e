"""JAX's derivatives for another framework's autograd, as functions with derivatives in turn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from qdp_jax._core import devices, memory
from qdp_jax._core.programs import MAX_PROGRAMS, compiled

# From arrays to arrays. It must be hashable, since it keys its compiled code. If it has a true
# `compiles_itself`, it is called as it is on host data. It may have a `shortcut` for a CPU too.
Function = Callable[..., Sequence[jax.Array]]
# From a gradient for each floating-point output to those of the wanted inputs.
Saved = Callable[[Sequence[Any]], Sequence[jax.Array]]
# One call may keep this fraction of the memory until its backward pass. A model may make many.
_SAVED_SHARE = 32


def run(function: Function, *arrays: Any) -> Sequence[jax.Array]:
    if _is_direct(function, arrays):
        return function(*arrays)
    return compiled(_call, tuple(array.shape for array in arrays), function)(*arrays)


def _is_direct(function: Function, arrays: Sequence[Any]) -> bool:
    """On a GPU, launching a function's programs one by one would take longer than running them."""
    if not getattr(function, "compiles_itself", False):
        return False
    is_host_data = not any(isinstance(x, jax.Array) for x in arrays)
    return is_host_data or devices.is_host(devices.default_device())


def run_and_save(
    function: Function, arrays: Sequence[Any], wanted: tuple[int, ...], conjugates: bool
) -> tuple[Sequence[Any], Saved | None]:
    """The results, and the backward pass from what they were made of, unless that is too large."""
    is_on_host = all(isinstance(x, np.ndarray) for x in arrays)
    shortcut = getattr(function, "shortcut", None)
    is_on_host = is_on_host and devices.is_host(devices.default_device())
    if shortcut and is_on_host and (found := shortcut(arrays, wanted)):
        return found
    if not wanted:
        return run(function, *arrays), None
    if _is_direct(function, arrays):
        results, saved = _forward(function, wanted, *arrays)
        # The caller may write to a result, which the backward pass may read.
        return [np.array(x) for x in results], functools.partial(_backward, conjugates, saved)
    kinds = tuple((x.shape, x.dtype) for x in arrays)
    passes = _passes(function, kinds, wanted, conjugates, jax.enable_x64.value)
    if passes is None:
        return run(function, *arrays), None
    results, saved = passes.forward(*arrays)
    return results, functools.partial(passes.backward, saved)


def _forward(function: Function, wanted: tuple[int, ...], *arrays: Any) -> Any:
    def restricted(*chosen: jax.Array) -> Any:
        given = dict(enumerate(arrays)) | dict(zip(wanted, chosen, strict=True))
        results = list(function(*given.values()))
        return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)], results

    outputs, pull, results = jax.vjp(restricted, *(arrays[k] for k in wanted), has_aux=True)
    return results, Partial(_TypedPull(tuple(x.dtype for x in outputs)), pull)


class _TypedPull(NamedTuple):
    dtypes: tuple[Any, ...]

    def __call__(self, pull: Any, gradients: Sequence[Any]) -> Any:
        pairs = zip(gradients, self.dtypes, strict=True)
        return pull([x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs])


def _backward(conjugates: bool, saved: Any, gradients: Sequence[Any]) -> list[jax.Array]:
    def converted(x: Any) -> Any:
        return x.conj() if conjugates and x.dtype.kind == "c" else x

    return [converted(x) for x in saved([converted(x) for x in gradients])]


class _Passes(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


@functools.lru_cache(MAX_PROGRAMS // 2)
def _passes(
    function: Function, kinds: Any, wanted: tuple[int, ...], conjugates: bool, _x64: bool
) -> _Passes | None:
    """The compiled passes, which exchange a flat list. None if that is not to be kept."""
    structures: list[Any] = []

    def forward(*arrays: jax.Array) -> Any:
        results, saved = _forward(function, wanted, *arrays)
        leaves, structure = jax.tree.flatten(saved)
        structures[:] = [structure]
        return results, leaves

    def backward(leaves: Any, gradients: Sequence[Any]) -> list[jax.Array]:
        return _backward(conjugates, jax.tree.unflatten(structures[0], leaves), gradients)

    passes = _Passes(jax.jit(forward), jax.jit(backward))
    types = (jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(t)) for shape, t in kinds)
    try:
        _, leaves = passes.forward.eval_shape(*types)  # type: ignore[attr-defined]
    except (NotImplementedError, ValueError, TypeError):
        # A function without a derivative may never be asked for one. If it is, that raises.
        return None
    size = sum(x.size * x.dtype.itemsize for x in leaves)
    return passes if size <= memory.capacity(devices.default_device()) // _SAVED_SHARE else None


def _call(function: Function, *arrays: jax.Array) -> Sequence[jax.Array]:
    return function(*arrays)


def _restricted(
    function: Function, inputs: Sequence[jax.Array], positions: Sequence[int]
) -> tuple[Function, list[jax.Array]]:
    """The function from just these inputs to its floating-point outputs, and those inputs."""

    def restricted(*chosen: jax.Array) -> list[jax.Array]:
        arrays = dict(enumerate(inputs)) | dict(zip(positions, chosen, strict=True))
        return [x for x in function(*arrays.values()) if jnp.issubdtype(x.dtype, jnp.inexact)]

    return restricted, [inputs[position] for position in positions]


@dataclasses.dataclass(frozen=True)
class Pullback:
    """The backward pass of the function `of`, which has `count` inputs.

    It takes those inputs, then a gradient for each floating-point output, and gives the gradients
    of the `wanted` inputs. `conjugates` is for PyTorch, whose complex gradients conjugate JAX's.
    """

    of: Function
    count: int
    wanted: tuple[int, ...]
    conjugates: bool

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        function, inputs = _restricted(self.of, arrays[: self.count], self.wanted)
        outputs, pull = jax.vjp(function, *inputs)
        convert: Any = jnp.conj if self.conjugates else jnp.asarray
        given = zip(arrays[self.count :], outputs, strict=True)
        return [*map(convert, pull([convert(x).astype(out.dtype) for x, out in given]))]


@dataclasses.dataclass(frozen=True)
class Pushforward:
    """The forward derivative of the function `of`, which has `count` inputs.

    It takes those inputs, then a tangent for each `moved` one, and gives the outputs' tangents.
    """

    of: Function
    count: int
    moved: tuple[int, ...]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        function, inputs = _restricted(self.of, arrays[: self.count], self.moved)
        return jax.jvp(function, inputs, list(arrays[self.count :]))[1]


@dataclasses.dataclass(frozen=True)
class Mapped:
    """`of` under `vmap`."""

    of: Function
    axes: tuple[int | None, ...]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(self.of, self.axes)(*arrays)
