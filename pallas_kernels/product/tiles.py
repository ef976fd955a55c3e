"""Tiles for product states: pure functions of shape, type and device, measured on an H200."""

import dataclasses

import numpy as np

from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class Bursts:
    """`period_bytes` of input are fetched at once, `sectors` by each program that takes part.

    The fetch comes `lead_bytes` of output before the first of them is needed.
    """

    period_bytes: int = 8 << 20
    lead_bytes: int = 8 << 20
    sectors: int = 128


@dataclasses.dataclass(frozen=True)
class ProductTile:
    """How a program's amplitudes of each of its `rows` rows are indexed, lowest bits first.

    `thread_bits` vary within a thread, `lane_bits` across threads, and `store_bits` from one store
    to the next.
    """

    rows: int
    thread_bits: int
    lane_bits: int
    store_bits: int
    warps: int
    bursts: Bursts | None = None

    @property
    def bits(self) -> int:
        return self.thread_bits + self.lane_bits + self.store_bits


def product_tile(qubits: int, dtype: np.dtype, is_costly: bool, target: Target) -> ProductTile:
    """For states whose mapping does real work, such as sines and cosines, or does not."""
    bursts = Bursts() if target.is_large and qubits < 14 else None
    return dataclasses.replace(_product_shape(qubits, dtype, is_costly), bursts=bursts)


def _product_shape(qubits: int, dtype: np.dtype, is_costly: bool) -> ProductTile:
    # A thread needs many amplitudes, to pay for the sines and cosines that it computes.
    narrow = np.finfo(dtype).bits == 32
    if narrow and qubits > 10:
        return ProductTile(1, 1, 5, 5, 1) if is_costly else ProductTile(1, 5, 5, 0, 1)
    if not narrow and qubits >= 10:
        return ProductTile(1, 0, 7, min(qubits - 7, 4), 4)
    if not narrow and qubits >= 8:
        return ProductTile(32 >> (qubits - 6), 0, qubits - 6, 6, 1)
    if not narrow and qubits >= 6 and is_costly:
        return ProductTile(32, 3, 0, qubits - 3, 1)
    thread_bits = min(qubits, 5 if narrow else 4)
    lane_bits, warps = qubits - thread_bits, 1 if 5 <= qubits <= 6 or not narrow else 2
    return ProductTile(32 * warps >> lane_bits, thread_bits, lane_bits, 0, warps)


@dataclasses.dataclass(frozen=True)
class ProductGradientTile:
    """A warp takes up to `chunks` chunks in turn, each 2**`load_bits` loads of 2**`lane_bits`.

    There are no more chunks than lanes.
    """

    lane_bits: int
    load_bits: int
    chunks: int

    @property
    def bits(self) -> int:
        return self.lane_bits + self.load_bits


def product_gradient_tile(is_real: bool) -> ProductGradientTile:
    # Complex factors take twice the registers.
    return ProductGradientTile(6, 4, 8) if is_real else ProductGradientTile(5, 4, 32)
