"""Writing as many names beside the nodes of a network plot as fit."""

import unicodedata
import warnings
from functools import cache

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.textpath import text_to_path

from ppl_models.signals import Nodes

from ..diagnostics.figures import Figure, short

# All lengths are in points.
NAME_LENGTH = 18  # characters, which is a quarter of the figure's width
LARGE_TEXT, SMALL_TEXT = 7.5, 6.0  # the second is the least that can be read in the report
FEW_NODES = 24  # up to which there is room for the large text
PADDING = np.array([1.5, 1.0])  # around a name, so that two do not read as one
CELL = 4.0  # of the nodes in a square of this side, only the first is tried, to save time
# The directions from a node to its name, best first, and the alignment that each one needs.
SIDES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)])
ALIGNMENT = {0: "center", 1: "left", -1: "right"}


@cache
def _character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.0
    font = FontProperties(family=["DejaVu Sans"], size=100)
    with warnings.catch_warnings(action="ignore"):  # the browser draws glyphs that the font lacks
        return text_to_path.get_text_width_height_descent(character, font, False)[0] / 100


def text_width(text: str, size: float) -> float:
    """The width of a line in DejaVu Sans, which is wider than the fonts that browsers put in."""
    return size * sum(map(_character_width, text))


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """How many of the others each box meets. A box is left, bottom, right, top."""
    meets = (boxes[:, None, :2] < others[:, 2:]) & (boxes[:, None, 2:] > others[:, :2])
    return meets.all(2).sum(1)


def write_names(
    fig: Figure, ax: Axes, nodes: Nodes, places: np.ndarray, order: np.ndarray, dot: float
) -> None:
    """Name the nodes in the given order, and skip each one that has no room left.

    A name stays within the axes, and off earlier names and their nodes. It takes the side on which
    it hides the fewest dots, whose diameter is `dot`. The figure's layout is final afterwards.
    """
    with warnings.catch_warnings(action="ignore"):  # of missing glyphs in the legend
        ConstrainedLayoutEngine().execute(fig)
    fig.set_layout_engine("none")
    ax.autoscale_view()
    size = LARGE_TEXT if len(nodes) <= FEW_NODES else SMALL_TEXT
    points = ax.transData.transform(places) * 72 / fig.dpi
    frame = ax.bbox.get_points() * 72 / fig.dpi
    order = order[np.sort(np.unique(points[order] // CELL, axis=0, return_index=True)[1])]
    dots = np.hstack([points[order] - dot / 2, points[order] + dot / 2])
    steps = SIDES / np.linalg.norm(SIDES, axis=1, keepdims=True) * dot / 2
    taken = np.empty((0, 4))
    for node, own in zip(order, dots, strict=True):
        name = short(nodes[node], NAME_LENGTH)
        half = np.array([text_width(name, size), size]) / 2 + PADDING
        centres = points[node] + steps + SIDES * half
        boxes = np.hstack([centres - half, centres + half])
        inside = ((boxes[:, :2] >= frame[0]) & (boxes[:, 2:] <= frame[1])).all(1)
        free = np.flatnonzero(inside & (_overlaps(boxes, taken) == 0))
        if not len(free):
            continue
        side = free[_overlaps(boxes[free], dots[(dots != own).any(1)]).argmin()]
        taken = np.vstack([taken, boxes[side], own])
        ax.annotate(
            name,
            places[node],
            steps[side] + SIDES[side] * [PADDING[0], half[1]],
            textcoords="offset points",
            ha=ALIGNMENT[SIDES[side, 0]],
            va="center",
            size=size,
            bbox={"boxstyle": "square,pad=0", "fc": "white", "ec": "none", "alpha": 0.6},
        )
