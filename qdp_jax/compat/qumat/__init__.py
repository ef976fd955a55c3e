"""Apache Mahout's `qumat_qdp` interface: `import qdp_jax.compat.qumat as qumat_qdp`.

docs/mahout.md lists the differences. Importing this module turns off JAX's preallocation of GPU
memory, unless JAX has started or the user has set a policy.
"""

from qdp_jax import _released
from qdp_jax._interop.tensors_in import share_gpu_memory as _share_gpu_memory
from qdp_jax.compat.qumat._backends import (
    BACKEND,
    Backend,
    force_backend,
    get_backend,
    is_cuda_available,
    is_triton_amd_available,
)
from qdp_jax.compat.qumat._benchmark import (
    LatencyResult,
    QdpBenchmark,
    ThroughputResult,
    run_throughput_pipeline_py,
)
from qdp_jax.compat.qumat._engines import QdpEngine, RustQdpEngine, TritonAmdEngine
from qdp_jax.compat.qumat._loader import QuantumDataLoader
from qdp_jax.compat.qumat._results import NativeQuantumTensor, QdpTensor, QuantumTensor

__all__ = [
    "BACKEND",
    "Backend",
    "LatencyResult",
    "NativeQuantumTensor",
    "QdpBenchmark",
    "QdpEngine",
    "QdpTensor",
    "QuantumDataLoader",
    "QuantumTensor",
    "RustQdpEngine",
    "ThroughputResult",
    "TritonAmdEngine",
    "force_backend",
    "get_backend",
    "is_cuda_available",
    "is_triton_amd_available",
    "run_throughput_pipeline_py",
]

_released.publish(globals())
_share_gpu_memory()
