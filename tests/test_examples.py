"""The examples, as a user runs them. Each must learn: guessing gives at most 0.63."""

import importlib.util
import os
import re

import pytest

from tests.interop.common import ROOT, python

pytestmark = pytest.mark.slow


def accuracies(example, needs, *arguments):
    if missing := [name for name in needs if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    # PyTorch's threads spin, which starves other tests on a small machine. The suite's flags for
    # XLA only shorten compilation.
    settings = {"OMP_NUM_THREADS": "1", "XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}
    output = python(ROOT / "examples" / example, *arguments, **settings)
    return [float(value) for value in re.findall(r"test accuracy: ([\d.]+)", output)]


def test_variational_classifier():
    (accuracy,) = accuracies("variational_classifier.py", ["pennylane", "optax"])
    assert accuracy > 0.92


def test_pytorch_training():
    from_file, learned, circuit = accuracies("pytorch_training.py", ["torch"])
    assert min(from_file, learned, circuit) > 0.9


def test_kernel_alignment():
    before, after = accuracies("kernel_alignment.py", ["optax"])
    assert after > max(before, 0.9)


def test_kernel_svm(tmp_path):
    flags = "--scales", 5, "--plot", tmp_path / "plot.png"
    angle, zz = accuracies("kernel_svm.py", ["matplotlib"], *flags)
    assert min(angle, zz) > 0.8
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_noisy_classifier(tmp_path):
    needs, plot = ["optax", "matplotlib", "qiskit"], tmp_path / "plot.png"
    clean, noisy, _, retrained = accuracies("noisy_classifier.py", needs, "--plot", plot)
    assert clean > noisy > 0.8
    assert retrained > 0.8
    assert plot.read_bytes().startswith(b"\x89PNG")
