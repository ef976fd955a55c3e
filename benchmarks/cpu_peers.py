"""The training step in other CPU simulators, each through its own C++ bindings.

They are spared some of it. Each gets, for each row, the sum of Zs whose gradient is that row's
share of the loss's, and builds its circuits and observables before the clock starts. This module
runs in processes of its own, and imports no JAX.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A function that gives the gradient in the weights, summed over the rows.
Step = Callable[[], np.ndarray]


class Job(NamedTuple):
    """`coefficients` has each row's weight of each ⟨Z⟩, and `rings` each layer's CNOTs."""

    weights: np.ndarray
    x: np.ndarray
    coefficients: np.ndarray
    rings: list[list[tuple[int, int]]]
    is_wide: bool


def _lightning(job: Job) -> Step:
    from pennylane_lightning import lightning_qubit_ops as ops

    suffix, real = ("C128", np.float64) if job.is_wide else ("C64", np.float32)
    qubits = job.x.shape[1]
    layers: list[Any] = []
    forward: list[Any] = []
    for layer, ring in zip(job.weights.tolist(), job.rings, strict=True):
        for wire, angles in enumerate(layer):
            names = "RZ", "RY", "RZ"
            layers += [(name, [wire], [a]) for name, a in zip(names, angles, strict=True)]
            forward.append(("Rot", [wire], angles))
        layers += [("CNOT", list(pair), []) for pair in ring]
        forward += layers[-len(ring) :]
    state = getattr(ops, f"StateVector{suffix}")(qubits)
    calls = [(getattr(state, name), wires, angles) for name, wires, angles in forward]
    names, wires, angles = map(list, zip(*layers, strict=True))
    empty = [[]] * len(names)
    matrices = [np.zeros(0, np.result_type(real, 1j))] * len(names)
    listed = getattr(ops.algorithms, f"create_ops_list{suffix}")(
        names, angles, wires, [False] * len(names), matrices, empty, empty
    )
    z = [getattr(ops.observables, f"NamedObs{suffix}")("PauliZ", [k]) for k in range(qubits)]
    hamiltonian = getattr(ops.observables, f"Hamiltonian{suffix}")
    observables = [hamiltonian(row.astype(real), z) for row in job.coefficients]
    adjoint = getattr(ops.algorithms, f"AdjointJacobian{suffix}")()
    trained = list(range(job.weights.size))

    def step() -> np.ndarray:
        gradient = np.zeros(job.weights.size)
        for row, observable in zip(job.x.tolist(), observables, strict=True):
            state.resetStateVector()
            for wire, angle in enumerate(row):
                state.RY([wire], False, [angle])
            for gate, wires, angles in calls:
                gate(wires, False, angles)
            gradient += adjoint(state, [observable], listed, trained)
        return gradient

    return step


def _qulacs(job: Job) -> Step:
    import qulacs

    qubits = job.x.shape[1]
    circuit = qulacs.ParametricQuantumCircuit(qubits)
    for wire in range(qubits):
        circuit.add_parametric_RY_gate(wire, 0)
    for layer, ring in zip(job.weights.tolist(), job.rings, strict=True):
        # Its rotations turn the other way.
        for wire, (first, second, third) in enumerate(layer):
            circuit.add_parametric_RZ_gate(wire, -first)
            circuit.add_parametric_RY_gate(wire, -second)
            circuit.add_parametric_RZ_gate(wire, -third)
        for pair in ring:
            circuit.add_CNOT_gate(*pair)
    observables = [qulacs.Observable(qubits) for _ in job.x]
    for observable, row in zip(observables, job.coefficients.tolist(), strict=True):
        for wire, coefficient in enumerate(row):
            observable.add_operator(coefficient, f"Z {wire}")

    def step() -> np.ndarray:
        gradient = np.zeros(job.weights.size)
        for row, observable in zip(job.x.tolist(), observables, strict=True):
            for wire, angle in enumerate(row):
                circuit.set_parameter(wire, -angle)
            gradient -= circuit.backprop(observable)[qubits:]
        return gradient

    return step


def _scaluq(job: Job) -> Step:
    from scaluq import scaluq_core

    space = scaluq_core.default
    module, qubits = space.f64 if job.is_wide else space.f32, job.x.shape[1]
    gate, circuit = module.gate, module.Circuit()
    for number, ring in enumerate(job.rings):
        for wire in range(qubits):
            for k, rotation in enumerate((gate.ParamRZ, gate.ParamRY, gate.ParamRZ)):
                circuit.add_param_gate(rotation(wire), f"{(number * qubits + wire) * 3 + k}")
        for pair in ring:
            circuit.add_gate(gate.CX(*pair))
    parameters = {f"{k}": value for k, value in enumerate(job.weights.ravel().tolist())}
    starts = [[gate.RY(wire, angle) for wire, angle in enumerate(row)] for row in job.x.tolist()]
    observables = [
        module.Operator([module.PauliOperator(f"Z {wire}", c) for wire, c in enumerate(row)])
        for row in job.coefficients.tolist()
    ]

    def step() -> np.ndarray:
        gradient = np.zeros(job.weights.size)
        for start, observable in zip(starts, observables, strict=True):
            state = module.StateVector(qubits)
            for each in start:
                each.update_quantum_state(state)
            circuit.update_quantum_state(state, parameters)
            image = state.copy()
            observable.apply_to_state(image)
            by_key = circuit.compute_expectation_gradient_backprop(state, image, parameters)
            gradient += [by_key[key] for key in parameters]
        return gradient

    return step


class Peer(NamedTuple):
    module: str
    step_for: Callable[[Job], Step]
    has_complex64: bool


PEERS = {
    "lightning.qubit": Peer("pennylane_lightning", _lightning, True),
    "Qulacs": Peer("qulacs", _qulacs, False),
    "Scaluq": Peer("scaluq", _scaluq, True),
}


def _work(name: str, job: Job, threads: int, barrier: Any, results: Any) -> None:
    os.environ |= {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": str(threads > 1).lower()}
    try:
        step = PEERS[name].step_for(job)
        times: list[float] = []
        barrier.wait()
        while len(times) < 5 and sum(times) < 2:
            start = time.perf_counter()
            gradient = step()
            times.append(time.perf_counter() - start)
        results.put((min(times), gradient))
    except Exception as error:
        barrier.abort()
        results.put(error)


def _timed(name: str, job: Job, processes: int, threads: int) -> tuple[float, np.ndarray]:
    spawn = multiprocessing.get_context("spawn")
    barrier, results, workers = spawn.Barrier(processes), spawn.Queue(), []
    for rows in np.array_split(np.arange(len(job.x)), processes):
        share = job._replace(x=job.x[rows], coefficients=job.coefficients[rows])
        workers.append(spawn.Process(target=_work, args=(name, share, threads, barrier, results)))
        workers[-1].start()
    shares = [results.get() for _ in workers]
    for worker in workers:
        worker.join()
    for share in shares:
        if isinstance(share, Exception):
            raise share
    return 1e3 * max(seconds for seconds, _ in shares), sum(gradient for _, gradient in shares)


def best_ms(name: str, job: Job, cores: int) -> tuple[float, np.ndarray]:
    """The least time, and the gradient. A process for each core takes some rows, if there are
    enough, which is faster than threads within a state."""
    processes = min(cores, len(job.x))
    return _timed(name, job, processes, cores // processes)
