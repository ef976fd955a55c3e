"""Runs a batch of tapes' simulations, in few calls and on the device that is sooner done."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pennylane as qml

from qdp_jax._core import checks, cpu_engine, devices
from qdp_jax._interop import tensors_in
from qdp_jax.compat._pennylane import frameworks
from qdp_jax.compat._pennylane.simulation import Simulation

# Each new number of rows is compiled, so fewer tapes than this run one by one.
_LEAST_ROWS = 8
# Tapes whose states are larger than this gain nothing from sharing a call.
_MOST_JOINT_AMPLITUDES = 1 << 22
# Amplitudes times gates that a CPU finishes before a GPU has been given its work.
_MOST_HOST_WORK = 1 << 28


class Job(NamedTuple):
    simulation: Simulation
    arrays: list[Any]
    framework: str


def run_all(jobs: Sequence[Job]) -> list[Sequence[Any]]:
    results: dict[int, Sequence[Any]] = {}
    for numbers in _groups(jobs):
        first = jobs[numbers[0]]
        # Rows are padded to a power of two.
        padded = numbers + numbers[:1] * ((1 << (len(numbers) - 1).bit_length()) - len(numbers))
        shared = qml.math.stack([jobs[number].arrays[1] for number in padded])
        stacked = _run(first._replace(arrays=[first.arrays[0], shared]))
        for row, number in enumerate(numbers):
            results[number] = [x[row] for x in stacked]
    return [results[k] if k in results else _run(job) for k, job in enumerate(jobs)]


def _groups(jobs: Sequence[Job]) -> list[list[int]]:
    """The numbers of jobs that differ only in their angles, as those of a parameter shift do."""
    if len(jobs) < _LEAST_ROWS:
        return []
    alike: dict[Any, list[int]] = {}
    for number, (simulation, arrays, framework) in enumerate(jobs):
        if len(arrays) == 2 and arrays[0].ndim == 1 and all(type(x) is np.ndarray for x in arrays):
            alike.setdefault((simulation, framework, arrays[1].shape), []).append(number)
    groups = []
    for (simulation, _, _), numbers in alike.items():
        most = max(_MOST_JOINT_AMPLITUDES >> simulation.qubits, 1)
        groups += [numbers[first : first + most] for first in range(0, len(numbers), most)]
    return [numbers for numbers in groups if len(numbers) >= _LEAST_ROWS]


def _run(job: Job) -> Sequence[Any]:
    with (
        jax.default_device(tensors_in.devices("cpu")[0])
        if _is_for_host(job)
        else contextlib.nullcontext()
    ):
        is_wide = checks.is_wide(job.simulation.dtype)
        return frameworks.run(job.simulation, job.arrays, job.framework, is_wide)


def _is_for_host(job: Job) -> bool:
    if job.framework not in ("numpy", "autograd") or devices.is_host(devices.default_device()):
        return False
    rows = max(math.prod(x.shape[:-1]) for x in job.arrays[:3])
    work = rows * (job.simulation.gate_count + 1) << job.simulation.qubits
    is_small = work <= _MOST_HOST_WORK
    return is_small and bool(tensors_in.devices("cpu")) and cpu_engine.obstacle() is None
