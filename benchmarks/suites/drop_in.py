"""`QdpEngine.encode` from a CUDA tensor to a finished PyTorch tensor, beside Mahout's own.

Wall clock, both hand-offs and the check for invalid rows included. Each engine gets the input type
that it is fastest with: Mahout takes IQP parameters only as float64, and `phase` only from the
host. Needs a GPU and PyTorch; Mahout is timed where `qumat-qdp` is installed. "awaited jit" is the
encoder alone on a JAX array, with no check and no hand-off.
"""

import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import qdp_jax.compat.qumat as drop_in
from benchmarks import cases
from benchmarks.timing import back_to_back_ms
from tests import oracle

# Rows, calls between synchronisations, and rounds. Mahout gives its memory back at each
# synchronisation, so long rounds show it at its best.
_SETTINGS = [(64, 100, 21), (2048, 10, 7)]


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not drop_in.is_cuda_available() or not importlib.util.find_spec("torch"):
        print("drop_in needs an NVIDIA GPU and PyTorch; nothing was timed.", file=sys.stderr)
        return
    import torch

    engines = {"qdp_jax": drop_in.QdpEngine()}
    if importlib.util.find_spec("qumat_qdp"):
        engines["mahout"] = importlib.import_module("qumat_qdp").QdpEngine()
    qubits = 6 if quick else 16
    for rows, count, rounds in [(4, 2, 1)] if quick else _SETTINGS:
        for name in oracle.ENCODINGS:
            x = oracle.sample(name, qubits, (rows,))
            expected = oracle.state(name, x[[0, -1]], qubits)
            tensor = torch.from_numpy(x.reshape(rows, -1)).cuda()
            tensor = tensor.long() if name == "basis" else tensor
            calls = {}
            for label, engine in engines.items():
                data = _for_mahout(name, tensor) if label == "mahout" else tensor
                calls[label] = functools.partial(_encode, torch, engine, data, qubits, name)
                error = oracle.error(calls[label]()[[0, -1]].cpu().numpy(), expected)
                if not error < 5e-6:
                    raise AssertionError(f"{label} is off by {error} for {name}.")
            jitted = jax.jit(cases.encoder(name, qubits))
            calls["awaited jit"] = functools.partial(_awaited, jitted, jax.device_put(x))
            times = back_to_back_ms(calls, count, rounds, lambda _: torch.cuda.synchronize())
            yield {
                "encoding": name,
                "qubits": qubits,
                "rows": rows,
                "calls a round": count,
                **{f"{label} ms": ms for label, ms in times.items()},
                "speed-up": times["mahout"] / times["qdp_jax"] if "mahout" in times else None,
            }


def _awaited(function: Any, x: jax.Array) -> jax.Array:
    return function(x).block_until_ready()


def _for_mahout(name: str, tensor: Any) -> Any:
    if name == "phase":
        return tensor.cpu().numpy().astype(np.float64)
    return tensor.double() if name.startswith("iqp") else tensor


def _encode(torch: Any, engine: Any, data: Any, qubits: int, name: str) -> Any:
    return torch.from_dlpack(engine.encode(data, qubits, name.replace("_", "-")))
