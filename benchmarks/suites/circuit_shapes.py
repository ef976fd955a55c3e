"""Training steps of circuits in which each gate waits for the last, so that few share a step.

Beside each is plain JAX gate by gate, in the faster of two forms, with its layers in a `scan`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks.suites.circuits import gradient_error, step_ms

LAYERS = 2
Gates = list[tuple[str, tuple[int, ...]]]
_X, _Y, _Z = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], np.complex64)
# Each gate but `rot` is exp(-i angle G / 2), where G has the eigenvalues 1, -1 and perhaps 0.
_GENERATORS = {
    "crx": np.kron(np.diag(np.float32([0, 1])), _X),
    **{
        f"r{name * 2}": np.kron(pauli, pauli)
        for name, pauli in zip("xyz", (_X, _Y, _Z), strict=True)
    },
}


def ring(qubits: int) -> Gates:
    return [("crx", (wire, (wire + 1) % qubits)) for wire in range(qubits)]


def ladder(qubits: int) -> Gates:
    """A general two-qubit gate on each pair of neighbours in turn."""
    gates: Gates = []
    for pair in itertools.pairwise(range(qubits)):
        gates += [("rot", (wire,)) for wire in pair]
        gates += [(name, pair) for name in ("rxx", "ryy", "rzz")]
    return gates


def _ours(gates: Gates, weights: jax.Array, x: jax.Array) -> jax.Array:
    circuit = qdp_jax.Circuit(x.shape[1]).ry(x)
    for layer in weights:
        for (name, wires), angles in zip(gates, layer, strict=True):
            arguments = (angles, *wires) if name == "rot" else (angles[0], wires)
            circuit = getattr(circuit, name)(*arguments)
    return qdp_jax.expectation(circuit, models.every_z(x.shape[1]))


def _matrix(name: str, angles: jax.Array) -> jax.Array:
    if name == "rot":
        return models.rot_matrices(angles)
    generator, half = _GENERATORS[name], angles[0] / 2
    moved = generator @ generator
    return (
        np.eye(4, dtype=np.float32) + (jnp.cos(half) - 1) * moved - 1j * jnp.sin(half) * generator
    )


def applied(form: str, matrix: jax.Array, wires: tuple[int, ...], states: jax.Array) -> jax.Array:
    """The gate as a matrix product, or as a sum of broadcast products that XLA fuses."""
    edges = sorted({*wires, *(wire + 1 for wire in wires), 0}, reverse=True)
    tensor = states.reshape(-1, *(1 << high - low for high, low in itertools.pairwise(edges)))
    axes, count = [edges.index(wire) for wire in wires], len(wires)
    matrix, first = matrix.reshape((2,) * 2 * count), range(count)
    if form == "product":
        result = jnp.tensordot(
            matrix, tensor, ([*range(count, 2 * count)], axes), precision="highest"
        )
        return jnp.moveaxis(result, first, axes).reshape(states.shape)
    terms = []
    for bits in np.ndindex((2,) * count):
        column, part = matrix[(..., *bits, *(None,) * (tensor.ndim - count))], tensor
        for axis, bit in zip(axes, bits, strict=True):
            part = jax.lax.index_in_dim(part, bit, axis)
        terms.append(jnp.moveaxis(column, first, axes) * part)
    return functools.reduce(jnp.add, terms).reshape(states.shape)


def _plain(form: str, gates: Gates, weights: jax.Array, x: jax.Array) -> jax.Array:
    def layer(states: jax.Array, angles: jax.Array) -> tuple[jax.Array, None]:
        for (name, wires), each in zip(gates, angles, strict=True):
            states = applied(form, _matrix(name, each), wires, states)
        return states, None

    return models.plain_z(jax.lax.scan(layer, models.plain_start(x), weights)[0])


def compiled_step(model: models.Model, arguments: Any) -> Any:
    return functools.partial(models.step_of(model).lower(*arguments).compile(), *arguments)


def run(quick: bool) -> Iterator[dict[str, Any]]:
    is_gpu = jax.default_backend() == "gpu"
    sizes = [(3, 4)] if quick else [(12, 256), (16, 64)] if is_gpu else [(12, 32)]
    return timed([(shape, *size) for shape in (ring, ladder) for size in sizes])


def timed(cases: list[tuple[Callable[[int], Gates], int, int]]) -> Iterator[dict[str, Any]]:
    """A row for each shape, number of qubits and number of rows."""
    random, pending = np.random.default_rng(0), []
    with ThreadPoolExecutor() as pool:
        for shape, qubits, rows in cases:
            gates = shape(qubits)
            shapes = (LAYERS, len(gates), 3), (rows, qubits)
            arguments = [jnp.asarray(random.uniform(0, 3, each), np.float32) for each in shapes]
            sides = {"ours": functools.partial(_ours, gates)}
            sides |= {form: functools.partial(_plain, form, gates) for form in ("product", "sum")}
            pending.append({k: pool.submit(compiled_step, f, arguments) for k, f in sides.items()})
    for (shape, qubits, rows), futures in zip(cases, pending, strict=True):
        calls = {name: future.result() for name, future in futures.items()}
        for form in ("product", "sum"):
            gradient_error(calls["ours"](), calls[form](), 1e-4)
        ms = step_ms(calls)
        plain = min(ms["product"], ms["sum"])
        yield {
            "circuit": shape.__name__,
            "qubits": qubits,
            "rows": rows,
            "ms": ms["ours"],
            "plain JAX, ms": plain,
            "times as fast": plain / ms["ours"],
        }
