"""`Loader`: `order` says which rows come when, `batches` gathers them, `state` saves the place."""

from qdp_jax._loader.loader import Loader

__all__ = ["Loader"]
