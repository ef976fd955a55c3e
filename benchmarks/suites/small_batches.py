"""Calls on 64 rows, jitted and not, against jitted plain JAX.

They come back to back, so that the slower of dispatch and device sets the time.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import cases, plain
from benchmarks.timing import back_to_back_ms
from tests import oracle


def run(quick: bool) -> Iterator[cases.Row]:
    qubits, names = (4, ["angle"]) if quick else (16, list(oracle.ENCODINGS))
    ready = cases.in_parallel(functools.partial(_calls, qubits=qubits), names)
    for name, calls in zip(names, ready, strict=True):
        times = back_to_back_ms(calls, 200, 1 if quick else 21, jax.block_until_ready)
        yield {
            "encoding": name,
            "qubits": qubits,
            **{f"{who} ms": ms for who, ms in times.items()},
            "plain / ours": times["plain"] / max(times["jitted"], times["unjitted"]),
        }


def _calls(name: str, qubits: int) -> dict[str, Callable[[], Any]]:
    host = cases.rows(name, qubits, 64)
    x, ours = jnp.asarray(host), cases.encoder(name, qubits)
    functions = {
        "jitted": jax.jit(ours),
        "unjitted": ours,
        "plain": jax.jit(plain.encoder(name, qubits)),
    }
    wanted = cases.expected(name, qubits, host[-1])
    for who, function in functions.items():
        cases.check(f"{who}, {name}", function(x)[-1], wanted, 1e-3 if who == "plain" else 5e-6)
    return {who: functools.partial(function, x) for who, function in functions.items()}
