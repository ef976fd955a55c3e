"""Backward passes from 1 GiB of cotangents, against plain JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cases, plain
from benchmarks.timing import device_ms


def run(quick: bool) -> Iterator[cases.Row]:
    size = 1 << (12 if quick else 27 if jax.default_backend() == "gpu" else 22)
    names = ["angle"] if quick else ["amplitude", "angle", "phase", "iqp_z", "iqp"]
    jobs = [(name, qubits) for name in names for qubits in ([4] if quick else [12, 16])]
    cotangent = jax.random.normal(jax.random.key(0), (size,), jnp.complex64)
    ready = cases.in_parallel(lambda job: _backward_calls(*job, cotangent), jobs)
    times = device_ms(
        {(job, who): c for job, each in zip(jobs, ready, strict=True) for who, c in each.items()}
    )
    for name, qubits in jobs:
        ours, peer = (times[(name, qubits), who] for who in ("ours", "plain"))
        row = {"encoding": name, "qubits": qubits, "ms": ours, "plain ms": peer}
        yield row | {"plain / ours": peer / ours}


def _backward_calls(name: str, qubits: int, flat: jax.Array) -> dict[str, Callable[[], Any]]:
    """Each side keeps what it likes from the forward pass, which is not timed."""
    cotangent = flat.reshape(-1, 1 << qubits)
    host = cases.rows(name, qubits, len(cotangent))
    x, last, step = jnp.asarray(host), host[-1].astype(np.float64), 1e-6
    direction = np.random.default_rng(0).normal(size=last.shape)
    change = [cases.expected(name, qubits, last + sign * step * direction) for sign in (1, -1)]
    slope = np.sum(np.asarray(cotangent[-1]) * (change[0] - change[1])).real / (2 * step)
    calls = {}
    for who, function in {
        "ours": cases.encoder(name, qubits),
        "plain": plain.encoder(name, qubits),
    }.items():
        pull_back = jax.jit(lambda x, function=function: jax.vjp(function, x)[1])(x)
        calls[who] = functools.partial(jax.jit(lambda f, c: f(c)[0]), pull_back, cotangent)
        gradient = np.asarray(calls[who]()[-1])
        bound = (1e-4 if who == "ours" else 1e-2) * np.linalg.norm(gradient)
        cases.check(f"{who}, {name}", [gradient @ direction], np.array([slope]), bound)
    return calls
