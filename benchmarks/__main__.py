"""Runs benchmark suites, and writes a Markdown table and a JSON file for each.

A suite is a module in `benchmarks/suites` whose `run(quick)` yields one dict a table row, and
raises if a timed result is wrong.
"""

import argparse
import importlib
import json
import os
import pathlib
import pkgutil
import platform
import sys
import tempfile
import time
from typing import Any

# Peers allocate GPU memory in the same process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import suites
from qdp_jax.pallas_kernels.backend import installed


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(n)) for n in names] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the set-up")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    arguments = parser.parse_args()
    if unknown := set(arguments.suite) - set(known):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")

    # Compiling is timed too, so no kernel may come from an earlier run.
    kernels = tempfile.TemporaryDirectory()
    os.environ.setdefault("QDP_CACHE_DIR", kernels.name)
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = {
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "jax": jax.__version__,
        "python": platform.python_version(),
    }
    if jax.default_backend() == "gpu":
        machine["triton"] = installed.triton_version()
    for name in arguments.suite or known:
        rows, start = [], time.monotonic()
        for row in importlib.import_module(f"benchmarks.suites.{name}").run(arguments.quick):
            rows.append(row)
            # Written row by row, so that a failure keeps what was measured before it.
            report = json.dumps({"machine": machine, "rows": rows}, indent=1)
            (arguments.out / f"{name}.json").write_text(report + "\n")
            (arguments.out / f"{name}.md").write_text(table(rows))
            cells = ", ".join(cell(value) for value in row.values() if value is not None)
            print(f"[{name}, {time.monotonic() - start:.0f} s] {cells}", file=sys.stderr)
        print(f"{name} on {machine['device']}\n\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
