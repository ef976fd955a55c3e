"""The engines that run a schedule: GPU kernels, the native CPU kernel, and plain XLA."""

from qdp_jax._circuits.engines.interface import Engine
from qdp_jax._circuits.engines.plain import PlainEngine
from qdp_jax.pallas_kernels.backend.target import Target


def engine_for(target: Target | None) -> Engine:
    if target is None:
        return PlainEngine()
    # Pallas is slow to import, and a CPU does without it.
    from qdp_jax._circuits.engines.gpu import GpuEngine

    return GpuEngine(target)
