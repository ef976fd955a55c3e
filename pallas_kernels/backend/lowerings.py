from qdp_jax.pallas_kernels.backend.installed import local_devices

__all__ = ["local_devices"]
