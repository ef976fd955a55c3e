"""Qiskit Machine Learning's two networks, with batched passes and adjoint gradients.

Its own classes check the arguments and the shapes. These replace the two passes.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import Operator, SparseObservable, SparsePauliOp
from qiskit.quantum_info.operators.base_operator import BaseOperator
from qiskit_machine_learning import neural_networks

from qdp_jax.compat._qiskit import batches
from qdp_jax.compat._qiskit.estimator import Estimator, checked_precision
from qdp_jax.compat._qiskit.observables import pauli_terms, without_projectors
from qdp_jax.compat._qiskit.programs import Program, program_of, registers_of
from qdp_jax.compat._qiskit.sampler import Sampler

Interpret = Callable[[int], int | tuple[int, ...]]
# An outcome that is less likely than this is a rounding error, and needs no output.
_NEGLIGIBLE = 1e-20


class _Plan(NamedTuple):
    """The flat outputs are the sparse `weights` times what is read from the program's states."""

    program: Program
    reading: batches.Reading
    weights: Any


class EstimatorQNN(neural_networks.EstimatorQNN):
    """Qiskit Machine Learning's `EstimatorQNN`, exact by default, with adjoint gradients.

    `forward` maps (..., I) inputs and (W,) weights to the (..., K) expectations of K observables.
    `backward` gives the Jacobians (..., K, I) and (..., K, W), by one pass for each observable.
    Both compute in complex128. The network can be pickled.

    Args:
        circuit: A circuit that `Estimator` runs. Later changes to it do not count.
        estimator: Gives the seed and the default precision: an `Estimator`, or Qiskit's
            `StatevectorEstimator`.
        observables: One or a list, by default Z on every qubit. Those of a transpiled circuit are
            on its physical qubits.
        input_params: The I parameters that take the inputs.
        weight_params: The W parameters that take the weights.
        gradient: One of Qiskit Machine Learning's gradients, to use in place of the adjoint one.
        input_gradients: Whether `backward` gives the Jacobian by the inputs, or None for it.
        default_precision: The standard deviation of normal noise on the outputs, by default the
            estimator's. The adjoint gradient is that of the exact value.
        pass_manager: Transpiles a circuit that has no layout yet. The observables follow.

    Raises:
        ValueError: If the circuit cannot run, or the parameters or observables do not match it.
        TypeError: For any other kind of estimator.

    Example:
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qdp_jax.compat.qiskit import EstimatorQNN
        >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
        >>> _ = circuit.ry(w * x, 0)
        >>> network = EstimatorQNN(circuit=circuit, input_params=[x], weight_params=[w])
        >>> network.forward([[1.0], [2.0]], [0.5]).round(3).tolist()
        [[0.878], [0.54]]
        >>> network.backward([[1.0], [2.0]], [0.5])[1].round(3).tolist()
        [[[-0.479]], [[-1.683]]]
    """

    __module__ = "qdp_jax.compat.qiskit"

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        estimator: Any = None,
        observables: Any = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        gradient: Any = None,
        input_gradients: bool = False,
        default_precision: float | None = None,
        pass_manager: Any = None,
    ) -> None:
        estimator = Estimator() if estimator is None else estimator
        _require_ideal(estimator, Estimator, StatevectorEstimator)
        if isinstance(observables, BaseOperator | SparseObservable | str):
            observables = [observables]
        if observables is not None:
            observables = [_as_sum(observable) for observable in observables]
        if pass_manager is not None and circuit.layout is None:
            circuit = pass_manager.run(circuit)
            if observables is not None:
                observables = [each.apply_layout(circuit.layout) for each in observables]
        if observables is None:
            wires = _virtual_wires(circuit)
            term = "Z" * len(wires), wires, 1
            observables = [SparsePauliOp.from_sparse_list([term], circuit.num_qubits)]
        if default_precision is None:
            default_precision = estimator.default_precision
        super().__init__(
            circuit=circuit.copy(),
            estimator=estimator,
            observables=tuple(observables),
            input_params=input_params,
            weight_params=weight_params,
            gradient=gradient,
            input_gradients=input_gradients,
            default_precision=checked_precision(default_precision),
            pass_manager=pass_manager,
        )
        self.gradient = gradient
        self._plan.program.require_no_measurements()

    @functools.cached_property
    def _plan(self) -> _Plan:
        for observable in self._observables:
            if observable.num_qubits != self._circuit.num_qubits:
                raise ValueError(
                    f"The circuit has {self._circuit.num_qubits} qubits, but an observable has "
                    f"{observable.num_qubits}. For a transpiled circuit, pass "
                    "`observable.apply_layout(circuit.layout)`."
                )
        terms = [pauli_terms(observable) for observable in self._observables]
        return _Plan(program_of(self._circuit), *batches.as_products(terms))

    def _forward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray:
        _require_ideal(self.estimator, Estimator, StatevectorEstimator)
        program, reading, sums = self._plan
        values = batches.outputs(program, _rows(self, input_data, weights), reading, sums)
        if not self.default_precision:
            return values
        return np.random.default_rng(self.estimator.seed).normal(values, self.default_precision)

    def _backward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> Any:
        if self.gradient is not None:
            return super()._backward(input_data, weights)
        return _jacobians(self, self._plan, _rows(self, input_data, weights))

    def __getstate__(self) -> dict[str, Any]:
        return _without_plan(self)


class SamplerQNN(neural_networks.SamplerQNN):
    """Qiskit Machine Learning's `SamplerQNN`, exact by default, with adjoint gradients.

    `forward` maps (..., I) inputs and (W,) weights to (..., *output_shape) probabilities.
    `backward` gives the Jacobians, with a last axis of I or W, by one pass for each output. Both
    compute in complex128. The network can be pickled if `interpret` can.

    Args:
        circuit: A circuit that `Sampler` runs. An outcome is its register "meas", or else all its
            registers with the first one lowest. Without classical bits, every qubit is measured.
            Later changes to it do not count.
        sampler: Gives shots and a seed: a `Sampler`, or Qiskit's `StatevectorSampler`. The outputs
            are then frequencies, and the adjoint gradient is still that of the probabilities.
        input_params: The I parameters that take the inputs.
        weight_params: The W parameters that take the weights.
        sparse: Whether results are arrays of the `sparse` package.
        interpret: Maps an outcome to the index of its output. It is called once for each outcome.
        output_shape: Needed with `interpret`. Without it, there is an output for each outcome.
        gradient: One of Qiskit Machine Learning's gradients, to use in place of the adjoint one.
        input_gradients: Whether `backward` gives the Jacobian by the inputs, or None for it.
        pass_manager: Transpiles a circuit that has no layout yet. Outcomes keep their bits' order.

    Raises:
        ValueError: If the circuit cannot run, or the parameters do not match it. From `forward`,
            if an outcome that can occur has no output.
        TypeError: For any other kind of sampler.

    Example:
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qdp_jax.compat.qiskit import SamplerQNN
        >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(2)
        >>> _ = circuit.ry(x + w, 0), circuit.cx(0, 1)
        >>> network = SamplerQNN(circuit=circuit, input_params=[x], weight_params=[w])
        >>> network.forward([[0.5]], [0.5]).round(3).tolist()
        [[0.77, 0.0, 0.0, 0.23]]
    """

    __module__ = "qdp_jax.compat.qiskit"

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        sampler: Any = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        sparse: bool = False,
        interpret: Interpret | None = None,
        output_shape: int | tuple[int, ...] | None = None,
        gradient: Any = None,
        input_gradients: bool = False,
        pass_manager: Any = None,
    ) -> None:
        _shots(sampler)
        super().__init__(
            circuit=circuit.copy(),
            sampler=sampler,
            input_params=input_params,
            weight_params=weight_params,
            sparse=sparse,
            interpret=interpret,
            output_shape=output_shape,
            gradient=gradient,
            input_gradients=input_gradients,
            pass_manager=pass_manager,
        )
        self.sampler, self.gradient = sampler, gradient
        self._has_virtual_measurements = circuit.layout is None and circuit.num_clbits > 0
        if not program_of(self._circuit).measured:
            raise ValueError(
                "The circuit has classical bits, but measures nothing. Measure some qubits, or "
                "leave the bits out to measure all."
            )

    def set_interpret(
        self,
        interpret: Interpret | None = None,
        output_shape: int | tuple[int, ...] | None = None,
    ) -> None:
        """Replaces `interpret` and `output_shape`."""
        super().set_interpret(interpret, output_shape)
        if interpret is None:
            # The base class takes a lambda, which cannot be pickled.
            self._interpret: Interpret = int
        self.__dict__.pop("_plan", None)

    @functools.cached_property
    def _plan(self) -> _Plan:
        """Its weights have one more output, for the outcomes that have none of their own."""
        program = program_of(self._circuit)
        held = self._outcome_wires(program)
        wires = tuple(sorted(program.busy.intersection(held)))
        outcomes = [0]
        for wire in wires:
            bits = sum(1 << bit for bit, each in enumerate(held) if each == wire)
            outcomes += [outcome | bits for outcome in outcomes]
        numbers = np.arange(math.prod(self.output_shape)).reshape(self.output_shape)
        targets = [_output_number(self._interpret, outcome, numbers) for outcome in outcomes]
        entries = np.ones(len(targets)), (targets, np.arange(len(targets)))
        weights = scipy.sparse.csr_array(entries, (numbers.size + 1, len(targets)))
        return _Plan(program, batches.Probabilities(wires), weights)

    def _outcome_wires(self, program: Program) -> Sequence[int | None]:
        if self._measures_physical_qubits(program):
            return _virtual_wires(self.circuit)
        registers = registers_of(self._circuit, program)
        held = registers.get("meas", [wire for each in registers.values() for wire in each])
        if not registers:
            held = [program.measured.get(bit) for bit in range(self._circuit.num_clbits)]
        return held

    def _measures_physical_qubits(self, program: Program) -> bool:
        """Whether `measure_all` came after transpiling, so that the layout has not ordered it."""
        held = registers_of(self._circuit, program).get("meas")
        return not self._has_virtual_measurements and held == list(range(self._circuit.num_qubits))

    def _forward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> Any:
        program, reading, sums = self._plan
        found = batches.outputs(program, _rows(self, input_data, weights), reading, sums)
        values, unplaced = found[:, :-1], found[:, -1]
        if (unplaced > _NEGLIGIBLE).any():
            raise ValueError(
                f"`interpret` must map each outcome to an index into {self.output_shape}, but "
                f"outcomes of probability {np.nanmax(unplaced):.3g} have none."
            )
        if shots := _shots(self.sampler):
            is_valid = np.isfinite(values).all(axis=1)
            chances = values[is_valid] / values[is_valid].sum(axis=1, keepdims=True)
            random = np.random.default_rng(self.sampler.seed)
            values[is_valid] = random.multinomial(shots, chances) / shots
        return self._in_format(values.reshape(len(values), *self.output_shape))

    def _backward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> Any:
        if self.gradient is not None:
            return super(SamplerQNN, self._for_gradient())._backward(input_data, weights)
        plan = self._plan._replace(weights=self._plan.weights[:-1])
        return tuple(map(self._in_format, _jacobians(self, plan, _rows(self, input_data, weights))))

    def _for_gradient(self) -> "SamplerQNN":
        """The network whose `interpret` takes the outcomes as Qiskit's gradients number them."""
        if not self._measures_physical_qubits(self._plan.program):
            return self
        wires, network = _virtual_wires(self.circuit), copy.copy(self)
        network._interpret = lambda outcome: self._interpret(
            sum((outcome >> wire & 1) << bit for bit, wire in enumerate(wires))
        )
        return network

    def _in_format(self, values: np.ndarray | None) -> Any:
        if values is None or not self.sparse:
            return values
        import sparse

        return sparse.COO.from_numpy(values)

    def __getstate__(self) -> dict[str, Any]:
        return _without_plan(self)


def _require_ideal(primitive: Any, own: type, reference: type) -> None:
    """Any other primitive may be noisy or remote, which these networks would silently ignore."""
    is_qiskits = isinstance(primitive, reference) and type(primitive).__module__.startswith(
        "qiskit"
    )
    if type(primitive) is not own and not is_qiskits:
        raise TypeError(
            f"This network does its own simulation, so it takes qdp_jax's {own.__name__} or "
            f"Qiskit's {reference.__name__}; got {type(primitive).__name__}. To run on that, use "
            f"Qiskit Machine Learning's {own.__name__}QNN."
        )


def _shots(sampler: Any) -> int | None:
    """None stands for exact probabilities."""
    if sampler is None:
        return None
    _require_ideal(sampler, Sampler, StatevectorSampler)
    # Qiskit Machine Learning's own sampler keeps its shots here, and None if it is exact.
    return getattr(sampler, "options", sampler).default_shots


def _as_sum(observable: Any) -> SparsePauliOp:
    if isinstance(observable, SparseObservable):
        return without_projectors(observable)
    if isinstance(observable, Operator):
        return SparsePauliOp.from_operator(observable, atol=0, rtol=0)
    return SparsePauliOp(observable)


def _virtual_wires(circuit: QuantumCircuit) -> list[int]:
    """Where each qubit of the circuit that was transpiled ends up."""
    if circuit.layout is None:
        return list(range(circuit.num_qubits))
    return circuit.layout.final_index_layout(filter_ancillas=True)


def _output_number(interpret: Interpret, outcome: int, numbers: np.ndarray) -> int:
    """Qiskit's network asks only about outcomes that occur, so others may have no output."""
    try:
        index = np.atleast_1d(interpret(outcome))
    except LookupError:
        return numbers.size
    if index.shape != (numbers.ndim,) or index.dtype.kind not in "biu":
        raise ValueError(
            f"`interpret` must give an index into {numbers.shape}, but for the outcome {outcome} "
            f"it gave {index.tolist()}."
        )
    try:
        return numbers[tuple(index.astype(int))]
    except IndexError:
        return numbers.size


def _rows(network: Any, inputs: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray:
    """The values of the base class's circuit, whose inputs come before its weights."""
    inputs = np.zeros((1, 0)) if inputs is None else inputs
    weights = np.zeros(0) if weights is None else weights
    if (inputs.shape[1], len(weights)) != (network.num_inputs, network.num_weights):
        raise ValueError(
            f"The network takes {network.num_inputs} inputs and {network.num_weights} weights, got "
            f"{inputs.shape[1]} and {len(weights)}."
        )
    return np.hstack([inputs, np.broadcast_to(weights, (len(inputs), len(weights)))])


def _jacobians(
    network: Any, plan: _Plan, rows: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    first = 0 if network.input_gradients else network.num_inputs
    if first == rows.shape[1]:
        return None, None
    flat = batches.jacobians(plan.program, rows, plan.reading, plan.weights, first)
    shaped = flat.reshape(len(rows), *network.output_shape, flat.shape[-1])
    by_inputs, by_weights = np.split(shaped, [network.num_inputs - first], axis=-1)
    return by_inputs if network.input_gradients else None, by_weights


def _without_plan(network: Any) -> dict[str, Any]:
    """A stored network holds only Qiskit's objects, so that a later release can open it."""
    return {name: value for name, value in vars(network).items() if name != "_plan"}
