"""The way from a kernel to a GPU: print its jaxpr, compile that, and launch it."""

from collections.abc import Sequence
from typing import Any

import jax

from qdp_jax.pallas_kernels.backend import compiler, launchers, look_ups
from qdp_jax.pallas_kernels.backend.call import Call, real_type


def run(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    launcher = launchers.chosen(call.target)
    attributes = launchers.attributes(launcher, printed(call, operands), call.programs)
    start = jax.ffi.ffi_call(launcher, call.results, input_output_aliases=dict(call.aliases))
    with jax.named_scope(call.name):
        return start(*operands, **attributes)


def printed(call: Call, operands: Sequence[Any]) -> compiler.Request:
    traced = jax.make_jaxpr(call.on_real_arrays())(*map(real_type, operands))
    (jaxpr,) = (e.params["jaxpr"] for e in traced.eqns if e.primitive.name == "pallas_call")
    source = look_ups.source(call, jaxpr)
    dtypes = tuple(ref.aval.dtype.name for ref in jaxpr.invars)
    return compiler.Request(call.name, source, dtypes, call.warps, call.target, call.most_registers)
