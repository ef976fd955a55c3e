"""Programs that were written for version 0.1.0, and what they stored, still work."""

import importlib
import io
import json
import pathlib
import pickle
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qdp_jax
from tests.interop.common import python
from tests.readers.samples import unit_rows
from tests.released import cases

FOLDER = pathlib.Path(__file__).parent / "0.1.0"
MODULES = [*cases.MODULES, "qdp_jax.sklearn"]
DEVICE = "qdp_jax.compat.pennylane", "QubitDevice"
RELEASES = [FOLDER, FOLDER.with_name("0.1.0-8fa724e")]


def recorded(name, folder=FOLDER):
    return json.loads((folder / f"{name}.json").read_text())


def result(name):
    with np.load(FOLDER / "results.npz") as results:
        return results[name]


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


@pytest.mark.parametrize("module", MODULES)
def test_signatures_only_gain_optional_parameters(module):
    if module in ("qdp_jax.torch", "qdp_jax.sklearn"):
        pytest.importorskip(module.removeprefix("qdp_jax."))
    now = cases.signatures(module)
    then = [
        (name, parameters)
        for folder in RELEASES
        for name, parameters in recorded("signatures", folder).items()
        if module == max(filter(name.startswith, MODULES), key=len)
    ]
    assert then
    for name, old in then:
        # A parameter that was required may have gained a default.
        given = {parameter.split()[0]: parameter for parameter in now[name]}
        old = [_with_default(parameter, given) for parameter in old]
        positional = [parameter for parameter in old if "POSITIONAL" in parameter]
        assert now[name][: len(positional)] == positional, name
        assert set(old) <= set(now[name]), name
        added = set(now[name]) - set(old)
        assert not [p for p in added if p.endswith(" required") and " VAR_" not in p], name


def _with_default(parameter, given):
    successor = given.get(parameter.split()[0], "")
    is_same_kind = successor.split()[:2] == parameter.split()[:2]
    return successor if parameter.endswith(" required") and is_same_kind else parameter


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_the_commands_flags(folder):
    now, then = cases.flags(), recorded("flags", folder)
    for flag, (*usage, choices) in then.items():
        # Only older Pythons call an argument required that may have no value at all.
        compared = 2 if usage[0] == "*" else 3
        assert now[flag][:compared] == usage[:compared], flag
        assert set(choices) <= set(now[flag][3]), flag
    assert not [flag for flag in now.keys() - then.keys() if now[flag][2]]


@pytest.mark.parametrize("name", recorded("loader_states"))
def test_a_shuffled_loader_resumes(name, tmp_path):
    saved = recorded("loader_states")[name]
    loader, x = cases.loader(tmp_path, name)
    loader.set_state(saved["state"])
    states, rows = map(np.concatenate, zip(*loader, *loader, strict=True))
    assert rows.tolist() == saved["rows"]
    assert_allclose(states, unit_rows(x[rows]), atol=1e-6)


def test_pickled_names_are_the_public_ones(objects):
    for path, value in objects["names"].items():
        module, _, name = path.rpartition(".")
        assert value is getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("name", cases.ENCODINGS)
def test_pickled_encodings(objects, name):
    _, qubits, rows = cases.ENCODINGS[name]
    states = qdp_jax.encode(rows, qubits, objects["encodings"][name])
    assert_allclose(states, result(name), atol=2e-6)


def test_pickled_objects(objects):
    assert (objects["error"].row, objects["error"].reason) == (1, "its norm is zero")
    assert_allclose(objects["host array"].take([1]), cases.ROWS[1:])
    assert (objects["stats"].staged_bytes, objects["result"].vectors_per_sec) == (4, 2.0)
    assert objects["engine"].precision == "float64"
    assert objects["benchmark"].run_latency().duration_sec > 0
    assert len(list(objects["data loader"])) == 1


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_a_pickled_classifier():
    pytest.importorskip("sklearn")
    classifier = pickle.loads((FOLDER / "classifier.pickle").read_bytes())
    decisions = classifier.decision_function(cases.SAMPLES + 0.1)
    assert_allclose(decisions, result("classifier"), atol=1e-5)


def test_saved_encoders():
    torch = pytest.importorskip("torch")
    encoders = torch.load(FOLDER / "encoders.pt", weights_only=False)
    for name, (_, _, rows) in cases.ENCODINGS.items():
        states = encoders[name](torch.from_numpy(rows))
        assert_allclose(states.numpy(), result(name), atol=2e-6, err_msg=name)


def test_a_process_that_has_imported_nothing_loads_a_pickle():
    program = (
        "import pickle; pickle.loads(b'cqdp_jax._families.normalise\\nNormalise\\n.');"
        f"pickle.load(open({str(FOLDER / 'objects.pickle')!r}, 'rb'))"
    )
    python("-c", program)


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # The device is left out of `__all__`, since it needs PennyLane and the presets do not.
        if module.startswith("qdp_jax") and (module, name) != DEVICE:
            assert name in getattr(importlib.import_module(module), "__all__", ()), (module, name)
            assert "._" not in module, (module, name)
        return super().find_class(module, name)


def reloaded(value):
    return PublicUnpickler(io.BytesIO(pickle.dumps(value))).load()


def test_new_pickles_hold_public_names_only():
    objects = cases.objects()
    assert reloaded(objects)["names"] == objects["names"]


def test_newly_saved_encoders_hold_public_names_only():
    torch = pytest.importorskip("torch")
    encoder = reloaded(cases.encoders())["big-endian angle"]
    assert_allclose(encoder(torch.from_numpy(cases.ROWS)), result("big-endian angle"), atol=2e-6)


def test_the_version_is_the_projects():
    project = tomllib.loads((FOLDER.parents[2] / "pyproject.toml").read_text())["project"]
    assert qdp_jax.__version__ == project["version"]
