"""Which functions are built-in encoders or presets, and the spec of any `encoding` argument."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from qdp_jax._core import checks
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.function import FunctionSpec, UserFunction
from qdp_jax._encodings.shared_docs import with_shared_docs
from qdp_jax._encodings.sources import EncodingSource
from qdp_jax._encodings.spec import EncoderSpec, Spec, run_encoder

EncodingLike = str | Callable[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The encoders that can be asked for by name.
NAMED: dict[str, Callable[..., jax.Array]] = {}
_registered: dict[Callable[..., Any], tuple[Callable[..., Encoding], inspect.Signature]] = {}
_SHARED_KEYWORDS = "dtype", "invalid", "implementation", "out_sharding"
_IMMUTABLE = {bool, int, float, str, type, type(None)}


def register_encoder(
    describe: Callable[..., Encoding], *, named: bool = False
) -> Callable[[_Function], _Function]:
    """Makes an encoder known to `resolve`.

    The encoder takes one array, its own options, and the keywords of an `EncoderSpec`. `describe`
    takes just its own options, by name, checks them, and returns the encoding. The docstring gets
    `with_shared_docs`.
    """

    def register(function: _Function) -> _Function:
        @functools.wraps(with_shared_docs(function))
        def encoder(*arguments: Any, **keywords: Any) -> Any:
            x, options = arguments[0] if arguments else None, arguments[1:]
            if (
                isinstance(x, jax.Array)
                and not isinstance(x, jax.core.Tracer)
                and _IMMUTABLE.issuperset(map(type, (*options, *keywords.values())))
            ):
                # Making the spec again would add a sixth to the time that a small batch takes.
                return run_encoder(encode, x, None, *options, **keywords)
            return function(*arguments, **keywords)

        def encode(*arguments: Any, **keywords: Any) -> Any:
            return function(arguments[-1], *arguments[:-1], **keywords)

        _registered[encoder] = describe, inspect.signature(function)
        if named:
            NAMED[function.__name__] = encoder
        return cast(_Function, encoder)

    return register


def resolve(encoding: EncodingLike, num_qubits: int | None) -> Spec:
    """The spec of a name, of an encoder or preset (bare or in a partial), or of any function."""
    if isinstance(encoding, str):
        return resolve_name(encoding, checks.optional_qubits(num_qubits))
    if isinstance(encoding, getattr(sys.modules.get("qiskit"), "QuantumCircuit", ())):
        # The one import from above: a bare circuit stands for `from_circuit` of it.
        from qdp_jax.compat.qiskit import from_circuit

        encoding = from_circuit(encoding)
    if isinstance(encoding, EncodingSource):
        return EncoderSpec(encoding.encoding)
    if not callable(encoding):
        raise TypeError(f"`encoding` must be a name or a function, got {encoding!r}.")
    num_qubits = checks.optional_qubits(num_qubits)
    function, keywords = unwrapped(encoding)
    if isinstance(function, types.FunctionType) and function in _registered:
        return _registered_spec(function, keywords, num_qubits)
    return FunctionSpec(UserFunction(encoding))


def unwrapped(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside any partials that bind only keywords, and those keywords."""
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        keywords = function.keywords | keywords
        function = function.func
    return function, keywords


@functools.lru_cache(256)
def resolve_name(name: str, num_qubits: int | None) -> EncoderSpec:
    function = NAMED.get(name.lower().replace("-", "_"))
    if function is None:
        raise ValueError(f"Unknown encoding: {name}. Choose from {', '.join(NAMED)}.")
    return _registered_spec(function, {}, num_qubits)


def _registered_spec(
    function: Callable[..., Any], keywords: dict[str, Any], num_qubits: int | None
) -> EncoderSpec:
    describe, signature = _registered[function]
    parameter = signature.parameters.get("num_qubits")
    if parameter is not None and keywords.get("num_qubits") is None:
        if num_qubits is None and parameter.default is parameter.empty:
            raise ValueError(f"{function.__name__} needs `num_qubits`, got None. Pass it.")
        keywords = keywords | {"num_qubits": num_qubits}
    call = signature.bind(None, **keywords)
    call.apply_defaults()
    options = dict(list(call.arguments.items())[1:])
    shared = {name: options.pop(name) for name in _SHARED_KEYWORDS}
    return EncoderSpec(describe(**options), **shared)
