"""Accuracy against bytes."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedfrag.reports.comparison import OURS, Method
from fedfrag.reports.units import size

_DEEPEST = 0.25


def accuracy_against_bytes(methods: Mapping[str, Method], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    best = max(method.best_accuracy for method in methods.values())
    # The axis reaches down to the end of every curve. A single point far below would squeeze all else.
    shown = [m for name, m in methods.items() if name in OURS or len(m.curve) > 1 or m.accuracy > best - _DEEPEST]
    lowest = min(method.accuracy for method in shown)
    floor = lowest - max(0.06, best - lowest)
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
    axes.xaxis.set_major_formatter(lambda count, _: size(count).replace(".0", ""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)
