"""`help` is enough to use each public name, and its example runs."""

import doctest
import importlib.util
import inspect
import pathlib
import pkgutil
import re

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax import compat

pytestmark = pytest.mark.slow

# In an editable install, `__path__` also holds the root of the checkout.
MODULES = ["qdp_jax"] + [
    f"{package.__name__}.{module.name}"
    for package in (qdp_jax, compat)
    for module in pkgutil.iter_modules([str(pathlib.Path(package.__file__).parent)])
    if not module.name.startswith("_") and module.name not in ("compat", "pallas_kernels")
]
OPTIONAL = {"pennylane", "qiskit", "sklearn", "torch"}
# These subclass another library's classes, which the rest of their module does without.
NOT_IN_ALL = {
    "qdp_jax.compat.pennylane": {"QubitDevice": "pennylane"},
    "qdp_jax.compat.qiskit": {
        "Estimator": "qiskit",
        "Sampler": "qiskit",
        "EstimatorQNN": "qiskit_machine_learning",
        "SamplerQNN": "qiskit_machine_learning",
    },
}


def public_names():
    for name in MODULES:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            yield pytest.param(None, id=name, marks=pytest.mark.skip(reason=str(error)))
            continue
        needs = NOT_IN_ALL.get(name, {})
        present = [key for key, package in needs.items() if importlib.util.find_spec(package)]
        for key in [*module.__all__, *present]:
            if inspect.isfunction(value := getattr(module, key)) or inspect.isclass(value):
                yield pytest.param(value, id=f"{name}.{key}")


each_name = pytest.mark.parametrize("value", list(public_names()))


def methods(kind):
    return [
        method
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and not name.startswith("_")
    ]


@each_name
def test_the_docstring_is_complete(value):
    text = inspect.getdoc(value)
    assert ">>>" in text
    if inspect.isclass(value):
        assert not [method for method in methods(value) if not inspect.getdoc(method)]
        value = value.__init__
        if not inspect.isfunction(value) or not value.__module__.startswith("qdp_jax"):
            return
    elif value.__annotations__["return"] is not None:
        assert "Returns:" in text
    parameters = [
        name
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self" and parameter.kind is not parameter.VAR_KEYWORD
    ]
    assert not [name for name in parameters if not re.search(rf"\b{name}[:`,]", text)]


@each_name
def test_the_examples(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for documented in [value, *(methods(value) if inspect.isclass(value) else [])]:
        text = documented.__doc__ or ""
        for package in OPTIONAL & set(re.findall(r">>> (?:import|from) (\w+)", text)):
            pytest.importorskip(package)
        names = {"qdp_jax": qdp_jax, "jax": jax, "jnp": jax.numpy, "np": np}
        runner.run(doctest.DocTestParser().get_doctest(text, names, documented.__name__, None, 0))
    assert runner.tries
    assert not runner.failures


@each_name
def test_the_reference_has_it(value, request):
    name = request.node.callspec.id
    pages = pathlib.Path(__file__).parents[1].glob("docs/reference/*.md")
    listed = {line for page in pages for line in page.read_text().splitlines()}
    module = name.rpartition(".")[0]
    assert listed & {f"::: {name}", f"::: {module}"}
