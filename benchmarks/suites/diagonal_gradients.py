"""The backward pass of diagonal encodings, beside the two others that could take its place.

Those are the same states as a `Circuit`, and the derivative of the plain-XLA form. Each takes
256 MiB of cotangents, and keeps what it likes from a forward pass that is timed apart.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import cases
from benchmarks.timing import device_ms

Calls = dict[str, Callable[[], Any]]


def run(quick: bool) -> Iterator[cases.Row]:
    size = 1 << (25 if jax.default_backend() == "gpu" and not quick else 12)
    sizes = [qubits for qubits in (8, 12, 16, 20) if 2 << qubits <= size]
    jobs = list(itertools.product(["iqp", "zz_feature_map"], sizes))
    ready = cases.in_parallel(lambda job: checked_calls(*job, size), jobs)
    for (name, qubits), calls in zip(jobs, ready, strict=True):
        yield {"encoding": name, "qubits": qubits} | device_ms(calls)


def checked_calls(name: str, qubits: int, size: int) -> Calls:
    x = jnp.asarray(cases.rows(name, qubits, size >> qubits) / 2)
    cotangent = jax.random.normal(jax.random.key(0), (len(x), 1 << qubits), jnp.complex64)
    ways = {
        "ours": cases.encoder(name, qubits),
        "circuit": functools.partial(_iqp if name == "iqp" else _zz_feature_map, qubits),
        "xla": cases.encoder(name, qubits, implementation="xla"),
    }
    calls: Calls = {}
    gradients = {}
    for way, function in ways.items():
        forward = functools.partial(jax.jit(functools.partial(jax.vjp, function)), x)
        states, pull_back = forward()
        backward = functools.partial(jax.jit(lambda f, c: f(c)[0]), pull_back, cotangent)
        # A circuit's angles are products that were rounded to float32.
        cases.check(way, states[-1], cases.expected(name, qubits, np.asarray(x[-1])), 1e-2)
        gradients[way] = np.asarray(backward()[-1])
        bound = 1e-2 * np.linalg.norm(gradients["ours"])
        cases.check(way, gradients[way], gradients["ours"], bound)
        calls |= {f"{way} forward ms": forward, f"{way} backward ms": backward}
    return calls


def _iqp(qubits: int, x: jax.Array) -> jax.Array:
    pairs = list(itertools.combinations(range(qubits), 2))
    return qdp_jax.Circuit(qubits).h().p(x[:, :qubits]).cp(x[:, qubits:], pairs).h().state()


def _zz_feature_map(qubits: int, x: jax.Array) -> jax.Array:
    """A phase on two wires' parity is that phase on each, less twice as much on both."""
    pairs = list(itertools.combinations(range(qubits), 2))
    first, second = np.transpose(pairs)
    couplings = 2 * (np.pi - x[:, first]) * (np.pi - x[:, second])
    singles = 2 * x + 2 * (np.pi - x) * ((np.pi - x).sum(1, keepdims=True) - (np.pi - x))
    layer = qdp_jax.Circuit(qubits).h().p(singles).cp(-2 * couplings, pairs)
    return layer.then(layer).state()
