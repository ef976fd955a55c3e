"""A loader's saved place. This is a stored format: every later release must open version 1."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from qdp_jax._loader.batches import Batching
from qdp_jax._loader.order import Shuffle
from qdp_jax._readers import Source

VERSION = 1
_SAMPLED_FILES = 16
_SAMPLED_ROWS = 4
_MEANINGS = {
    "data": "The first rows of its files differ from those that were saved with it.",
    "runs": "Its files have other row groups or batches, and so are shuffled otherwise.",
}


def identity(source: Source, shuffle: Shuffle | None, batch_size: int, drop_last: bool) -> dict:
    """All that decides which rows are in which batch. No path is in it, so files may move."""
    return {
        "rows": source.num_rows,
        "width": source.width,
        "data": _sample_digest(source.packed()),
        "batch_size": batch_size,
        "drop_last": drop_last,
        "shuffle": shuffle is not None,
        "seed": shuffle and shuffle.seed,
        "shuffle_buffer": shuffle and shuffle.buffer,
        "runs": shuffle and _digest(shuffle.run_starts.astype("<i8")),
    }


def saved(epoch: int, batch: int, expected: dict) -> dict[str, Any]:
    return {"version": VERSION, "epoch": epoch, "batch": batch, **expected}


def restored(state: Any, expected: dict, batching: Batching) -> tuple[int, int]:
    """The epoch and the batch of a state that was saved by a loader like this one."""
    if not isinstance(state, Mapping):
        raise TypeError(f"`state` must be a dict from `get_state`, got {type(state).__name__}.")
    # Checkpoint libraries give numbers back as arrays with no axes.
    state = {key: _plain(value) for key, value in state.items()}
    if state.get("version") != VERSION:
        raise ValueError(
            f"This release reads loader states of version {VERSION}, got "
            f"{state.get('version')!r}. Pass what `get_state` returned, or upgrade qdp-jax."
        )
    for key, value in expected.items():
        if key not in state or state[key] != value:
            difference = _MEANINGS.get(key, f"It has {key}={value!r}, not {state.get(key)!r}.")
            raise ValueError(
                f"The state is not of this loader. {difference} "
                "Build the loader as it was when the state was saved."
            )
    epoch, batch = state.get("epoch"), state.get("batch")
    if type(epoch) is not int or type(batch) is not int or epoch < 0:
        raise ValueError(f"The state is corrupt: got epoch={epoch!r} and batch={batch!r}.")
    if not 0 <= batch <= len(batching):
        raise ValueError(
            f"The state is corrupt: an epoch has {len(batching)} batches, got {batch}."
        )
    return epoch, batch


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _sample_digest(source: Source) -> str:
    starts = source.file_starts
    files = range(0, len(starts) - 1, -(-(len(starts) - 1) // _SAMPLED_FILES))
    spans = [range(starts[i], starts[i + 1])[:_SAMPLED_ROWS] for i in files]
    wide = "<c16" if source.dtype.kind == "c" else "<f8"
    with contextlib.closing(source.blocks(spans)) as blocks:
        return _digest(*(block.features.astype(wide) for block in blocks))


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
