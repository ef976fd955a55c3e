import importlib
import os
import pathlib
import subprocess
import sys
import warnings

import pytest

from tests.upload.common import KEEP_BYTECODE

ROOT = pathlib.Path(__file__).parents[2]
each_place = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def peer(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip(name.partition(".")[0])
        return importlib.import_module(name)


def python(*arguments, cwd=None, **variables):
    """The output of a fresh interpreter that has none of the suite's JAX settings."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_NUM"))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | KEEP_BYTECODE | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Producer:
    """An array of some library that qdp_jax has never heard of."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
