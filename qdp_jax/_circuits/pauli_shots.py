"""Estimates Pauli products from shots. Those that agree on each wire are measured together."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.gates import Gate
from qdp_jax._circuits.jobs import keys_of
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.operations import Evolve
from qdp_jax._circuits.outcomes import Draws, is_counted, per_shot
from qdp_jax._circuits.recipe import Recipe
from qdp_jax._circuits.schedule import Phases
from qdp_jax._core.primitive import RowOp


class _Settings(NamedTuple):
    """Each setting's basis, and its products' padded bits, in which `places` finds each one."""

    bases: list[Pauli]
    supports: np.ndarray
    places: np.ndarray


@functools.lru_cache(32)
def _settings(paulis: tuple[Pauli, ...]) -> _Settings:
    """Each product joins the first setting that has no other basis on any of its wires."""
    bases: list[Pauli] = []
    members: list[list[int]] = []
    for number, pauli in enumerate(paulis):
        fitting = (k for k, basis in enumerate(bases) if _agree(basis, pauli))
        if (setting := next(fitting, len(bases))) == len(bases):
            bases.append(pauli)
            members.append([])
        basis = bases[setting]
        bases[setting] = Pauli(basis.x_mask | pauli.x_mask, basis.z_mask | pauli.z_mask)
        members[setting].append(number)
    supports = np.zeros((len(bases), max(map(len, members))), np.int32)
    places = np.zeros(len(paulis), np.int32)
    for setting, numbers in enumerate(members):
        supports[setting, : len(numbers)] = [_support(paulis[k]) for k in numbers]
        places[numbers] = setting * supports.shape[1] + np.arange(len(numbers))
    return _Settings(bases, supports, places)


def _support(pauli: Pauli) -> int:
    return pauli.x_mask | pauli.z_mask


def _agree(first: Pauli, second: Pauli) -> bool:
    differences = (first.x_mask ^ second.x_mask) | (first.z_mask ^ second.z_mask)
    return not differences & _support(first) & _support(second)


def _angles(basis: Pauli, qubits: int) -> list[float]:
    """An RZ and then an RY for each bit, after which Z stands for the basis."""
    bits = [(basis.x_mask >> bit & 1, basis.z_mask >> bit & 1) for bit in range(qubits)]
    about_z = [-np.pi / 2 if has_x and has_z else 0 for has_x, has_z in bits]
    return about_z + [-np.pi / 2 if has_x else 0 for has_x, _ in bits]


@dataclasses.dataclass(frozen=True)
class PauliEstimates(RowOp):
    """From states and draws to each product's mean. Each setting gets all of the row's shots."""

    paulis: tuple[Pauli, ...]
    shots: int
    flip: float
    engine: str | None
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return len(self.paulis), jnp.finfo(operands[0].dtype).dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        states, draws = operands
        qubits, real = states.shape[1].bit_length() - 1, states.real.dtype
        settings, bits = _settings(self.paulis), tuple(range(qubits))
        turns = tuple(Gate(name, tuple(zip(bits)), has_gate_axis=True) for name in ("rz", "ry"))
        recipe = Recipe(turns, (1, 1 + qubits), bits, False, Phases.NONE)
        turned = Evolve(recipe, states.dtype, "nan", self.engine)
        needs_turns = any(basis.x_mask for basis in settings.bases)

        def means(setting: Any) -> jax.Array:
            number, angles, supports = setting
            final = states
            if needs_turns:
                final = turned(jnp.zeros((len(states), 1), real), angles, states)
            probabilities = final.real**2 + final.imag**2
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys_of(draws), number)
            outcomes = Draws(bits, self.shots, self.flip).xla(
                probabilities, jax.random.key_data(keys)
            )
            counted = is_counted(draws, self.shots)

            def total(support: jax.Array) -> jax.Array:
                return jnp.where(jnp.bitwise_count(outcomes & support) % 2, -counted, counted).sum(
                    1
                )

            return per_shot(jax.lax.map(total, supports).T, draws, probabilities)

        angles = np.array([_angles(basis, qubits) for basis in settings.bases], real)
        every = jax.lax.map(
            means, (np.arange(len(angles), dtype=np.int32), angles, settings.supports)
        )
        return every.swapaxes(0, 1).reshape(len(states), -1)[:, settings.places]
