"""Refuses to work in a process that was forked after JAX started, where a call would hang."""

import os

from qdp_jax._core import jax_internals

_had_started = _is_child = False


def refuse_child() -> None:
    if _is_child:
        raise RuntimeError(
            "This process was forked after JAX had started, and has none of JAX's threads. Start "
            "workers with multiprocessing.get_context('spawn'), or for a PyTorch DataLoader with "
            "multiprocessing_context='spawn'. Or encode in the main process."
        )


def _before_fork() -> None:
    global _had_started
    # Asking takes a lock, which the child could inherit in its locked state.
    _had_started = jax_internals.has_started()


def _in_child() -> None:
    global _is_child
    _is_child = _had_started


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
