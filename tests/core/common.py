import functools

import jax
import pytest

import qdp_jax

ON_GPU = pytest.param("pallas", marks=pytest.mark.gpu)
each_implementation = pytest.mark.parametrize("implementation", ["xla", "interpret", ON_GPU])
each_kernel_mode = pytest.mark.parametrize("implementation", ["interpret", ON_GPU])


def encoder(name, qubits, **options):
    """An encoding by name, as a function of the data alone."""
    sized = {"num_qubits": qubits} if name in ("amplitude", "basis") else {}
    return functools.partial(getattr(qdp_jax, name), **sized, **options)


def lower_for(platform, function, *arguments):
    """Lowers for a GPU that need not be present."""
    kind = {"cuda": "NVIDIA H100", "rocm": "gfx942"}[platform]
    device = jax.sharding.AbstractDevice(kind, None, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
