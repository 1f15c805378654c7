"""The look that all plots share, and their way into a page."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from threading import RLock
from typing import Any

import matplotlib.style
from matplotlib import figure, font_manager
from matplotlib.axes import Axes

BLUE, ORANGE, GREY, BAND, RED = "#1f63b5", "#e0821f", "#66707c", "#dbe7f6", "#c2352b"
GREEN, PURPLE = "#2d9566", "#9254b8"
TAILS = (0.002, 0.998)  # the quantiles at which a histogram ends, so that no outlier squeezes it
WIDTH = 4.6  # inches: one column of the report, and legible on a phone
_WIDE_FONTS = {"Noto Sans CJK JP", "Hiragino Sans", "Arial Unicode MS", "Microsoft YaHei"}
_STYLE = {
    "font.family": [
        "DejaVu Sans",
        *sorted(_WIDE_FONTS & set(font_manager.get_font_names())),
        "sans-serif",
    ],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 6),
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.4,
    "svg.fonttype": "none",  # text stays text, in any script that the reader's browser has
    "svg.hashsalt": "numpyro-exact",
    "text.parse_math": False,
}
_DRAWING = RLock()  # matplotlib's settings are shared by all threads


class Figure(figure.Figure):
    """A matplotlib figure that is not registered with pyplot, and shows itself in a notebook."""

    def _repr_html_(self) -> str:
        return to_svg(self)


@contextmanager
def _style() -> Iterator[None]:
    with _DRAWING, matplotlib.style.context(["default", _STYLE]):
        yield


def styled[**P, T](draw: Callable[P, T]) -> Callable[P, T]:
    """Draw in the project's style, and put the user's own back."""

    @wraps(draw)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with _style():
            return draw(*args, **kwargs)

    return wrapped


def canvas(
    height: float = 3.2, rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Figure, Any]:
    fig = Figure((WIDTH, height), layout="constrained")
    return fig, fig.subplots(rows, columns, **options)


def panels(names: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A small titled panel for each name, two to a row."""
    columns = min(len(names), 2)
    rows = -(-len(names) // columns)
    fig, grid = canvas(0.7 + 1.25 * rows, rows, columns, squeeze=False)
    for ax in grid.flat[len(names) :]:
        ax.remove()
    for ax, name in zip(grid.flat, names, strict=False):
        ax.set_title(short(name, 48 // columns))
    return fig, list(grid.flat[: len(names)])


def label_rows(ax: Axes, names: Sequence[object], width: int = 24) -> None:
    """Name the rows 0, 1, … from the top."""
    ax.set_yticks(range(len(names)), [short(name, width) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def finish(fig: Figure, ax: Axes, columns: int = 3) -> Figure:
    """Put the legend of one panel above the whole figure."""
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=columns)
    return fig


def short(name: object, width: int = 24) -> str:
    """One line of text, with the middle of a long one left out."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def to_svg(fig: Figure) -> str:
    out = io.StringIO()
    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        fig.savefig(out, format="svg", dpi=170, metadata=blank)
    return out.getvalue()[out.getvalue().index("<svg") :]
