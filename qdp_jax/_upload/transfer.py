"""One array on its way to one device, by the handler or directly."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from qdp_jax._core.arrays import require_fit
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._core.programs import compiled
from qdp_jax._upload import native, slots, stats

# Below this many bytes of input the handler gains too little to pay for its set-up, and for
# compiling `upload` at each new shape. The `upload` benchmark measures this.
DIRECT_BYTES = 64 << 10
# The size of a landing buffer in ffi/upload/device.h: what can be copied while kernels run.
PART_BYTES = 64 << 20


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["operand"], meta_fields=["posted"]
)
@dataclasses.dataclass
class UploadHandle:
    """The argument through which a jitted function gets an uploaded array."""

    operand: Any  # A slot's array, or the array itself.
    posted: tuple[tuple[int, ...], np.dtype] | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.operand.dtype if self.posted is None else self.posted[1]

    def open(self) -> jax.Array:
        if self.posted is None:
            return self.operand
        with jax.named_scope("qdp_jax.receive"):
            result = jax.ShapeDtypeStruct(*self.posted)
            return jax.ffi.ffi_call("qdp_jax_receive", result)(self.operand)

    def opened(self) -> jax.Array:
        """The array, by a call of its own."""
        if self.posted is None:
            return self.operand
        return compiled(UploadHandle.open, self.posted)(self)


class UploadRequest(NamedTuple):
    """What to upload, and what to do with it.

    Attributes:
        blocks: Arrays that are joined along their first axis.
        consume: Hands the handle to one jitted call, and returns an array from that call.
    """

    blocks: Sequence[np.ndarray]
    dtype: np.dtype
    narrowing: Narrowing
    device: jax.Device
    consume: Callable[[UploadHandle], jax.Array]


def run_uploads(requests: Iterable[UploadRequest]) -> None:
    """Carries out the requests in turn, each starting before the last one is consumed.

    On return, also by an exception, nothing reads their blocks any more.
    """
    under_way: list[_Transfer] = []
    try:
        for request in requests:
            under_way.append(_Transfer(request))
            under_way[-1].start()
            if len(under_way) == 2:
                under_way[0].finish()
                under_way.pop(0)
        for transfer in under_way:
            transfer.finish()
    finally:
        for transfer in under_way:
            transfer.release()


class _Transfer:
    def __init__(self, request: UploadRequest) -> None:
        self._request = request
        self._slot: slots.Slot | None = None

    def start(self) -> None:
        blocks, dtype, _, device, _ = self._request
        if (
            sum(block.nbytes for block in blocks) >= DIRECT_BYTES
            and all(native.reads(block.dtype) for block in blocks)
            and native.reads(dtype)
            and slots.handlers_run(device)
        ):
            with TraceAnnotation("qdp_jax.post"):
                self._post()

    def _post(self) -> None:
        blocks, dtype, narrowing, device, _ = self._request
        slot = self._slot = slots.acquire(device)
        slot.blocks = blocks
        post = functools.partial(
            native.library().qdp_post,
            slot.address,
            native.describe(blocks),
            len(blocks),
            math.prod(blocks[0].shape[1:]),
            native.TYPE_CODES[dtype],
            native.NARROWING_CODES[narrowing],
        )
        try:
            native.check(post(True))
        except RuntimeError as error:
            native.check(post(False))
            slots.warn_once(
                f"{error}. Uploads cannot overlap kernels. Lower XLA_PYTHON_CLIENT_MEM_FRACTION."
            )

    def finish(self) -> None:
        blocks, dtype, narrowing, device, consume = self._request
        slot = self._slot
        if slot is None:
            with TraceAnnotation("qdp_jax.direct"), slots.eagerly_on(device):
                consume(UploadHandle(jax.device_put(copied(blocks, narrowing, dtype))))
            return
        shape = (sum(map(len, blocks)), *blocks[0].shape[1:]) if blocks[0].ndim else ()
        with TraceAnnotation("qdp_jax.stage"):
            try:
                with slots.eagerly_on(device):
                    result = consume(UploadHandle(slot.array, (shape, dtype)))
            except jax.errors.JaxRuntimeError:
                self._delivered(slot, 0)  # Raises the handler's own error, if it was one.
                raise
            delivered = self._await(slot, result)
        self.release()
        if delivered:
            slots.release(slot, device)

    def _await(self, slot: slots.Slot, result: Any) -> bool:
        while not self._delivered(slot, native.POLL_MILLISECONDS):
            if result.is_ready() and not self._delivered(slot, 0):
                result.block_until_ready()
                return False  # Nothing failed, so the result does not depend on the rows.
        return True

    def _delivered(self, slot: slots.Slot, milliseconds: int) -> bool:
        status = native.library().qdp_await_delivery(slot.address, milliseconds)
        return native.check(status, self._request.dtype) != native.PENDING

    def release(self) -> None:
        if self._slot is not None:
            native.library().qdp_withdraw(self._slot.address)
            self._slot.blocks = ()
            self._slot = None


def copied(blocks: Sequence[np.ndarray], narrowing: Narrowing, dtype: np.dtype) -> np.ndarray:
    """The blocks in a new array, which JAX may share or read later."""
    if narrowing is Narrowing.CAST:
        for block in blocks:
            require_fit(block, dtype)
    parts = [narrow(block, narrowing, dtype) for block in blocks]
    array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    stats.count_direct(array.nbytes)
    return array
