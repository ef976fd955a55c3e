"""The two ways in which a circuit, which lives in a layer above, stands for an encoding."""

import abc

import jax

from qdp_jax._encodings.families.base import Encoding


class StateSource(abc.ABC):
    """What a user's function may return in place of an array of states."""

    __slots__ = ()

    @abc.abstractmethod
    def state(self) -> jax.Array:
        """The states, (..., 2**n)."""


class EncodingSource:
    """An `encoding` argument that holds its own description, and so need not be traced."""

    encoding: Encoding
