"""What pickles call the package's objects: public names today, private ones in version 0.1.0."""

import sys
import types
from collections.abc import Mapping
from typing import Any

# The modules of 0.1.0 that are gone, and the public names that its pickles look for in each.
_MOVED = {
    "_encode": "encode",
    "_encoders": "amplitude angle basis diagonal_state iqp iqp_z phase product_state",
    "_fidelity": "fidelity_kernel",
    "_job": "estimate_memory InvalidRowError",
    "_lending": "to_torch",
}
# A saved `Encoder` also held these. It now makes their successors anew from its arguments.
_DISCARDED = {
    "_builtin": "AngleEncoding Basis Iqp IqpZ Phase ProductState",
    "_families": "",
    "_families.normalise": "Normalise",
    "_plan": "Plan",
    "compat._mappings": "AngleEmbedding BitString FullAmplitude IqpEmbedding ZFeatureMap "
    "ZzFeatureMap",
}


class _Discarded:
    def __new__(cls, *_: Any) -> "_Discarded":
        return super().__new__(cls)


def publish(namespace: Mapping[str, Any]) -> None:
    """Makes a package's functions and classes go by their public names, in pickles and `help`."""
    for name in namespace["__all__"]:
        if isinstance(value := namespace[name], type | types.FunctionType):
            value.__module__ = namespace["__name__"]


def add_old_modules(public: Mapping[str, Any]) -> None:
    """Lets pickle import the modules that 0.1.0 had."""
    for path, names in (_MOVED | _DISCARDED).items():
        module = sys.modules[f"qdp_jax.{path}"] = types.ModuleType(f"qdp_jax.{path}")
        for name in names.split():
            setattr(module, name, public[name] if path in _MOVED else _Discarded)
    # This module still exists, but `read` has moved out of it.
    setattr(sys.modules["qdp_jax._readers.source"], "read", public["read"])  # noqa: B010
