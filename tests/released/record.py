"""Records what a release lets its users store, into a folder for that release.

Run it from the repository's root with the release's own package first on the path, and PyTorch and
scikit-learn installed. A folder that has been recorded is never changed.

    python -P -c "import qdp_jax, runpy, sys; sys.path.insert(0, '.'); \
        runpy.run_module('tests.released.record', run_name='__main__')" tests/released/0.1.0
"""

import itertools
import json
import pathlib
import pickle
import sys
import tempfile

import numpy as np
import torch

from tests.released import cases


def loader_state(name):
    """A state from the middle of the second epoch, and the rows of that epoch and the next."""
    with tempfile.TemporaryDirectory() as folder:
        loader, _ = cases.loader(pathlib.Path(folder), name)
        list(loader)
        epoch = iter(loader)
        list(itertools.islice(epoch, 5))
        state = loader.get_state()
        rows = np.concatenate([labels for _, labels in itertools.chain(epoch, loader)])
    return {"state": state, "rows": rows.tolist()}


def write_json(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    folder.mkdir()
    signatures = {k: v for name in cases.MODULES for k, v in cases.signatures(name).items()}
    write_json(folder / "signatures.json", signatures)
    write_json(folder / "flags.json", cases.flags())
    write_json(folder / "loader_states.json", {name: loader_state(name) for name in cases.FORMATS})

    encoders, classifier = cases.encoders(), cases.classifier()
    torch.save(encoders, folder / "encoders.pt")
    (folder / "classifier.pickle").write_bytes(pickle.dumps(classifier))
    (folder / "objects.pickle").write_bytes(pickle.dumps(cases.objects()))
    results = {
        name: encoder(torch.from_numpy(cases.ENCODINGS[name][2])).numpy()
        for name, encoder in encoders.items()
    }
    decisions = classifier.decision_function(cases.SAMPLES + 0.1)
    np.savez_compressed(folder / "results.npz", classifier=decisions, **results)


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
