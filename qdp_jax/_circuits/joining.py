"""Joins many small arrays into one, and splits its cotangent, with nothing to compile.

Outside `jit`, `jnp.concatenate` compiles a program for each list of shapes, and so for each new
circuit. These two primitives copy with NumPy instead, or on a GPU one array at a time. They are
each other's transposes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qdp_jax._core import devices, programs

Shapes = tuple[tuple[int, ...], ...]


def join(arrays: Sequence[Any], batch_rank: int, width: int) -> jax.Array:
    """Flattens each array after its first `batch_rank` axes, and joins them, padded with zeros.

    The arrays have one type, the same batch axes, and no mesh. The result is (*batch, width).
    """
    shapes = tuple(x.shape[batch_rank:] for x in arrays)
    return _join_p.bind(*arrays, shapes=shapes, width=width)[0]


def _joined(xp: Any, shapes: Shapes, width: int, *arrays: Any) -> list[Any]:
    batch = arrays[0].shape[: arrays[0].ndim - len(shapes[0])]
    flat = []
    # Stacked, the slices of one array of layers are that array again to XLA.
    for shape, run in itertools.groupby(arrays, lambda x: x.shape[len(batch) :]):
        stacked = xp.stack(list(run), len(batch))
        flat.append(stacked.reshape(*batch, stacked.shape[len(batch)] * math.prod(shape)))
    padding = xp.zeros((*batch, width - sum(map(math.prod, shapes))), arrays[0].dtype)
    return [xp.concatenate([*flat, padding], -1)]


def _split(xp: Any, shapes: Shapes, width: int, joined: Any) -> list[Any]:
    pieces = xp.split(joined, np.cumsum([math.prod(shape) for shape in shapes]), -1)
    return [x.reshape(joined.shape[:-1] + shape) for x, shape in zip(pieces, shapes, strict=False)]


def _joined_in_turn(shapes: Shapes, width: int, *arrays: Any) -> list[jax.Array]:
    batch = arrays[0].shape[: arrays[0].ndim - len(shapes[0])]
    joined = jnp.zeros((*batch, width), arrays[0].dtype)
    for x, start in zip(arrays, _starts(shapes), strict=False):
        insert = programs.compiled_copy(_inserted, (joined.shape, x.shape), donate=0)
        joined = insert(joined, x, start)
    return [joined]


def _inserted(joined: jax.Array, piece: jax.Array, start: jax.Array) -> jax.Array:
    flat = piece.reshape(*joined.shape[:-1], math.prod(piece.shape[joined.ndim - 1 :]))
    return jax.lax.dynamic_update_slice_in_dim(joined, flat, start, -1)


def _split_in_turn(shapes: Shapes, width: int, joined: Any) -> list[jax.Array]:
    return [
        programs.compiled_copy(_piece, joined.shape, shape)(joined, start)
        for shape, start in zip(shapes, _starts(shapes), strict=False)
    ]


def _piece(shape: tuple[int, ...], joined: jax.Array, start: jax.Array) -> jax.Array:
    flat = jax.lax.dynamic_slice_in_dim(joined, start, math.prod(shape), -1)
    return flat.reshape(joined.shape[:-1] + shape)


def _starts(shapes: Shapes) -> np.ndarray:
    return np.cumsum([0, *map(math.prod, shapes)], dtype=np.int32)


def _joined_type(*arrays: Any, shapes: Shapes, width: int) -> list[Any]:
    batch = arrays[0].shape[: arrays[0].ndim - len(shapes[0])]
    return [jax.core.ShapedArray((*batch, width), arrays[0].dtype)]


def _split_types(joined: Any, *, shapes: Shapes, width: int) -> list[Any]:
    return [jax.core.ShapedArray(joined.shape[:-1] + shape, joined.dtype) for shape in shapes]


def _join_transposed(cotangents: Sequence[Any], *arrays: Any, **layout: Any) -> list[Any]:
    pieces = _split_p.bind(ad.instantiate_zeros(cotangents[0]), **layout)
    return [
        piece if ad.is_undefined_primal(x) else None
        for x, piece in zip(arrays, pieces, strict=True)
    ]


def _split_transposed(cotangents: Sequence[Any], joined: Any, **layout: Any) -> list[Any]:
    return _join_p.bind(*map(ad.instantiate_zeros, cotangents), **layout)


def _primitive(
    name: str,
    function: Callable[..., Any],
    in_turn: Callable[..., Any],
    types: Any,
    transposed: Any,
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def evaluate(*arrays: Any, shapes: Shapes, width: int) -> list[jax.Array]:
        device = devices.sole_device(arrays)
        if device is None:
            return programs.run(function, (jnp, shapes, width), *arrays)
        if not devices.is_host(device) and any(isinstance(x, jax.Array) for x in arrays):
            with jax.default_device(device):
                return in_turn(shapes, width, *arrays)
        results = function(np, shapes, width, *map(np.asarray, arrays))
        committed = (x.device for x in arrays if isinstance(x, jax.Array) and x.committed)
        return jax.device_put(results, next(committed, None))

    def traced(*arrays: jax.Array, shapes: Shapes, width: int) -> list[jax.Array]:
        return function(jnp, shapes, width, *arrays)

    def batch(arrays: Sequence[Any], dims: Sequence[int | None], **layout: Any) -> Any:
        size = next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)
        fronted = map(functools.partial(batching.bdim_at_front, size=size), arrays, dims)
        results = primitive.bind(*fronted, **layout)
        return results, [0] * len(results)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(types)
    ad.deflinear2(primitive, transposed)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(traced))
    return primitive


_join_p = _primitive("qdp_join", _joined, _joined_in_turn, _joined_type, _join_transposed)
_split_p = _primitive("qdp_split", _split, _split_in_turn, _split_types, _split_transposed)
