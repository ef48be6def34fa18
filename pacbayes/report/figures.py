"""The look that all figures share, and the writing of a figure and of its numbers."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pacbayes.support.files import csv_text, whole_file, write_file

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
BLUE, ORANGE, GREEN, RED, PURPLE = PALETTE[:5]
GREY = "#666666"


def new_figure(
    *, rows: int = 1, columns: int = 1, panel_size: tuple[float, float] = (5.4, 4.2)
) -> tuple[Figure, list[Axes]]:
    """A figure and its panels in reading order. It needs no display and no global state."""
    width, height = panel_size
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.set_prop_cycle(color=PALETTE)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#E6E6E6", linewidth=0.8)
        panel.set_axisbelow(True)
    return figure, panels


def literal(text: object, *, width: int = 32) -> str:
    """A user's text as a label: on one line, cut to its end, and never read as mathematics."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    return (line if len(line) <= width else "…" + line[1 - width :]).replace("$", r"\$")


def svg_text(figure: Figure) -> str:
    """An ``<svg>`` element for a page. Its text stays text, which matplotlib escapes."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws it, with its own fonts.
        figure.savefig(text, format="svg", metadata=no_metadata)
    document = text.getvalue()
    return document[document.index("<svg") :]


def save_figure(figure: Figure, path: Path) -> None:
    with whole_file(path) as scratch:
        figure.savefig(scratch, dpi=120)


def save_table(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """Write a CSV file whose columns are the keys of the first row."""
    write_file(path, csv_text(list(rows[0]), ([row.get(key) for key in rows[0]] for row in rows)))
