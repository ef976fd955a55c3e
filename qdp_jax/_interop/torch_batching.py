"""The batches of PyTorch's older `vmap`, which `vectorize=True` and `is_grads_batched` still use.

It has no public hook, so this is the one place that uses its private functions.
"""

import torch

# PyTorch numbers nested batches from 1, and allows this many.
_LEVELS = range(1, 64)


def is_transforming() -> bool:
    """Whether one of `torch.func`'s transforms, or forward mode, is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def innermost_level(tensors: tuple[torch.Tensor, ...]) -> int | None:
    """The highest level at which any of the tensors is batched, or None if none is."""
    batched = [x for x in tensors if torch._C._functorch.is_legacy_batchedtensor(x)]
    if not batched:
        return None
    levels = (level for level in _LEVELS for x in batched if unbatched(x, level) is not x)
    return max(levels, default=None)


def unbatched(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """The tensor with this level's batch as its first axis, or itself if it has no such batch."""
    # A tensor that lacks the level is repeated as often as this call says: no times.
    stack = torch._remove_batch_dim(tensor, level, 0, 0)
    return stack if stack.shape[0] else tensor


def batched(stack: torch.Tensor, level: int) -> torch.Tensor:
    """The inverse of `unbatched`."""
    return torch._add_batch_dim(stack, 0, level)
