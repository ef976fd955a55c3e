"""A JAX function of arrays as a node of PyTorch's autograd. Importing this imports PyTorch."""

import abc
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from qdp_jax._core import memory, tracing
from qdp_jax._interop import derivatives, tensors_in, torch_batching
from qdp_jax._interop.tensors_out import to_torch

tensors_in.share_gpu_memory()


class RowFunction(abc.ABC):
    """A function of one (rows, width) array that treats each row alone, and has an eager form."""

    @property
    @abc.abstractmethod
    def may_change(self) -> bool:
        """Whether it may compute something else by the time that its derivative is asked for."""

    @abc.abstractmethod
    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]: ...

    @abc.abstractmethod
    def run(self, rows: Any) -> Sequence[jax.Array]:
        """The eager form, which may raise for an invalid row."""

    @abc.abstractmethod
    def frozen(self, rows: jax.ShapeDtypeStruct) -> tuple[derivatives.Function, Sequence[Any]]:
        """What `run` has just computed, as a function of constants and then rows, and those."""


@dataclasses.dataclass(frozen=True)
class _Call:
    """`function`, of the `constants` and then the tensors.

    `constants` is None for a function that is hashable by itself. Otherwise the function is a
    trace's program, or a derivative of one.
    """

    function: derivatives.Function
    is_wide: bool
    constants: tuple[Any, ...] | None = None

    def pullback(self, count: int, wanted: Sequence[int]) -> "_Call":
        count, positions = self._after_constants(count, wanted)
        function = derivatives.Pullback(self.function, count, positions, conjugates=True)
        return dataclasses.replace(self, function=function)

    def pushforward(self, count: int, moved: Sequence[int]) -> "_Call":
        function = derivatives.Pushforward(self.function, *self._after_constants(count, moved))
        return dataclasses.replace(self, function=function)

    def mapped(self, axes: Sequence[int | None]) -> "_Call":
        shared = [None for _ in self.constants or ()]
        function = derivatives.Mapped(self.function, (*shared, *axes))
        return dataclasses.replace(self, function=function)

    def _after_constants(self, count: int, positions: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        first = len(self.constants or ())
        return first + count, tuple(first + position for position in positions)

    @memory.raises_memory_error
    def run(
        self, arrays: Sequence[Any], wanted: tuple[int, ...]
    ) -> tuple[Sequence[jax.Array], derivatives.Saved | None]:
        """The results, and perhaps the backward pass to the `wanted` arrays."""
        if isinstance(self.function, RowFunction):
            return self.function.run(*arrays), None
        function, constants = self._with_constants(arrays)
        if isinstance(function, tracing.Program) and function.has_custom_derivatives:
            # Such a rule may close over values that change, and is traced in the backward pass.
            wanted = ()
        positions = tuple(len(constants) + position for position in wanted)
        results, saved = derivatives.run_and_save(
            function, [*constants, *arrays], positions, conjugates=True
        )
        return _awaited(results, arrays), saved

    def _with_constants(self, arrays: Sequence[Any]) -> tuple[derivatives.Function, Sequence[Any]]:
        if self.constants is None:
            return self.function, ()
        kinds = tuple(jax.typeof(array) for array in (*self.constants, *arrays))
        program, more = _traced(self.function, kinds, jax.enable_x64.value)
        anchor = next((array for array in arrays if isinstance(array, jax.Array)), None)
        return program, tracing.beside(anchor, [*more, *self.constants])

    @contextlib.contextmanager
    def scope(self, is_on_host: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.is_wide:
                stack.enter_context(jax.enable_x64(True))
            if is_on_host:
                stack.enter_context(jax.default_device(tensors_in.devices("cpu")[0]))
            yield


def _awaited(results: Any, arrays: Sequence[Any]) -> Any:
    # On a CPU, JAX reads the tensors in place, and they may be overwritten once this returns.
    on_host = any(isinstance(array, np.ndarray) and array.ndim for array in arrays)
    return jax.block_until_ready(results) if on_host else results


# A custom derivative's rule is a new object at each trace. A program that has one misses this
# cache, but what it traces to here is compared by value, and so is not compiled again.
@functools.lru_cache(64)
def _traced(function: derivatives.Function, kinds: tuple[Any, ...], _x64: bool) -> tracing.Trace:
    return tracing.trace(function, *kinds)


def apply(
    function: derivatives.Function | tracing.Trace, arrays: Sequence[Any], is_wide: bool
) -> tuple[torch.Tensor, ...]:
    """The function's results, on the GPU of any tensor that is on one, and else on the host.

    Args:
        function: What is computed and differentiated.
        arrays: Tensors, and other arrays, which are constants.
        is_wide: Whether it needs JAX's 64-bit mode.
    """
    refuse_tracing()
    # The backward pass may run on another thread, or after the caller has left 64-bit mode.
    is_wide = is_wide or jax.enable_x64.value
    if isinstance(function, tracing.Trace):
        call = _Call(function.program.for_derivatives, is_wide, tuple(function.constants))
    else:
        call = _Call(function, is_wide)
    return _applied(call, *map(_as_tensor, arrays))


def _applied(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if (level := torch_batching.innermost_level(tensors)) is None:
        is_plain = torch.is_grad_enabled() and not torch_batching.is_transforming()
        return (_ApplyAndSave if is_plain else _Apply).apply(call, *tensors)
    stacks = [torch_batching.unbatched(tensor, level) for tensor in tensors]
    axes = [None if stack is tensor else 0 for stack, tensor in zip(stacks, tensors, strict=True)]
    results = _mapped(call, axes, stacks)
    return tuple(torch_batching.batched(result, level) for result in results)


def _mapped(
    call: _Call, axes: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """The results for each entry along the tensors' `axes`, stacked along a new first axis."""
    if not isinstance(call.function, RowFunction):
        return _applied(call.mapped(axes), *tensors)
    stack = tensors[0].movedim(axes[0], 0)
    results = _applied(call, stack.flatten(0, 1))
    return tuple(result.unflatten(0, stack.shape[:2]) for result in results)


def array_kind(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that `apply` gives the function for this tensor or array, at present."""
    if isinstance(array, torch.Tensor):
        array = tensors_in.expanded(array)
    dtype = jax.dtypes.canonicalize_dtype(numpy_dtype(array.dtype))
    return jax.ShapeDtypeStruct(tuple(array.shape), dtype)


def numpy_dtype(dtype: Any) -> Any:
    """One of PyTorch's types as NumPy's. Anything else comes back as it is."""
    if isinstance(dtype, torch.dtype):
        return jnp.dtype(str(dtype).removeprefix("torch."))
    return dtype


def refuse_tracing() -> None:
    """A graph that is being traced would keep this batch's results as constants."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies is not None and proxies.get_proxy_mode() is not None):
        raise RuntimeError(
            "PyTorch cannot trace or export work that is done by JAX. Keep it outside the traced "
            "model, or use torch.compile."
        )


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return tensors_in.expanded(array)
    return to_torch(array) if isinstance(array, jax.Array) else torch.from_numpy(np.array(array))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _run(call: _Call, tensors: Sequence[torch.Tensor], wanted: tuple[int, ...]) -> Any:
    """The results as tensors, and perhaps their backward pass."""
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    # Held until PyTorch's stream waits for the results, after which it may reuse the inputs.
    arrays = [tensors_in.as_array(tensor) for tensor in tensors]
    is_on_host = not any(isinstance(array, jax.Array) for array in arrays)
    with call.scope(is_on_host):
        results, saved = call.run(arrays, wanted)

    @memory.raises_memory_error
    def pull_back(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        assert saved is not None
        given = [tensors_in.as_array(x) for x in gradients]
        with call.scope(is_on_host):
            return list(map(_from_result, _awaited(saved(given), given)))

    return tuple(_from_result(x).to(device) for x in results), saved and pull_back


def _from_result(result: Any) -> torch.Tensor:
    return torch.from_numpy(result) if isinstance(result, np.ndarray) else to_torch(result)


class _Apply(torch.autograd.Function):
    """Its backward pass runs the function again, and so has derivatives of its own."""

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _run(call, tensors, ())[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call, *tensors = inputs
        if isinstance(call.function, RowFunction) and call.function.may_change:
            with jax.enable_x64(call.is_wide):
                function, constants = call.function.frozen(array_kind(tensors[0]))
            call = _Call(function, call.is_wide, tuple(constants))
        ctx.call = call
        ctx.inexact = list(map(_is_inexact, output))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        wanted = tuple(k for k, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        given = [x for x, inexact in zip(gradients, ctx.inexact, strict=True) if inexact]
        results = _applied(ctx.call.pullback(len(inputs), wanted), *inputs, *given)
        found = {k: result.to(inputs[k].device) for k, result in zip(wanted, results, strict=True)}
        return None, *map(found.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        moved = tuple(k for k, x in enumerate(tangents) if x is not None and _is_inexact(x))
        given = [tangents[k] for k in moved]
        results = iter(_applied(ctx.call.pushforward(len(inputs), moved), *inputs, *given))
        return tuple(next(results) if inexact else None for inexact in ctx.inexact)

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *tensors: torch.Tensor) -> Any:
        return _mapped(call, axes[1:], tensors), 0


class _ApplyAndSave(torch.autograd.Function):
    """The same outside `torch.func`. An ordinary backward pass starts from what was saved."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.wanted = tuple(k for k, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        results, ctx.pull_back = _run(call, tensors, ctx.wanted)
        _Apply.setup_context(ctx, (call, *tensors), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        # The graph may outlive its backward pass, and must not keep the states.
        pull_back, ctx.pull_back = ctx.pull_back, None
        is_batched = torch_batching.innermost_level(gradients) is not None
        if (
            not pull_back
            or is_batched
            or torch.is_grad_enabled()
            or torch_batching.is_transforming()
        ):
            return _Apply.backward(ctx, *gradients)
        # This raises if one of them has been overwritten.
        inputs = ctx.saved_tensors
        results = pull_back(
            [x for x, inexact in zip(gradients, ctx.inexact, strict=True) if inexact]
        )
        found = {k: x.to(inputs[k].device) for k, x in zip(ctx.wanted, results, strict=True)}
        return None, *map(found.get, range(len(inputs)))
