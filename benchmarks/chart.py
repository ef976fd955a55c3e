"""Draws the manual's charts from benchmarks/results: python -m benchmarks.chart"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import ROOT, Row, report

COLOURS = {"qdp_jax": "#1f6feb", "plain JAX": "#8b949e", "Mahout QDP": "#d29922"}
ENCODER_QUBITS = 16


def results(suite: str) -> tuple[list[Row], str]:
    """The rows, and the device that they were measured on."""
    found = report(suite)
    return found["rows"], found["machine"]["device"]


def bar_chart(rows: list[Row], names: list[str], columns: list[str], title: str) -> Axes:
    """A group of bars for each row, with a bar for each of `columns`, in the order of `COLOURS`."""
    axes = Figure(figsize=(9, 3.4), layout="constrained").subplots()
    width = 0.8 / len(columns)
    for number, (column, (label, colour)) in enumerate(zip(columns, COLOURS.items(), strict=False)):
        times = [row[column] for row in rows]
        places = np.arange(len(rows)) + width * (number + 0.5) - 0.4
        bars = axes.bar(places, times, 0.92 * width, label=label, color=colour)
        axes.bar_label(bars, [f"{t:.0f}" if t >= 10 else f"{t:#.2g}" for t in times], fontsize=8)
    times = [row[column] for row in rows for column in columns]
    axes.set_xticks(range(len(rows)), names, fontsize=9)
    axes.set(yscale="log", ylim=(min(times) / 3, 2 * max(times)), title=title)
    axes.margins(x=0.01)
    axes.set_ylabel("ms, log scale (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Axes, name: str) -> None:
    axes.legend(ncols=2, frameon=False, loc="upper left")
    axes.figure.savefig(ROOT / f"docs/images/{name}.png", dpi=130)


def training_step() -> None:
    rows, device = results("circuits")
    rows = [row for row in rows if row["job"] == "step, complex64" and "plain JAX, ms" in row]
    rows.sort(key=lambda row: row["qubits"])
    names = [
        f"{row['qubits']} qubits\nbatch {row['rows']:,}\n{row['times as fast']:.1f}× as fast"
        for row in rows
    ]
    title = f"One training step of a 10-layer circuit, on an {device}"
    save(bar_chart(rows, names, ["ms", "plain JAX, ms"], title), "training_step")


def encoders() -> None:
    rows, device = results("encoders")
    rows = [
        row
        for row in rows
        if row.get("qubits") == ENCODER_QUBITS and row["dtype"] == "complex64" and row["plain ms"]
    ]
    names, places = [row["encoding"] for row in rows], np.arange(len(rows))
    title = f"1 GiB of {ENCODER_QUBITS}-qubit states on an {device}"
    axes = bar_chart(rows, names, ["ms", "plain ms", "Mahout ms"], title)
    floors = [row["floor ms"] for row in rows]
    axes.hlines(floors, places - 0.42, places + 0.42, "black", "dotted", label="memory floor")
    save(axes, "encoders")


def main() -> None:
    training_step()
    encoders()


if __name__ == "__main__":
    main()
