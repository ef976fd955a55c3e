"""One launch of a kernel, as the lowering and the interpreter take it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class Call:
    kernel: Callable[..., None]
    results: tuple[jax.ShapeDtypeStruct, ...]
    name: str
    programs: int
    warps: int
    target: Target
    aliases: tuple[tuple[int, int], ...]
    most_registers: int | None = None

    def on_real_arrays(self, **options: Any) -> Callable[..., Any]:
        """The `pallas_call`, whose operands and results have their `real_type`."""
        return pl.pallas_call(
            self.kernel,
            out_shape=[real_type(result) for result in self.results],
            grid=(self.programs,),
            input_output_aliases=dict(self.aliases),
            name=self.name,
            **options,
        )


def real_type(array: Any) -> jax.ShapeDtypeStruct:
    """Triton has no complex type. In memory a complex array is a real one of twice the width."""
    if not jnp.issubdtype(array.dtype, jnp.complexfloating):
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    shape = (*array.shape[:-1], 2 * array.shape[-1])
    return jax.ShapeDtypeStruct(shape, jnp.finfo(array.dtype).dtype)
