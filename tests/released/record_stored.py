"""Records `stored.py`'s things, and the signatures and flags, into a new folder.

Run it from the repository's root with the release's own package first on the path, and PyTorch,
PennyLane, Qiskit and scikit-learn installed. A folder that has been recorded is never changed.

    python -P -c "import qdp_jax, runpy, sys; sys.path.insert(0, '$PWD'); runpy.run_module( \
        'tests.released.record_stored', run_name='__main__')" tests/released/0.1.0-8fa724e
"""

import contextlib
import pathlib
import pickle
import sys

import jax
import numpy as np

from qdp_jax._cli import main
from tests.released import cases, stored
from tests.released.record import write_json


def record():
    modules = [*cases.MODULES, "qdp_jax.sklearn"]
    signatures = {k: v for name in modules for k, v in cases.signatures(name).items()}
    write_json(pathlib.Path("signatures.json"), signatures)
    write_json(pathlib.Path("flags.json"), cases.flags())
    names = {path: value for name in modules for path, value in cases.public(name).items()}
    # One pickle a name, since some need a package that others do not.
    pickled = {path: pickle.dumps(value, protocol=0).decode() for path, value in names.items()}
    write_json(pathlib.Path("names.json"), pickled)

    stored.write_inputs()
    for command in stored.COMMANDS:
        assert main(command.split()) == 0
    results = {}
    for name, group in stored.GROUPS.items():
        with jax.enable_x64(group.x64):
            pathlib.Path(f"{name}.pickle").write_bytes(data := pickle.dumps(group.make()))
            for key, value in pickle.loads(data).items():
                results[f"{name}: {key}"] = np.asarray(group.use(value))
    np.savez_compressed("results.npz", **results)


if __name__ == "__main__":
    pathlib.Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        record()
