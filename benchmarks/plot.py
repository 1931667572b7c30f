"""Draws the medians that `allreduce --json FILE` wrote: plot.py FILE docs/speed.png"""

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

tables = json.loads(Path(sys.argv[1]).read_text())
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
figure.tight_layout()
figure.savefig(sys.argv[2], dpi=110)
