"""Text for a terminal."""

import importlib.metadata
import re
from typing import Any

_AS_FLAGS = {
    r"`(columns|labels|num_qubits|dtype|encoding|batch_size|memory_limit)`": r"--\1",
    r"\b(nulls|invalid)='(\w+)'": r"--\1 \2",
    "--num_qubits": "--qubits",
    "--batch_size": "--batch-size",
    "--memory_limit": "--memory-limit",
}


def one_line(message: Any) -> str:
    """A message of the library's, with flags for its keywords and no control characters."""
    text = " ".join(str(message).splitlines())
    for pattern, flag in _AS_FLAGS.items():
        text = re.sub(pattern, flag, text)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
