"""Whole PennyLane programs with only the device's name changed, each in a fresh process.

A figure is the median of three runs, which the devices take in turn. A device that takes over five
times as long as the best is run just once.
"""

import importlib.util
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

PROGRAMS = (
    "random_circuits",
    "natural_gradient",
    "quanvolution",
    "qaoa",
    "chemistry",
    "hybrid",
    "convolutional",
)
OURS, PEERS = "qdp_jax.qubit", ("default.qubit", "lightning.qubit")
_MOST_SECONDS = 30


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not all(map(importlib.util.find_spec, ("pennylane", "torch"))):
        return
    for program in PROGRAMS[:1] if quick else PROGRAMS:
        times: dict[str, list[float]] = {name: [] for name in (OURS, *PEERS)}
        results = {}
        for _ in range(1 if quick else 3):
            best = min((min(times[name]) for name in PEERS if times[name]), default=math.inf)
            for name, seconds in times.items():
                if not seconds or name == OURS or min(seconds) < 5 * best:
                    taken, results[name] = timed(program, name)
                    seconds.append(taken)
        np.testing.assert_allclose(results[OURS], results[PEERS[0]], atol=1e-5)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        yield {
            "program": program,
            **{f"{name}, s": None if x == math.inf else x for name, x in medians.items()},
            "times as fast": min(medians[name] for name in PEERS) / medians[OURS],
        }


def timed(program: str, device: str) -> tuple[float, Any]:
    """Seconds and the result, or infinity and None if it takes too long."""
    command = [sys.executable, "-m", "benchmarks.pennylane_programs", program, device]
    try:
        return tuple(json.loads(subprocess.check_output(command, timeout=_MOST_SECONDS)))
    except subprocess.TimeoutExpired:
        return math.inf, None
