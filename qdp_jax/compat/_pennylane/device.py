"""The device, as PennyLane's API sees it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pennylane as qml
from pennylane.devices import ExecutionConfig, preprocess
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.exceptions import DeviceError
from pennylane.measurements import ClassicalShadowMP, SampleMeasurement, ShadowExpvalMP

from qdp_jax._core import checks
from qdp_jax.compat._pennylane import (
    exact,
    frameworks,
    jax_support,
    keys,
    observables,
    operations,
    parameters,
    sampled,
    snapshots,
)
from qdp_jax.compat._translation.simulation import Simulation

_NAME = "qdp_jax.qubit"
# All three run the adjoint kernels, which the parameters' framework differentiates through.
_OWN_METHODS = "best", "backprop", "adjoint"
_SHADOWS = ClassicalShadowMP, ShadowExpvalMP

jax_support.restore()


@simulator_tracking
@single_tape_support
class QubitDevice(qml.devices.Device):
    """The state-vector simulator that `qml.device("qdp_jax.qubit")` makes.

    It works under JAX's `jit`, `vmap` and `grad`, PyTorch's autograd and `qml.grad`. States are
    complex64 if the parameters are 32-bit, and otherwise complex128.

    Args:
        wires: A number of wires, their labels, or None for those that each circuit uses.
        shots: The default for its QNodes. PennyLane prefers `qml.set_shots`.
        seed: For the samples. "global" draws one from NumPy's global generator. A JAX key gives
            the same samples at each call. Anything else seeds `numpy.random.default_rng`.

    Raises:
        DeviceError: When a circuit is run, naming the operation or measurement that cannot.

    Example:
        >>> import pennylane as qml
        >>> from qdp_jax.compat.pennylane import QubitDevice
        >>> @qml.qnode(QubitDevice(wires=2))
        ... def circuit(angle):
        ...     qml.RY(angle, 0)
        ...     qml.CNOT([0, 1])
        ...     return qml.expval(qml.Z(1))
        >>> print(f"{circuit(1.0):.6f}")
        0.540302
    """

    __module__ = "qdp_jax.compat.pennylane"
    # `qml.snapshots` sets this while it runs.
    _debugger: Any = None

    def __init__(self, wires: Any = None, shots: Any = None, seed: Any = "global") -> None:
        super().__init__(wires=wires, shots=shots)
        if isinstance(seed, str) and seed == "global":
            seed = np.random.randint(1 << 31)
        self._key = seed if isinstance(seed, jax.Array) else None
        self._random = np.random.default_rng(seed if self._key is None else None)

    @property
    def name(self) -> str:
        return _NAME

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        if execution_config is None:
            return True
        has_shots = circuit is not None and circuit.shots
        return execution_config.gradient_method in _OWN_METHODS and not has_shots

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> ExecutionConfig:
        config = config or ExecutionConfig()
        for option in config.device_options:
            raise DeviceError(f"The device option {option} is not supported with {_NAME}.")
        if (method := config.mcm_config.mcm_method) not in (None, "deferred"):
            raise DeviceError(
                f'mcm_method="{method}" is not supported with {_NAME}, only "deferred".'
            )
        changes: dict[str, Any] = {
            "mcm_config": dataclasses.replace(config.mcm_config, mcm_method="deferred"),
            # Or PennyLane would call the device, and so JAX, from a callback inside JAX.
            "convert_to_numpy": not str(config.interface.value).startswith("jax"),
        }
        if config.gradient_method in _OWN_METHODS:
            changes |= {"gradient_method": "backprop", "use_device_gradient": True}
            changes |= {"use_device_jacobian_product": False, "grad_on_execution": False}
        return dataclasses.replace(config, **changes)

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        config, pipeline = execution_config or ExecutionConfig(), qml.CompilePipeline()
        pipeline.add_transform(preprocess.device_resolve_dynamic_wires, self.wires, False)
        pipeline.add_transform(_name_measured_wires, self.wires)
        pipeline.add_transform(parameters.widen)
        if self._debugger is not None and self._debugger.active:
            pipeline.add_transform(snapshots.record, self._debugger.snapshots)
        # After the wires are checked, so that those which this adds need not be the device's.
        pipeline.add_transform(qml.defer_measurements)
        pipeline.add_transform(operations.decompose)
        pipeline.add_transform(
            preprocess.validate_measurements,
            sample_measurements=lambda m: isinstance(m, (SampleMeasurement, *_SHADOWS)),
            name=_NAME,
        )
        pipeline.add_transform(
            preprocess.validate_observables, observables.is_supported, name=_NAME
        )
        pipeline.add_transform(observables.require_hermitian)
        pipeline.add_transform(_prepare_shots, config.mcm_config.postselect_mode)
        if config.gradient_method == "backprop":
            pipeline.add_transform(preprocess.no_sampling, name=f"backprop + {_NAME}")
        return pipeline

    def execute(self, circuits: Any, execution_config: Any = None) -> Any:
        config = execution_config or ExecutionConfig()
        with qml.QueuingManager.stop_recording():
            return tuple(self._simulate(tape, k, config) for k, tape in enumerate(circuits))

    def _simulate(self, tape: Any, position: int, config: ExecutionConfig) -> Any:
        numbers = _wire_numbers(tape)
        qubits = checks.qubit_count(max(len(numbers), 1))
        wanted = sampled.Sampled(tape, numbers) if tape.shots else exact.Exact(tape, numbers)
        values = parameters.leaves(tape.data)
        interface = config.interface.value if config.gradient_method == "backprop" else None
        framework = frameworks.framework_of(values, interface)
        key = self._next_key(position, values, framework) if tape.shots else None
        if isinstance(key, jax.core.Tracer):
            # A traced key makes traced samples, even of a circuit whose parameters are constants.
            framework = "jax"
        dtype = frameworks.state_dtype(values, framework)
        gates = [*tape.operations, *wanted.rotations]
        stages, arrays = operations.translate(gates, numbers, np.finfo(dtype).dtype)
        if wanted.readouts.shots:
            arrays.append(key)
        simulation = Simulation(qubits, dtype, stages, wanted.readouts)
        results = frameworks.run(simulation, arrays, framework, checks.is_wide(dtype))
        return wanted.values(results, key)

    def _next_key(self, position: int, values: Sequence[Any], framework: str) -> Any:
        if self._key is not None:
            return jax.random.key_data(jax.random.fold_in(self._key, position))
        if framework == "torch":
            return keys.draw(self._random)
        return keys.draw_in_jax(self._random, values)


def _wire_numbers(tape: Any) -> dict[Any, int]:
    """Numbers the wires. A first operation's come first, so that its state needs no reordering."""
    first = [op.wires for op in tape.operations[:1] if operations.may_start(op)]
    wires = qml.wires.Wires.all_wires([*first, *(m.wires for m in tape.measurements), tape.wires])
    return {wire: number for number, wire in enumerate(wires)}


@qml.transform
def _name_measured_wires(tape: Any, wires: Any) -> Any:
    """Checks the wires. With none on the device, they are in the order of `default.qubit`."""
    if wires is None:
        wires = tape.wires
        used = len(tape.op_wires)
        if set(tape.op_wires) == set(range(used)) and set(wires) == set(range(len(wires))):
            wires = qml.wires.Wires(range(len(wires)))
    return preprocess.validate_device_wires(tape, wires, name=_NAME)


@qml.transform
def _prepare_shots(tape: Any, postselect_mode: Any) -> Any:
    postselects = tape.shots and any(isinstance(op, qml.Projector) for op in tape.operations)
    if postselects and postselect_mode != "fill-shots":
        raise DeviceError(
            f'Postselection with shots needs postselect_mode="fill-shots" on {_NAME}.'
        )
    if tape.shots and any(isinstance(m.obs, qml.SparseHamiltonian) for m in tape.measurements):
        raise DeviceError(f"SparseHamiltonian is not supported with shots on {_NAME}.")
    if any(isinstance(measurement, _SHADOWS) for measurement in tape.measurements):
        return qml.transforms.broadcast_expand(tape)
    return (tape,), preprocess.null_postprocessing
