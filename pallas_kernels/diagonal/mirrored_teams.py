"""The Hadamards on the outer bits, which `mirrored_pass` neither holds nor sums over.

A team has a program for each setting of those bits. At each step its members store one block of
the state between them. A step later the block is still in the L2 cache, and each member transforms
a strip of it in place, across the sheets of all. That saves a pass over memory.

Nothing promises that a team's programs run at the same time. One that has waited too long leaves
the rest of its strips to a second launch, so the kernel cannot hang.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend import primitives
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, max_contiguous, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal.butterfly_pass import butterflies
from qdp_jax.pallas_kernels.diagonal.mirrored_places import Place
from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile

# How often a program looks at a counter. Its team may first need the place of an earlier one, so
# this many trips to the L2 cache must outlast a whole program.
_PATIENCE = 2048


def new_counters(programs: int, tile: MirroredTile) -> jax.Array:
    """For each team and step, how many members have stored their sheets."""
    return jnp.zeros((programs >> tile.outer_bits << tile.step_bits, 1), jnp.int32)


def end_step(ref: Any, counters: Any, place: Place, step: jax.Array, done: jax.Array) -> jax.Array:
    """Counts this step's sheets as stored, and transforms the strip of the step before.

    `done` is the number of strips that the program has transformed, and is returned up to date.
    """
    members, counter = 1 << place.tile.outer_bits, (place.team << place.tile.step_bits) + step
    primitives.atomic_add(counters, counter, 1, "release")
    # Not so at the first step, nor once the program has given up.
    is_due = done == step - 1

    def waits(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        looks, stored = carry
        return is_due & (stored < members) & (looks < _PATIENCE)

    def look(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        looks, _ = carry
        return looks + 1, primitives.atomic_add(counters, counter - 1, 0, "acquire")

    _, stored = jax.lax.while_loop(waits, look, (jnp.int32(0), jnp.int32(0)))
    is_ready = stored == members
    _transform_strip(ref, place, done, is_ready)
    return jnp.where(is_ready, step, done)


def remaining_strips(
    states: jax.Array, done: jax.Array, tile: MirroredTile, target: Target
) -> jax.Array:
    """Transforms the strips that each program has left. Usually that is just its last."""
    return launch(
        functools.partial(_remaining_kernel, tile=tile),
        [states, done],
        [jax.ShapeDtypeStruct(states.shape, states.dtype)],
        name="remaining_strips",
        programs=len(done),
        warps=tile.warps,
        target=target,
        aliases={0: 0},
    )[0]


def _remaining_kernel(_: Any, done_ref: Any, out_ref: Any, *, tile: MirroredTile) -> None:
    place = Place(tile)
    jax.lax.fori_loop(
        load(done_ref, pl.program_id(0), 0),
        jnp.int32(1 << tile.step_bits),
        lambda step, _: _transform_strip(out_ref, place, step),
        None,
    )


def _transform_strip(
    ref: Any, place: Place, step: jax.Array, mask: jax.Array | None = None
) -> None:
    tile = place.tile
    width = tile.step_size >> tile.outer_bits
    # With this bound LLVM sees that no address overflows, and keeps one for all lines, not 64.
    y = place.y(step) & ((1 << tile.summed_bits) - 1)
    start = y * (tile.step_size << tile.outer_bits) + place.member * width
    columns = start + positions(width, 1) + positions(1 << tile.outer_bits, 0) * tile.step_size
    # A thread holds every line of its columns, so that no value passes through shared memory.
    columns = max_contiguous(columns, (1, min(width // (32 * tile.warps), 4)))
    values = butterflies(load(ref, place.state, columns, mask), tile.outer_bits)
    store(ref, place.state, columns, values, mask, eviction_policy="evict_first")
