"""The look that all figures share, and the writing of a figure and of its numbers."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pacbayes.files import whole_file

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
BLUE, ORANGE, GREEN, RED, PURPLE = PALETTE[:5]
GREY = "#666666"


def new_figure(*, rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure and its panels in reading order. It needs no display and no global state."""
    figure = Figure(figsize=(5.4 * columns, 4.2 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.set_prop_cycle(color=PALETTE)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#E6E6E6", linewidth=0.8)
        panel.set_axisbelow(True)
    return figure, panels


def save_figure(figure: Figure, path: Path) -> None:
    with whole_file(path) as scratch:
        figure.savefig(scratch, dpi=120)


def save_table(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """Write a CSV file whose columns are the keys of the first row."""
    with whole_file(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as handle:
        writer = csv.DictWriter(handle, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
