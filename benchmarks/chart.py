"""Draws the README's chart from the encoders' results: python -m benchmarks.chart"""

import json
import pathlib

import matplotlib.pyplot as plt
import numpy as np

ROOT = pathlib.Path(__file__).parents[1]
QUBITS = 16
BARS = {
    "ms": ("qdp_jax", "#1f6feb"),
    "plain ms": ("plain JAX", "#8b949e"),
    "Mahout ms": ("Mahout QDP", "#d29922"),
}


def main() -> None:
    report = json.loads((ROOT / "benchmarks/results/encoders.json").read_text())
    rows = [
        row
        for row in report["rows"]
        if row.get("qubits") == QUBITS and row["dtype"] == "complex64" and row["plain ms"]
    ]
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    places = np.arange(len(rows))
    for offset, (key, (label, colour)) in enumerate(BARS.items(), -1):
        times = [row[key] for row in rows]
        bars = axes.bar(places + 0.27 * offset, times, 0.25, label=label, color=colour)
        axes.bar_label(bars, [f"{time:.2g}" for time in times], fontsize=8)
    floors = [row["floor ms"] for row in rows]
    axes.hlines(floors, places - 0.42, places + 0.42, "black", "dotted", label="memory floor")
    axes.set_xticks(places, [row["encoding"] for row in rows])
    axes.set(yscale="log", ylim=(0.1, 90), ylabel="ms (lower is better)")
    axes.set_title(f"1 GiB of {QUBITS}-qubit states on an {report['machine']['device']}")
    axes.legend(ncols=2, frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/images/encoders.png", dpi=130)


if __name__ == "__main__":
    main()
