"""Draws a benchmark's figures: plot.py speed|memory FILE PICTURE

`allreduce --json FILE` writes the file for speed, and `fitting --parts curves` that for memory.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SHOWN = {
    "graphsync": "#1b6ca8",
    "graphsync, NumPy": "#8fbfe0",
    "flat MPI.Allreduce": "#999999",
    "TensorFlow ring": "#cccccc",
}


def speed(tables: dict) -> plt.Figure:
    figure, rows = plt.subplots(
        1, len(tables), figsize=(5 * len(tables), 3.4), sharey=True, squeeze=False
    )
    for axes, (ranks, table) in zip(rows[0], tables.items()):
        workloads = list(table["Horovod"])
        names = [name for name in SHOWN if name in table]
        for place, name in enumerate(names):
            ratios = [table["Horovod"][workload] / table[name][workload] for workload in workloads]
            offsets = [n + (place - (len(names) - 1) / 2) * 0.2 for n in range(len(workloads))]
            axes.bar(offsets, ratios, 0.2, label=name, color=SHOWN[name])
        axes.axhline(1, color="black", linewidth=0.8, label="Horovod")
        axes.set_xticks(range(len(workloads)), workloads, fontsize=8)
        axes.set_title(f"{ranks} ranks")
    rows[0][0].set_ylabel("speed, in multiples of Horovod's")
    rows[0][0].legend(fontsize=8)
    return figure


def memory(curves: dict) -> plt.Figure:
    figure, axes = plt.subplots(figsize=(6, 3.4))
    for name, points in curves.items():
        axes.plot(*zip(*points), marker="o", label=name.replace("_", " "))
    axes.set_xscale("log", base=2)
    axes.set_xticks([1, 1 / 2, 1 / 4, 1 / 8], ["1", "1/2", "1/4", "1/8"])
    axes.invert_xaxis()
    axes.set_xlabel("memory of a step, against the plain run")
    axes.set_ylabel("time, against the plain run")
    axes.legend(fontsize=8)
    return figure


if __name__ == "__main__":
    kind, source, picture = sys.argv[1:]
    drawn = {"speed": speed, "memory": memory}[kind](json.loads(Path(source).read_text()))
    drawn.tight_layout()
    drawn.savefig(picture, dpi=110)
