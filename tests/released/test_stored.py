"""What users of commit 8fa724e stored still opens, and gives the results that it gave then."""

import importlib
import json
import pathlib
import pickle
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qdp_jax
from qdp_jax._cli import main
from tests.interop.common import peer
from tests.released import stored
from tests.released.test_released import PublicUnpickler, reloaded

FOLDER = pathlib.Path(__file__).parent / "0.1.0-8fa724e"
with np.load(FOLDER / "results.npz") as file:
    RESULTS = dict(file)
NAMES = json.loads((FOLDER / "names.json").read_text())

pytestmark = pytest.mark.filterwarnings(
    "ignore:Trying to unpickle estimator", "ignore:jax.core.is_concrete:DeprecationWarning"
)


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def loaded(group):
    for package in stored.GROUPS[group].needs:
        peer(package)
    with open(f"{group}.pickle", "rb") as file:
        return PublicUnpickler(file).load()


@pytest.mark.parametrize("case", RESULTS)
def test_a_pickle_gives_the_recorded_result(case):
    group, name = case.split(": ")
    use, x64 = stored.GROUPS[group].use, stored.GROUPS[group].x64
    with jax.enable_x64(x64):
        value = loaded(group)[name]
        for each in (reloaded(value), value):
            result = np.asarray(use(each))
            assert_allclose(result, RESULTS[case], rtol=0, atol=1e-12 if x64 else 1e-5, strict=True)


def test_a_pickled_circuit_takes_more_gates_and_has_a_gradient():
    circuit = loaded("circuits")["NumPy initial states"]
    flipped = RESULTS["circuits: NumPy initial states"].reshape(2, 2, 4)[:, ::-1].reshape(2, 8)
    assert (circuit.num_qubits, circuit.order) == (3, "big")
    assert_allclose(circuit.x(0).state(), flipped, atol=1e-5)

    rotation = loaded("circuits")["options"]
    slopes = jax.grad(lambda each: qdp_jax.expectation(each, "Z0").sum())(rotation)
    assert_allclose(jax.tree.leaves(slopes)[0], [-np.sin(0.5), 0], atol=1e-5)


@pytest.mark.parametrize("name", ["FidelityKernel", "ProjectedKernel", "PauliFeatures"])
def test_a_pickled_model_can_be_shown_cloned_and_fitted_again(name):
    model = loaded("models")[name]
    assert name in repr(model)
    again = importlib.import_module("sklearn.base").clone(model).fit(stored.TABLE, stored.CLASSES)
    assert_allclose(again.predict(stored.ROWS), RESULTS[f"models: {name}"], atol=1e-5)


def test_a_pickled_text_format_equals_a_new_one():
    assert loaded("text_formats")["every argument"] == stored.SPECTRA


@pytest.mark.parametrize("module", sorted({path.rpartition(".")[0] for path in NAMES}))
def test_pickled_names_are_the_public_ones(module):
    if module in ("qdp_jax.torch", "qdp_jax.sklearn"):
        pytest.importorskip(module.removeprefix("qdp_jax."))
    for path, data in NAMES.items():
        parent, _, name = path.rpartition(".")
        if parent == module:
            assert pickle.loads(data.encode()) == getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("command", stored.COMMANDS)
def test_the_command_writes_the_same_files_and_they_read(command, tmp_path, monkeypatch):
    shutil.copy(command.split()[1], tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 0
    for name in [word for word in command.split() if word.endswith(".npy")]:
        then, now = np.load(FOLDER / name), np.load(name)
        if name == "labels.npy":
            assert_array_equal(now, then, strict=True)
        else:
            assert_allclose(now, then, atol=1e-6, strict=True)
            assert_array_equal(qdp_jax.read(FOLDER / name), then, strict=True)
