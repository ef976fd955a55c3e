import contextlib
import functools
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

import qdp_jax

ON_GPU = pytest.param("pallas", marks=pytest.mark.gpu)
each_implementation = pytest.mark.parametrize("implementation", ["xla", "interpret", ON_GPU])
each_kernel_mode = pytest.mark.parametrize("implementation", ["interpret", ON_GPU])
each_sharding_mode = pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])


def each_case(names, cases, *, not_interpreted=()):
    """Parametrises `names` and `implementation`.

    An interpreted kernel takes seconds to compile, so a tile that another test interprets is listed
    as `not_interpreted`, and runs only in plain XLA and on a GPU.
    """
    on_cpu = [(*case, "xla") for case in (*cases, *not_interpreted)]
    on_cpu += [(*case, "interpret") for case in cases]
    on_gpu = [
        pytest.param(*case, "pallas", marks=pytest.mark.gpu) for case in (*cases, *not_interpreted)
    ]
    return pytest.mark.parametrize((*names, "implementation"), on_cpu + on_gpu)


def encoder(name, qubits, **options):
    """An encoding by name, as a function of the data alone."""
    sized = {"num_qubits": qubits} if name in ("amplitude", "basis") else {}
    return functools.partial(getattr(qdp_jax, name), **sized, **options)


def cpu_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


@contextlib.contextmanager
def under(mode, function, arguments, specs, out_specs=None):
    """Yields the function compiled for sharded arguments, and those arguments."""
    mesh = cpu_mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    placed = [
        jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arguments, specs, strict=True)
    ]
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)
    with jax.set_mesh(mesh) if mode == "explicit" else contextlib.nullcontext():
        yield jax.jit(function).lower(*placed).compile(), placed


def collectives(compiled):
    names = (
        "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    return re.findall(rf" ({names})(?:-start)?\(", compiled.as_text())
