"""The operations that kernels need beyond JAX's public ones."""

from jax._src.pallas.primitives import load as masked_load
from jax._src.pallas.primitives import store as masked_store
from jax.extend.core import Primitive
from jax.interpreters import mlir

__all__ = ["masked_load", "masked_store", "max_contiguous_p", "prefetch_p", "ptx_p"]

max_contiguous_p = Primitive("qdp_max_contiguous")
max_contiguous_p.def_abstract_eval(lambda index, *, runs: index)
# The interpreter has no use for the hint.
mlir.register_lowering(max_contiguous_p, lambda _, index, *, runs: [index])

prefetch_p = Primitive("qdp_prefetch")
prefetch_p.def_abstract_eval(lambda ref, rows, columns, mask: rows)

ptx_p = Primitive("qdp_ptx")
ptx_p.def_abstract_eval(lambda value, *, instruction: value)
