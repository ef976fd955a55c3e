"""Random operations and measurements against `default.qubit`, with parameters of every type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.pennylane_peer import LABELS, MARKS, agree, both, qml, unitary
from tests.interop.common import peer

pytestmark = MARKS
ROWS = 2


def as_tensor(name):
    return lambda x: peer("torch").tensor(x).to(getattr(peer("torch"), name))


def named_gate(name):
    kind = getattr(qml, name)
    return lambda x, w: kind(*[x] * kind.num_params, w[: kind.num_wires])


# From a float64 array of whole numbers, of shape () or (ROWS,), to the same in each type.
TYPES = {
    "float": np.ndarray.tolist,
    "int": lambda x: x.astype(int).tolist(),
    **{
        name: lambda x, name=name: x.astype(name)[()]
        for name in ("float16", "float32", "int8", "uint8", "uint64", "complex128")
    },
    "autograd": qml.numpy.array,
    "jax": jnp.asarray,
    "jax uint8": lambda x: jnp.asarray(x, np.uint8),
    "jax bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
    "jit": jnp.asarray,
    "torch": as_tensor("float64"),
    "torch uint8": as_tensor("uint8"),
    "torch float16": as_tensor("float16"),
}
# Each takes an angle, which may have a batch axis, and four wires.
OPERATIONS = [
    *(
        named_gate(name)
        for name in """
        RX RY RZ PhaseShift Rot U1 U2 U3 CRX CRY CRZ CRot ControlledPhaseShift CPhaseShift01
        IsingXX IsingYY IsingZZ IsingXY PSWAP SingleExcitation SingleExcitationMinus FermionicSWAP
        """.split()
    ),
    lambda x, w: qml.GlobalPhase(x),
    lambda x, w: qml.MultiRZ(x, w[:3]),
    lambda x, w: qml.PauliRot(x, "YIX", w[:3]),
    lambda x, w: qml.PauliRot(x, "II", w[:2]),
    lambda x, w: qml.evolve(0.5 * qml.X(w[0]) @ qml.Y(w[1]), x),
    lambda x, w: qml.evolve(0.1 * qml.X(w[0]) + 0.05 * qml.Z(w[0]), x),
    lambda x, w: qml.AngleEmbedding(qml.math.stack([x, x], -1), w[:2], "Y"),
    lambda x, w: qml.IQPEmbedding(qml.math.stack([x, x], -1), w[:2]),
]
# Each takes an operation, and a wire that it leaves alone.
MODIFIERS = [
    lambda op, wire: op,
    lambda op, wire: op,
    lambda op, wire: qml.adjoint(op),
    lambda op, wire: qml.ctrl(op, wire, control_values=[0]),
    lambda op, wire: qml.pow(op, 2),
]
# Each takes a scalar weight, and four wires.
OBSERVABLES = [
    lambda c, w: qml.Y(w[0]),
    lambda c, w: qml.s_prod(c, qml.X(w[0]) @ qml.Z(w[1])),
    lambda c, w: qml.Hamiltonian([c, c, c], [qml.X(w[0]), qml.Z(w[0]) @ qml.Y(w[1]), qml.I(w[2])]),
    lambda c, w: qml.s_prod(c, qml.H(w[0])),
    lambda c, w: qml.Hermitian(unitary(1) + unitary(1).conj().T, w[0]) @ qml.Z(w[1]),
]


def random_circuit(seed):
    def circuit(weight, *angles):
        random = np.random.default_rng(seed)

        def chosen(options):
            return options[random.integers(len(options))]

        def wires():
            return [LABELS[k] for k in random.permutation(4)]

        qml.StatePrep(unitary(4, seed)[0], LABELS)
        for angle in angles:
            places = wires()
            chosen(MODIFIERS)(chosen(OPERATIONS)(angle, places), places[3])
        return (
            qml.expval(chosen(OBSERVABLES)(weight, wires())),
            qml.var(chosen(OBSERVABLES)(weight, wires())),
            qml.probs(wires()[:2]),
            qml.state(),
        )

    return circuit


@pytest.mark.parametrize(("seed", "name"), list(enumerate(TYPES)))
def test_random_circuits(seed, name):
    random = np.random.default_rng(seed)
    # Every type holds these exactly, and 8 bits hold neither their squares nor their negatives.
    shapes = [(), (), (), (), (), () if name in ("float", "int") else (ROWS,)]
    values = [np.array(random.integers(12, 20, shape), float) for shape in shapes]
    mine, theirs = both(random_circuit(seed), LABELS)
    found = (jax.jit(mine) if name == "jit" else mine)(*map(TYPES[name], values))
    expected = theirs(*values)
    is_wide = name in ("float", "int", "int8", "uint8", "uint64", "complex128", "autograd", "torch")
    # A variance is as large as the square of its weights.
    for scale, a, b in zip([60, 3600, 1, 1], found, expected, strict=True):
        agree(np.asarray(a), np.asarray(b), scale * (1e-10 if is_wide else 2e-5))
