"""Spares Triton seconds on a kernel that reads many short runs from tables.

To choose a layout for a load, Triton takes a time that grows with the square of the kernel's size.
A load of fewer values than there are threads then takes the layout of its users all the same. So
on NVIDIA such loads are printed as inline PTX, which has no layout of its own.
"""

import math
from typing import Any, NamedTuple

from qdp_jax.pallas_kernels.backend.call import Call
from qdp_jax.pallas_kernels.backend.printer import Printer, Value, triton_type
from qdp_jax.pallas_kernels.backend.rules import RULES, Address

# Fewer cost little, and as loads they may be joined into wider ones.
LEAST_COUNT = 28
# How a load with no mask and no hints ends.
_PLAIN_ENDING = ", None, None, eviction_policy='', volatile=False)"


class _LookUp(NamedTuple):
    ref: Value
    as_load: str
    as_ptx: str


def source(call: Call, jaxpr: Any) -> str:
    """The kernel's source, with its look-ups as inline PTX if it has many."""
    found: list[_LookUp] = []

    def load(printer: Printer, equation: Any, address: Address, *others: Value) -> str:
        text = RULES["qdp_load"](printer, equation, address, *others)
        out = equation.outvars[0].aval
        is_short = out.shape and math.prod(out.shape) < 32 * call.warps
        if is_short and out.dtype.itemsize == 4 and text.endswith(_PLAIN_ENDING):
            arguments = f"'=r,l', [{address.pointers}], {triton_type(out.dtype)}, True, 1"
            as_ptx = f"tl.inline_asm_elementwise('ld.global.b32 $0, [$1];', {arguments})"
            found.append(_LookUp(address.ref, text, as_ptx))
        return text

    printer = Printer(RULES | {"qdp_load": load})
    text = printer.function(call.name, jaxpr)
    # Triton may move inline PTX past a store, so the table must never change.
    operands = printer.refs[: -len(call.results)]
    tables = [
        ref
        for number, ref in enumerate(operands)
        if number not in dict(call.aliases) and f"tl.store({ref} " not in text
    ]
    found = [each for each in found if each.ref in tables]
    if call.target.platform == "cuda" and len(found) >= LEAST_COUNT:
        for each in found:
            text = text.replace(each.as_load, each.as_ptx)
    return text
