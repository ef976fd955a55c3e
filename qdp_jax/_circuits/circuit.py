"""`Circuit`: records gates, and checks each as it is placed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._circuits import arguments, channels
from qdp_jax._circuits.angles import as_angles
from qdp_jax._circuits.calls import Joined, Run, flattened, followed_by, from_version_1, shared
from qdp_jax._circuits.gates import GATES, PAULI_ROTATION, Gate
from qdp_jax._circuits.matrices import as_matrix
from qdp_jax._circuits.observables import factors
from qdp_jax._circuits.states import Contents, Options
from qdp_jax._core import checks
from qdp_jax._core.backends import IMPLEMENTATIONS
from qdp_jax._core.options import Implementation, Invalid, Order

Wires = int | Iterable[int] | None
# One pair or triple of wires, or a list of them.
Groups = Sequence[int] | Iterable[Sequence[int]]


@jax.tree_util.register_pytree_node_class
class Circuit:
    """A quantum circuit whose angles may differ by row, or be shared by all rows.

    A circuit is immutable: each gate method returns a new one. Nothing is computed until `state`
    or a readout such as `expectation` asks. It is a pytree whose leaves are the angles, the
    matrices and the initial states, so it passes through `jit`, `vmap` and `grad`.

    Gates have Qiskit's and PennyLane's matrices, global phase included, and controls come first.
    One call places many gates, in the order given. With a list of G wires or pairs, or `wires=None`
    for every wire, angles are (..., G). With one wire or one pair they are (...). A scalar serves
    every gate. The leading axes are batch axes, and broadcast.

    Args:
        num_qubits: n. A state has at most 30, but a readout counts only those that gates touch.
        initial: States to start from, (..., 2**n), taken as they are. By default, |0⟩.
        order: "little" makes wire k bit k of the index, and "big" makes wire 0 the highest.
        dtype: complex64 by default, or complex128 if angles or `initial` are 64-bit floats under
            `jax_enable_x64`.
        invalid: What fills a row with a NaN or infinite angle, "nan" or "zero". The row adds
            nothing to a gradient. With "nan", such an angle that all rows share makes it NaN.
        implementation: "pallas" for a GPU's kernels, "native" for a CPU's, "xla", "interpret", or
            None for the fastest on the platform.

    Raises:
        ValueError: Here for an argument out of range. In a gate method, for a wire that is out of
            range or repeated in a gate, or for angles of the wrong shape.

    Example:
        >>> x = jnp.array([[0.0, 0.0], [jnp.pi, 0.0]])
        >>> circuit = qdp_jax.Circuit(2).ry(x).cx((0, 1))
        >>> qdp_jax.probabilities(circuit).round(3).tolist()
        [[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """

    __slots__ = "_batch", "_calls", "_initial", "_options"
    _options: Options
    _calls: Run | Joined
    _initial: Any
    # None after JAX has rebuilt the circuit, perhaps with other axes on its leaves.
    _batch: tuple[int, ...] | None

    def __init__(
        self,
        num_qubits: int,
        *,
        initial: ArrayLike | None = None,
        order: Order = "little",
        dtype: DTypeLike | None = None,
        invalid: Invalid = "nan",
        implementation: Implementation = None,
    ) -> None:
        self._options = Options(
            arguments.qubit_count(checks.whole_number("num_qubits", num_qubits)),
            checks.qubit_order(order),
            None if dtype is None else arguments.complex_dtype(dtype).name,
            checks.one_of("invalid", invalid, ("nan", "zero")),
            checks.one_of("implementation", implementation, IMPLEMENTATIONS),
        )
        self._calls, self._initial, self._batch = Run((), ()), None, ()
        if initial is not None:
            self._initial = arguments.states(initial, self.num_qubits)
            self._batch = self._initial.shape[:-1]

    @property
    def num_qubits(self) -> int:
        """The number of wires."""
        return self._options.qubits

    @property
    def order(self) -> str:
        """Which bit of the index wire 0 is: the lowest if "little", and the highest if "big"."""
        return self._options.order

    def h(self, wires: Wires = None) -> "Circuit":
        """A Hadamard gate on each of `wires`."""
        return self._place("h", wires)

    def x(self, wires: Wires = None) -> "Circuit":
        """A Pauli X gate on each of `wires`."""
        return self._place("x", wires)

    def y(self, wires: Wires = None) -> "Circuit":
        """A Pauli Y gate on each of `wires`."""
        return self._place("y", wires)

    def z(self, wires: Wires = None) -> "Circuit":
        """A Pauli Z gate on each of `wires`."""
        return self._place("z", wires)

    def s(self, wires: Wires = None) -> "Circuit":
        """diag(1, i) on each of `wires`."""
        return self._place("s", wires)

    def t(self, wires: Wires = None) -> "Circuit":
        """diag(1, exp(iπ/4)) on each of `wires`."""
        return self._place("t", wires)

    def sx(self, wires: Wires = None) -> "Circuit":
        """The square root of X on each of `wires`."""
        return self._place("sx", wires)

    def rx(self, angles: ArrayLike, wires: Wires = None) -> "Circuit":
        """exp(−i angle X / 2) on each of `wires`. Angles are (..., G), or (...) for one wire."""
        return self._rotate("rx", angles, wires)

    def ry(self, angles: ArrayLike, wires: Wires = None) -> "Circuit":
        """exp(−i angle Y / 2) on each of `wires`. Angles are (..., G), or (...) for one wire."""
        return self._rotate("ry", angles, wires)

    def rz(self, angles: ArrayLike, wires: Wires = None) -> "Circuit":
        """exp(−i angle Z / 2) on each of `wires`. Angles are (..., G), or (...) for one wire."""
        return self._rotate("rz", angles, wires)

    def p(self, angles: ArrayLike, wires: Wires = None) -> "Circuit":
        """diag(1, exp(i angle)) on each of `wires`. Angles are (..., G), or (...) for one wire."""
        return self._rotate("p", angles, wires)

    def rot(self, angles: ArrayLike, wires: Wires = None) -> "Circuit":
        """RZ(a0), then RY(a1), then RZ(a2). Angles are (..., G, 3), or (..., 3) for one wire."""
        return self._rotate("rot", angles, wires)

    def cx(self, pairs: Groups) -> "Circuit":
        """A CNOT on each (control, target) of `pairs`. These cost nothing to run."""
        return self._place("cx", pairs)

    def cy(self, pairs: Groups) -> "Circuit":
        """A controlled Y on each (control, target) of `pairs`."""
        return self._place("cy", pairs)

    def cz(self, pairs: Groups) -> "Circuit":
        """A controlled Z on each of `pairs`."""
        return self._place("cz", pairs)

    def swap(self, pairs: Groups) -> "Circuit":
        """Exchanges the wires of each of `pairs`."""
        return self._place("swap", pairs)

    def crx(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """A controlled RX on each (control, target). Angles are (..., G), or (...) for one pair."""
        return self._rotate("crx", angles, pairs)

    def cry(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """A controlled RY on each (control, target). Angles are (..., G), or (...) for one pair."""
        return self._rotate("cry", angles, pairs)

    def crz(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """A controlled RZ on each (control, target). Angles are (..., G), or (...) for one pair."""
        return self._rotate("crz", angles, pairs)

    def cp(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """diag(1, 1, 1, exp(i angle)) on each pair. Angles are (..., G), or (...) for one pair."""
        return self._rotate("cp", angles, pairs)

    def rxx(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """exp(−i angle X⊗X / 2) on each pair. Angles are (..., G), or (...) for one pair."""
        return self._rotate("rxx", angles, pairs)

    def ryy(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """exp(−i angle Y⊗Y / 2) on each pair. Angles are (..., G), or (...) for one pair."""
        return self._rotate("ryy", angles, pairs)

    def rzz(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """exp(−i angle Z⊗Z / 2) on each pair. Angles are (..., G), or (...) for one pair."""
        return self._rotate("rzz", angles, pairs)

    def ccx(self, triples: Groups) -> "Circuit":
        """A Toffoli gate on each (control, control, target) of `triples`."""
        return self._place("ccx", triples)

    def single_excitation(self, angles: ArrayLike, pairs: Groups) -> "Circuit":
        """Turns |01⟩ towards |10⟩ by half the angle. Angles are (..., G), or (...) for one pair."""
        return self._rotate("single_excitation", angles, pairs)

    def double_excitation(self, angles: ArrayLike, quadruples: Groups) -> "Circuit":
        """Turns |0011⟩ towards |1100⟩ by half the angle. Angles are (..., G), or (...) for one."""
        return self._rotate("double_excitation", angles, quadruples)

    def unitary(
        self, matrix: ArrayLike, wires: int | Iterable[int], *, controls: int | Iterable[int] = ()
    ) -> "Circuit":
        """A matrix on 1 to 5 wires, which acts where all of `controls` are 1.

        Args:
            matrix: (..., 2**k, 2**k) for k wires. The leading axes are batch axes.
            wires: `wires[0]` is the lowest bit of the matrix's index if the circuit's order is
                "little", as in Qiskit, and the highest if it is "big", as in PennyLane.
            controls: Any number of other wires.

        Raises:
            ValueError: If the matrix has the wrong shape, or is not unitary. Under `jit` or `vmap`
                such a matrix counts as NaN instead.

        Example:
            >>> flip = [[0, 1], [1, 0]]
            >>> circuit = qdp_jax.Circuit(4).x([0, 1, 2]).unitary(flip, 3, controls=[0, 1, 2])
            >>> qdp_jax.expectation(circuit, "Z3").round(3).tolist()
            -1.0
        """
        return self._unitary(matrix, wires, controls)

    def pauli_rotation(self, angle: ArrayLike, pauli: str) -> "Circuit":
        """exp(−i angle P / 2), for a product P such as "X0 Y2" and an angle of shape (...).

        With P = "I" it is a global phase.
        """
        letters = factors(pauli, self.num_qubits)
        values, is_weak = as_angles(angle, PAULI_ROTATION)
        gate = Gate(
            PAULI_ROTATION,
            (tuple(letters),),
            "".join(letters.values()),
            batch_rank=np.ndim(values),
            is_weak=is_weak,
        )
        return self._followed_by(Run((shared(gate),), (values,)), np.shape(values))

    def pauli_channel(self, errors: Mapping[str, float]) -> "Circuit":
        """Noise: at this point, at most one of these errors happens.

        Args:
            errors: Pauli products such as "X0" or "Z0 Z1", each with its probability.

        Raises:
            ValueError: If a probability is out of range, or they add up to more than 1.

        Example:
            >>> circuit = qdp_jax.Circuit(1).pauli_channel({"X0": 1.0})
            >>> key = jax.random.key(0)
            >>> qdp_jax.expectation(circuit, "Z0", key=key, trajectories=8).round(3).tolist()
            -1.0
        """
        gates = channels.pauli_channel(errors, self.num_qubits)
        return self._followed_by(Run(tuple(gates), ()), ())

    def with_noise(
        self, *, one_qubit: float = 0.0, two_qubit: float = 0.0, readout: float = 0.0
    ) -> "Circuit":
        """The circuit with depolarising noise after each of its gates so far.

        Args:
            one_qubit: The probability that X, Y or Z follows a one-qubit gate, each as likely.
            two_qubit: That one of the Pauli products on a wider gate's wires, other than the
                identity, follows it.
            readout: That each measured bit is flipped.

        Raises:
            ValueError: If a probability is out of range.

        Example:
            >>> circuit = qdp_jax.Circuit(1).x().with_noise(one_qubit=0.3)
            >>> key = jax.random.key(0)
            >>> print(f"{qdp_jax.expectation(circuit, 'Z0', key=key, trajectories=20_000):.1f}")
            -0.6
        """
        gates, angles = self._run()
        noisy = tuple(map(shared, channels.with_noise(gates, one_qubit, two_qubit, readout)))
        return self._of(self._options, Run(noisy, angles), self._initial, self._batch)

    def then(self, other: "Circuit") -> "Circuit":
        """This circuit followed by the gates of `other`. This one's order and options hold.

        Raises:
            ValueError: If `other` has initial states, or another number of qubits.
        """
        if not isinstance(other, Circuit):
            raise TypeError(f"`then` takes a Circuit, got {type(other).__name__}.")
        if other._initial is not None:
            raise ValueError("A circuit with `initial` states cannot follow another.")
        if other.num_qubits != self.num_qubits:
            raise ValueError(
                f"`then` takes a circuit of {self.num_qubits} qubits, got {other.num_qubits}."
            )
        other, batch = other._aligned()
        return self._followed_by(other._calls, batch)

    def adjoint(self) -> "Circuit":
        """The circuit that undoes this one.

        Raises:
            ValueError: If this one has initial states, or noise.
        """
        if self._initial is not None:
            raise ValueError(
                "A circuit with `initial` states has no adjoint. Build one without them."
            )
        gates, angles = self._run()
        if any(gate.is_noisy for gate in gates):
            raise ValueError("No circuit undoes noise. Take the adjoint first, and then add noise.")
        undone = tuple(gate._replace(inverted=not gate.inverted) for gate in reversed(gates))
        return self._of(self._options, Run(undone, angles[::-1]), None, self._batch)

    def state(self) -> jax.Array:
        """The final states, (..., 2**n)."""
        return self._contents().states()

    def _contents(self) -> Contents:
        circuit, batch = self._aligned()
        return Contents(self._options, *circuit._run(), circuit._initial, batch)

    def _unitary(
        self, matrix: Any, wires: Any, controls: Any, values: Any = None, is_weak: bool = False
    ) -> "Circuit":
        gate = arguments.unitary(wires, controls, values, self.num_qubits, self.order)
        array = as_matrix(matrix, len(gate.places[0]) - len(gate.control_values))
        gate = gate._replace(batch_rank=array.ndim - 2, is_weak=is_weak)
        return self._followed_by(Run((shared(gate),), (array,)), array.shape[:-2])

    def _place(self, name: str, wires: Any) -> "Circuit":
        places, _ = arguments.places(name, wires, GATES[name].wires, self.num_qubits)
        return self._followed_by(Run((shared(Gate(name, places)),), ()), ())

    def _rotate(self, name: str, angles: Any, wires: Any) -> "Circuit":
        kind = GATES[name]
        places, is_list = arguments.places(name, wires, kind.wires, self.num_qubits)
        values, is_weak = as_angles(angles, name)
        if kind.angles > 1 and not np.ndim(values):
            values, is_weak = as_angles([angles] * kind.angles, name)
        shape = getattr(values, "shape", ())
        gate = arguments.rotation(Gate(name, places, is_weak=is_weak), is_list, shape)
        return self._followed_by(Run((shared(gate),), (values,)), shape[: gate.batch_rank])

    def _followed_by(self, calls: Run | Joined, batch: tuple[int, ...]) -> "Circuit":
        first, earlier = self._aligned()
        batch = arguments.joint_batch(earlier, batch)
        return self._of(self._options, followed_by(first._calls, calls), first._initial, batch)

    def _run(self) -> Run:
        self._calls = flattened(self._calls)
        return self._calls

    def _aligned(self) -> tuple["Circuit", tuple[int, ...]]:
        """The circuit and its batch shape, once axes that `vmap` added to its leaves line up."""
        if self._batch is not None:
            return self, self._batch
        run, initial, batch = arguments.aligned(self._run(), self._initial)
        return self._of(self._options, run, initial, batch), batch

    @classmethod
    def _of(
        cls, options: Options, calls: Run | Joined, initial: Any, batch: tuple[int, ...] | None
    ) -> "Circuit":
        circuit = object.__new__(cls)
        circuit._options, circuit._calls = options, calls
        circuit._initial, circuit._batch = initial, batch
        return circuit

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX: the leaves, and all that is static."""
        gates, angles = self._run()
        return (angles, self._initial), (self._options, gates)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Circuit":
        """For JAX: the inverse of `tree_flatten`."""
        (options, gates), (angles, initial) = static, leaves
        return cls._of(options, Run(gates, angles), initial, None)

    def __getstate__(self) -> dict[str, Any]:
        gates, angles = self._run()
        return {
            "version": 2,
            "options": tuple(self._options),
            "gates": [tuple(gate) for gate in gates],
            "angles": angles,
            "initial": self._initial,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved["version"] > 2:
            raise ValueError("This circuit was saved by a later qdp_jax. Upgrade to open it.")
        gate_of = from_version_1 if saved["version"] == 1 else Gate._make
        self._options = Options(*saved["options"])
        self._calls = Run(tuple(map(gate_of, saved["gates"])), saved["angles"])
        self._initial, self._batch = saved["initial"], None

    def __repr__(self) -> str:
        count = sum(len(gate.places) for gate in self._run().gates)
        return f"<Circuit of {self.num_qubits} qubits and {count} gates>"

    def _repr_html_(self) -> str | None:
        """For notebooks: Qiskit's drawing. With None they show the `repr`."""
        import importlib

        try:
            drawing = importlib.import_module("qdp_jax.compat._qiskit.drawing")
        except ImportError:
            return None
        return drawing.as_html(self)
