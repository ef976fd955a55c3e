"""The device's preprocessing, as one transform that skips whatever a tape does not need."""

from typing import Any

import pennylane as qml
from pennylane.devices import ExecutionConfig, preprocess
from pennylane.exceptions import DeviceError
from pennylane.measurements import ClassicalShadowMP, SampleMeasurement, ShadowExpvalMP

from qdp_jax._core import checks, devices, memory
from qdp_jax.compat._pennylane import noise, observables, operations, parameters, sampled, snapshots

NAME = "qdp_jax.qubit"
_SHADOWS = ClassicalShadowMP, ShadowExpvalMP
_BYTES_PER_AMPLITUDE = 16


def pipeline(wires: Any, config: ExecutionConfig, debugger: Any) -> Any:
    result = qml.CompilePipeline()
    if debugger is not None and debugger.active:
        result.add_transform(_name_wires, wires)
        result.add_transform(snapshots.record, debugger.snapshots)
    result.add_transform(_prepare, wires, config)
    return result


@qml.transform
def _name_wires(tape: Any, wires: Any) -> Any:
    return [_with_named_wires(tape, wires)], preprocess.null_postprocessing


@qml.transform
def _prepare(tape: Any, wires: Any, config: ExecutionConfig) -> Any:
    tape = parameters.widened(_with_named_wires(tape, wires))
    tapes, postprocessing = [tape], preprocess.null_postprocessing
    # After the wires are checked, so that those which this adds need not be the device's.
    if _has(tape, qml.ops.MidMeasure):
        tapes, postprocessing = qml.defer_measurements(tape)
        _require_room(tape, tapes[0])
    if any(isinstance(m, _SHADOWS) for m in tape.measurements) and tapes[0].batch_size:
        tapes, postprocessing = qml.transforms.broadcast_expand(tapes[0])
    if tape.shots and len(tapes) == 1 and noise.is_noisy(tape):
        # Samples in several bases are otherwise drawn from one state.
        tapes, postprocessing = _in_commuting_sets(tapes[0])
    return [_checked(operations.decomposed(each), config) for each in tapes], postprocessing


def _in_commuting_sets(tape: Any) -> Any:
    if sampled.common_rotations(tape.measurements) is not None:
        return [tape], preprocess.null_postprocessing
    for measurement in tape.measurements:
        is_sum = isinstance(measurement.obs, qml.ops.Sum)
        if is_sum and not isinstance(measurement, qml.measurements.ExpectationMP):
            raise DeviceError(
                f"With noise and shots, {NAME} takes only the expval of a sum, and not "
                f"{measurement}. Use the device's `trajectories` without shots."
            )
    return qml.transforms.split_non_commuting(tape, grouping_strategy="qwc")


def _has(tape: Any, base: type) -> bool:
    return any(issubclass(kind, base) for kind in set(map(type, tape.operations)))


def _one(transform: Any, tape: Any, *arguments: Any, **keywords: Any) -> Any:
    """The result of a transform that gives one tape."""
    (result,), _ = transform.tape_transform(tape, *arguments, **keywords)
    return result


def _with_named_wires(tape: Any, wires: Any) -> Any:
    """Checks the wires. With none on the device, they are in the order of `default.qubit`."""
    if _has(tape, qml.allocation.Allocate):
        tape = _one(preprocess.device_resolve_dynamic_wires, tape, wires, False)
    if wires is None:
        wires = tape.wires
        used = len(tape.op_wires)
        if set(tape.op_wires) == set(range(used)) and set(wires) == set(range(len(wires))):
            wires = qml.wires.Wires(range(len(wires)))
    return _one(preprocess.validate_device_wires, tape, wires, name=NAME)


def _require_room(tape: Any, deferred: Any) -> None:
    qubits, added = len(deferred.wires), len(deferred.wires) - len(tape.wires)
    if not added:
        return
    needed = _BYTES_PER_AMPLITUDE << qubits
    is_short = memory.free_if_short(needed, devices.default_device()) is not None
    if qubits > checks.MAX_QUBITS_PER_DEVICE or is_short:
        measured = [op.wires[0] for op in tape.operations if isinstance(op, qml.ops.MidMeasure)]
        raise DeviceError(
            f"{NAME} defers mid-circuit measurements, and each on a wire that is used again takes "
            f"a wire of its own. The {len(measured)} measurements of the wires "
            f"{list(dict.fromkeys(measured))} make {qubits} wires, whose state does not fit. Use "
            'default.qubit with mcm_method="one-shot".'
        )


def _checked(tape: Any, config: ExecutionConfig) -> Any:
    _one(
        preprocess.validate_measurements,
        tape,
        sample_measurements=lambda m: isinstance(m, (SampleMeasurement, *_SHADOWS)),
        name=NAME,
    )
    _one(preprocess.validate_observables, tape, observables.is_supported, name=NAME)
    observables.require_hermitian(tape)
    if not tape.shots:
        return tape
    postselects = any(isinstance(op, qml.Projector) for op in tape.operations)
    if postselects and config.mcm_config.postselect_mode != "fill-shots":
        raise DeviceError(f'Postselection with shots needs postselect_mode="fill-shots" on {NAME}.')
    if any(isinstance(m.obs, qml.SparseHamiltonian) for m in tape.measurements):
        raise DeviceError(f"SparseHamiltonian is not supported with shots on {NAME}.")
    if config.gradient_method == "backprop":
        _one(preprocess.no_sampling, tape, name=f"backprop + {NAME}")
    return tape
