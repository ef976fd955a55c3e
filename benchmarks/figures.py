"""Writes the manual's tables and charts from benchmarks/results: python -m benchmarks.figures

A page marks a region with `<!--name-->` and `<!--/name-->`, each on a line of its own. The function
of that name below gives the region's text.
"""

import json
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from qdp_jax._circuits.gates import GATES

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/circuits.md"]
REGIONS: dict[str, Callable[[], str]] = {}
Row = dict[str, Any]
# A key of the rows, or a function of a row.
Column = str | Callable[[Row], Any]


def report(suite: str) -> dict[str, Any]:
    return json.loads((ROOT / f"benchmarks/results/{suite}.json").read_text("utf-8"))


def rows(suite: str, **patterns: Any) -> list[Row]:
    """The suite's rows whose values match these regular expressions in full."""
    found = [
        row | {"suites": [suite]}
        for row in report(suite)["rows"]
        if all(re.fullmatch(str(pattern), str(row.get(key))) for key, pattern in patterns.items())
    ]
    if not found:
        raise LookupError(f"The results of {suite} have no row with {patterns}.")
    return found


def one(suite: str, **patterns: Any) -> Row:
    return rows(suite, **patterns)[0]


def joined(left: list[Row], right: list[Row], *keys: str) -> list[Row]:
    """Adds to each row of `left` the further values of the row of `right` with the same keys."""
    others = {tuple(row[key] for key in keys): row for row in right}
    suites = left[0]["suites"] + right[0]["suites"]
    return [
        others.get(tuple(row[key] for key in keys), {}) | row | {"suites": suites} for row in left
    ]


def machine(suite: str) -> str:
    entry = report(suite)["machine"]
    cores = f"{entry['cpu_cores']} CPU cores"
    parts = [cores if entry["device"] == "cpu" else entry["device"], f"JAX {entry['jax']}"]
    if entry.get("triton"):
        parts.append(f"Triton {entry['triton']}")
    return ", ".join(parts)


def caption(suites: list[str]) -> str:
    names: dict[str, list[str]] = {}
    for suite in dict.fromkeys(suites):
        names.setdefault(machine(suite), []).append(f"`{suite.removesuffix('_cpu')}`")
    return "*" + " ".join(f"{', '.join(each)}: {on}." for on, each in names.items()) + "*"


def cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}"


def markdown(lines: list[list[Any]]) -> str:
    head, *body = [f"| {' | '.join(map(cell, line))} |" for line in lines]
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def table(found: list[Row], columns: Mapping[str, Column]) -> str:
    """A line for each row, under the keys of `columns`, and a caption that names the sources."""
    for column in columns.values():
        if isinstance(column, str) and not any(column in row for row in found):
            raise LookupError(f"The results of {found[0]['suites']} have no {column!r}.")
    lines = [[c(row) if callable(c) else row.get(c) for c in columns.values()] for row in found]
    suites = [suite for row in found for suite in row["suites"]]
    return f"{markdown([list(columns), *lines])}\n\n{caption(suites)}"


def region(function: Callable[[], str]) -> Callable[[], str]:
    REGIONS[function.__name__] = function
    return function


def size(row: Row) -> str:
    return f"{row['qubits']} × {row['rows']:,}"


def code(key: str) -> Column:
    return lambda row: f"`{row[key]}`"


def place(row: Row) -> str:
    return "CPU" if report(row["suites"][0])["machine"]["device"] == "cpu" else "GPU"


SIZE: dict[str, Column] = {"Qubits × rows": size}
PLACE: dict[str, Column] = {"On": place}
ENCODING = {"Encoding": code("encoding")}
BESIDE_PLAIN = {"qdp_jax": "ms", "Plain JAX": "plain JAX, ms"}


@region
def headline() -> str:
    sides = [f"{on}: {side}" for on in ("GPU", "CPU") for side in ("qdp_jax", "plain JAX")]
    lines = [["Milliseconds for", "Rows, GPU / CPU", *sides]]
    for qubits in 8, 12, 16:
        gpu = one("circuits", job="step, complex64", qubits=qubits)
        cpu = one("cpu_engine", job="step", qubits=qubits)
        times = [row[key] for row in (gpu, cpu) for key in ("ms", "plain JAX, ms")]
        lines.append([f"Training step, {qubits} qubits", f"{gpu['rows']} / {cpu['rows']}", *times])
    suites = ["encoders", "encoders_cpu"]
    for name in "angle", "iqp":
        both = [one(suite, encoding=name, dtype="complex64", qubits=16) for suite in suites]
        times = [row[key] for row in both for key in ("ms", "plain ms")]
        lines.append([f"`{name}` states, 16 qubits", "2,048 / 256", *times])
    return f"{markdown(lines)}\n\n{caption(['circuits', 'cpu_engine', *suites])}"


@region
def switches() -> str:
    gains = [row["times as fast"] for row in rows("programs_cpu")]
    fit = one("qiskit_programs_cpu", program="VQC.*")["speed-up"]
    return (
        f"On a CPU, whole PennyLane programs then run {min(gains):.1f} to {max(gains):.1f} times "
        f"as fast as on its own best device, and `VQC` fits\n{fit:.1f} times as fast. "
        "[Performance](docs/performance.md#pennylane) has a GPU's figures."
    )


@region
def gates() -> str:
    kinds: dict[tuple[int, int], list[str]] = {}
    for gate in GATES.values():
        kinds.setdefault((gate.wires, gate.angles), []).append(f"`{gate.name}`")
    lines = [[", ".join(names), *counts] for counts, names in sorted(kinds.items())]
    return markdown([["Methods", "Wires", "Angles"], *lines])


@region
def gpu_steps() -> str:
    steps = sorted(rows("circuits", job="step, complex64"), key=lambda row: row["qubits"])
    wide = [
        row | {"wide": row["ms"], "wide plain": row["plain JAX, ms"]}
        for row in rows("circuits", job="step, complex128")
    ]
    columns = {
        "Times as fast": "times as fast",
        "Temporaries": "temporaries",
        "qdp_jax, complex128": "wide",
        "Plain JAX, complex128": "wide plain",
    }
    return table(joined(steps, wide, "qubits", "rows"), SIZE | BESIDE_PLAIN | columns)


@region
def gpu_peers() -> str:
    columns = {"TensorCircuit-NG": "TensorCircuit-NG, ms", "triton-qml": "triton-qml, ms"}
    return table(rows("circuit_peers"), SIZE | columns)


@region
def custatevec() -> str:
    return table(rows("custatevec"), SIZE | {"qdp_jax": "ms", "cuStateVec": "cuStateVec, ms"})


@region
def cpu_steps() -> str:
    steps = rows("cpu_engine", job="step", qubits="4|8|12|16|20")
    peers = rows("cpu_peers", dtype="complex128")
    columns = {
        "qdp_jax, complex128": "complex128, ms",
        "`lightning.qubit`": "lightning.qubit, ms",
        "Qulacs": "Qulacs, ms",
        "Scaluq": "Scaluq, ms",
    }
    return table(joined(steps, peers, "qubits", "rows"), SIZE | BESIDE_PLAIN | columns)


@region
def other_gates() -> str:
    found = rows("circuit_shapes") + rows("circuit_shapes_cpu")
    for suite in "any_gate", "any_gate_cpu":
        found += [
            row | {"circuit": "matrices", "plain JAX, ms": row["the other, ms"]}
            for row in rows(suite, job="33 two-qubit matrices")
        ]
    found.sort(key=place, reverse=True)
    return table(found, PLACE | {"Circuit": "circuit"} | SIZE | BESIDE_PLAIN)


@region
def noise() -> str:
    found = [row for row in rows("noise") + rows("noise_cpu") if "times as long" in row]
    columns = {"Trajectories": "trajectories", "qdp_jax": "ms", "Times as long": "times as long"}
    return table(found, PLACE | SIZE | columns)


@region
def encoders() -> str:
    names = "amplitude|angle|basis|phase|iqp_z|iqp"
    gpu = rows("encoders", encoding=names, dtype="complex64", qubits=16)
    cpu = [
        row | {"cpu": row["ms"], "cpu plain": row["plain ms"]}
        for row in rows("encoders_cpu", qubits=16)
    ]
    columns = {
        "GPU: qdp_jax": "ms",
        "GPU: plain JAX": "plain ms",
        "GPU: Mahout": "Mahout ms",
        "CPU: qdp_jax": "cpu",
        "CPU: plain JAX": "cpu plain",
    }
    return table(joined(gpu, cpu, "encoding"), ENCODING | columns)


@region
def floor() -> str:
    sizes = [4, 8, 12, 14, 16, 20, 22, 24]
    found = rows("encoders", encoding=r"(?!phase|iqp_z)\w+", dtype="complex64")
    found += rows("encoders", encoding="iqp", dtype="complex128")
    ratios: dict[str, dict[int, float]] = {}
    for row in found:
        name = f"`{row['encoding']}`" + (", complex128" if row["dtype"] == "complex128" else "")
        ratios.setdefault(name, {})[row["qubits"]] = row["ms"] / row["floor ms"]
    lines = [[name, *map(by_size.get, sizes)] for name, by_size in ratios.items()]
    return f"{markdown([['Qubits', *sizes], *lines])}\n\n{caption(['encoders'])}"


@region
def gradients() -> str:
    columns = {"qdp_jax": "ms", "Plain JAX": "plain ms"}
    return table(rows("gradients", qubits=16), ENCODING | columns)


@region
def first_calls() -> str:
    columns = {
        "Job": "encoding",
        "Qubits": "qubits",
        "First process, s": "first process s",
        "Later process, s": "second process s",
        "With JAX's cache too, s": "with JAX's cache s",
    }
    return table(rows("first_calls"), columns)


@region
def fidelity() -> str:
    columns = {
        "Matrix": "job",
        "`y=None`": "symmetric ms",
        "Two sets": "two sets ms",
        "Plain JAX": "plain ms",
    }
    return table(rows("fidelity", job="(angle|iqp|amplitude), 4096.*"), columns)


@region
def zz_kernel() -> str:
    columns = {"Matrix": "job", "qdp_jax": "symmetric ms", "Qiskit": "Qiskit ms"}
    return table(rows("fidelity_cpu"), columns)


@region
def uploads() -> str:
    # Left out: memory, and the small inputs that set the threshold of the direct path.
    found = [row for row in rows("upload", job="(?!.*by the handler).*") if "peer" in row]
    found += rows("data_path", job=".*in bursts.*")
    columns = {"Job": "job", "qdp_jax": "ms", "Plain JAX": "plain JAX ms", "Peer": "peer"}
    return table(found, columns | {"Its time": "peer ms"})


@region
def files() -> str:
    loaders = {row["job"]: row["ms"] for row in rows("files", job=r"\w+, Loader")}
    columns: dict[str, Column] = {
        "File": lambda row: row["job"].removesuffix(", encode"),
        "`encode`": "ms",
        "`Loader`": lambda row: loaders[row["job"].replace("encode", "Loader")],
        "Mahout's fastest route": lambda row: row["ms"] * row["Mahout's best / ours"],
    }
    return table(rows("files", job=r"\w+, encode"), columns)


@region
def pennylane_step() -> str:
    return table(best_of_each_device(), {"Device": code("device"), "Step": "ms"})


@region
def pennylane_programs() -> str:
    devices = "qdp_jax.qubit", "default.qubit", "lightning.qubit"
    columns = {f"`{device}`, s": f"{device}, s" for device in devices}
    return table(rows("programs_cpu"), {"Program": code("program")} | columns)


@region
def presets() -> str:
    columns = {"qdp_jax": "qdp_jax ms", "PennyLane": "pennylane ms"}
    return table(rows("presets", dtype="complex64"), {"Preset": code("preset")} | SIZE | columns)


@region
def qiskit_programs() -> str:
    columns = {"Fit": "program", "qdp_jax, s": "qdp_jax s", "Qiskit, s": "Qiskit s"}
    return table(rows("qiskit_programs_cpu"), columns)


@region
def torch_steps() -> str:
    return table(rows("torch_steps"), {"Route": "step", "Step": "ms"})


@region
def drop_in() -> str:
    large = [
        row | {"large": row["qdp_jax ms"], "large Mahout": row["mahout ms"]}
        for row in rows("drop_in", rows=2048)
    ]
    columns = {
        "qdp_jax, 64 rows": "qdp_jax ms",
        "Mahout, 64 rows": "mahout ms",
        "qdp_jax, 2,048 rows": "large",
        "Mahout, 2,048 rows": "large Mahout",
    }
    return table(joined(rows("drop_in", rows=64), large, "encoding"), ENCODING | columns)


def best_of_each_device() -> list[Row]:
    return [
        min(rows("pennylane_device", device=device), key=lambda row: row["ms"])
        for device in ("qdp_jax.qubit", "default.qubit")
    ]


def rewritten(text: str) -> str:
    def filled(marked: re.Match[str]) -> str:
        name = marked[1]
        return f"<!--{name}-->\n\n{REGIONS[name]()}\n\n<!--/{name}-->"

    return re.sub(r"<!--(\w+)-->.*?<!--/\1-->", filled, text, flags=re.S)


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
    # Only the charts need Matplotlib.
    from benchmarks import chart

    chart.main()


if __name__ == "__main__":
    main()
