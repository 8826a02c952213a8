"""Accuracy against bytes."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from fedfrag.reports.comparison import OURS, Method

_DEEPEST = 0.25  # below the best accuracy; a lower axis would squeeze the part that matters


def accuracy_against_bytes(methods: Mapping[str, Method], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    best = max(method.best_accuracy for method in methods.values())
    floor = min([best - 0.05] + [m.accuracy - 0.04 for m in methods.values() if m.accuracy > best - _DEEPEST])
    markers = cycle("osD^vP")
    for number, (name, method) in enumerate(methods.items()):
        spent, accuracy = np.transpose(method.curve)
        colour, below = f"C{number}", ", off the scale" * (method.best_accuracy < floor)
        label = f"{name} ({method.accuracy:.1%}{below})".replace("$", r"\$")
        if not method.bytes:
            axes.axhline(method.accuracy, color=colour, linestyle="--", linewidth=1, label=label)
        elif len(spent) > 1:
            axes.plot(spent, accuracy, ".-", color=colour, markersize=4, linewidth=1.2, label=label)
        elif name in OURS:
            axes.plot(spent, accuracy, "*", color=colour, markersize=15, label=label, zorder=3)
            axes.axhline(method.accuracy, color=colour, linestyle=":", linewidth=1)
        else:
            axes.plot(spent, accuracy, next(markers), color=colour, label=label)
    axes.set(xscale="log", ylim=(max(0, floor), best + 0.02), ylabel="Test accuracy")
    axes.set_xlabel("Bytes, both ways, over all clients")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)
