"""Runs each page's Python blocks, checks its links and tables, and runs tiny benchmarks."""

import importlib.util
import json
import pathlib
import re
import subprocess
import sys

import pytest

from benchmarks import figures

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {
    "torch",
    "equinox",
    "pennylane",
    "qiskit",
    "qiskit_machine_learning",
    "tensorcircuit",
    "matplotlib",
}


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(code, PAGES)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path):
    for package in OPTIONAL & set(re.findall(r"^(?:import|from) (\w+)", code(page), re.M)):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    subprocess.run([sys.executable, "-c", code(page)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_tables_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert text == figures.rewritten(text), "Run python -m benchmarks.figures"


def test_each_table_is_shown_once():
    shown = re.findall(r"<!--/(\w+)-->", "".join(page.read_text("utf-8") for page in PAGES))
    assert sorted(shown) == sorted(figures.REGIONS)


@pytest.mark.slow
def test_the_demo():
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits.py"], text=True)
    machine, circuit = map(int, re.findall(r"(\d+) of 450", output))
    assert machine == 442
    assert circuit > 410


@pytest.mark.slow
def test_the_benchmarks_run(tmp_path):
    suites = ["encoders", "gradients", "small_batches", "fidelity", "any_gate", "noise"]
    command = [sys.executable, "-m", "benchmarks", *suites, "--quick", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    for suite in suites:
        assert json.loads((tmp_path / f"{suite}.json").read_text())["rows"]
