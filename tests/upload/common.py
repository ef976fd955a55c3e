import os
import pathlib
import subprocess
import sys
import textwrap

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# The units that ffi/ cuts a transfer into, in float32 values.
TILE, SLICE, SMALL_CHUNK, LARGE_CHUNK = 1 << 12, 1 << 16, 1 << 18, 1 << 21


def random(*shape, dtype=np.float64, seed=0):
    values = np.random.default_rng(seed).uniform(0.5, 100, shape)
    return (values - 1j / values if np.dtype(dtype).kind == "c" else values).astype(dtype)


def _unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


# Each keeps the values, and changes how they lie in memory.
LAYOUTS = {
    "fortran": np.asfortranarray,
    "padded": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]],
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "read_only": _read_only,
}


def cpu_sharding(*spec, kind=AxisType.Auto):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("a", "b"), axis_types=(kind,) * 2)
    return NamedSharding(mesh, P(*spec))


ROOT = pathlib.Path(__file__).parents[2]
# Where packages were installed with no bytecode, compiling them is most of a new process's time.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / "build/bytecode")}


def start(script, *arguments, **environment):
    """Runs a script in a new interpreter, with the usual imports made."""
    script = "import sys, jax, numpy as np, qdp_jax\n" + textwrap.dedent(script)
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | KEEP_BYTECODE | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()
