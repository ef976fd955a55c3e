"""The one door through which another tool's circuit becomes an encoding."""

from qdp_jax._encodings.families.base import Encoding


class EncodingSource:
    """An `encoding` argument that holds its own description, and so need not be traced."""

    encoding: Encoding
