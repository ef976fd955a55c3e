"""`Loader` and its stages.

`order` says which rows come when, `batches` gathers them, `encoder` makes their states, with
`small_batches` for several at a time, and `state` saves the place.
"""

from qdp_jax._loader.loader import Loader

__all__ = ["Loader"]
