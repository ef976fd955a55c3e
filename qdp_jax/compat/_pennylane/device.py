"""The device, as PennyLane's API sees it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pennylane as qml
from pennylane.devices import ExecutionConfig
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.exceptions import DeviceError

from qdp_jax._core import checks
from qdp_jax.compat._pennylane import (
    exact,
    frameworks,
    jax_support,
    jobs,
    keys,
    noise,
    parameters,
    preparation,
    sampled,
    translation,
)
from qdp_jax.compat._pennylane.simulation import Simulation

_NAME = preparation.NAME
# All three run the adjoint kernels, which the parameters' framework differentiates through.
_OWN_METHODS = "best", "backprop", "adjoint"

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
        trajectories: How many runs of a noisy circuit to average. By default each shot has one,
            and noise without shots is refused.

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
    trajectories: int | None = None

    def __init__(
        self,
        wires: Any = None,
        shots: Any = None,
        seed: Any = "global",
        trajectories: int | None = None,
    ) -> None:
        super().__init__(wires=wires, shots=shots)
        if trajectories is not None:
            self.trajectories = checks.whole_number("trajectories", trajectories, 1)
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
        return preparation.pipeline(
            self.wires, execution_config or ExecutionConfig(), self._debugger
        )

    def execute(self, circuits: Any, execution_config: Any = None) -> Any:
        config = execution_config or ExecutionConfig()
        with qml.QueuingManager.stop_recording():
            # Finite differences of estimates mean something only over the same trajectories.
            shared_keys: list[Any] = []
            planned = [self._planned(t, k, config, shared_keys) for k, t in enumerate(circuits)]
            results = jobs.run_all([job for job, _ in planned])
            return tuple(values(each) for (_, values), each in zip(planned, results, strict=True))

    def _planned(
        self, tape: Any, position: int, config: ExecutionConfig, shared_keys: list[Any]
    ) -> tuple[jobs.Job, Callable[[Sequence[Any]], Any]]:
        """The tape's job, and the function from that job's results to the measurements' values."""
        numbers = _wire_numbers(tape)
        qubits = checks.qubit_count(max(len(numbers), 1))
        trajectories = self._trajectories_for(tape)
        wanted = (sampled.Sampled if tape.shots else exact.Exact)(tape, numbers, trajectories)
        values = parameters.leaves(tape.data)
        interface = config.interface.value if config.gradient_method == "backprop" else None
        framework = frameworks.framework_of(values, interface)
        key = None
        if tape.shots:
            key = self._next_key(position, values, framework)
        elif trajectories:
            shared_keys[:] = shared_keys or [self._next_key(position, values, framework)]
            (key,) = shared_keys
        if isinstance(key, jax.core.Tracer):
            # A traced key makes traced samples, even of a circuit whose parameters are constants.
            framework = "jax"
        dtype = frameworks.state_dtype(values, framework)
        gates = [*tape.operations, *wanted.rotations]
        stages, arrays = translation.translate(gates, numbers, np.finfo(dtype).dtype)
        arrays += wanted.arrays
        if wanted.readouts.shots or trajectories:
            arrays.append(key)
        job = jobs.Job(Simulation(qubits, dtype, stages, wanted.readouts), arrays, framework)
        return job, functools.partial(wanted.values, key=key)

    def _trajectories_for(self, tape: Any) -> int | None:
        """None for a tape without noise."""
        if not noise.is_noisy(tape):
            return None
        if self.trajectories is None and not tape.shots:
            name = next(op.name for op in tape.operations if type(op) in noise.CHANNELS)
            raise DeviceError(
                f"With noise such as {name}, {_NAME} gives only estimates. Set shots, or "
                "the device's `trajectories`, or use default.mixed for exact values."
            )
        return self.trajectories or tape.shots.total_shots

    def _next_key(self, position: int, values: Sequence[Any], framework: str) -> Any:
        if self._key is not None:
            return jax.random.key_data(jax.random.fold_in(self._key, position))
        if framework == "torch":
            return keys.draw(self._random)
        return keys.draw_in_jax(self._random, values)


# `quantum_fisher` asks this of a device before it takes the method that needs no spare wire.
qml.devices.DefaultQubit.register(QubitDevice)


def _wire_numbers(tape: Any) -> dict[Any, int]:
    """Numbers the wires. A first operation's come first, so that its state needs no reordering."""
    first = [op.wires for op in tape.operations[:1] if translation.may_start(op)]
    wires = qml.wires.Wires.all_wires([*first, *(m.wires for m in tape.measurements), tape.wires])
    return {wire: number for number, wire in enumerate(wires)}
