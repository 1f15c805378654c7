"""Plots of a learned graph. Each plot's docstring is its caption in the report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import sparse

from ..diagnostics.figures import (
    BLUE,
    GREY,
    ORANGE,
    WIDTH,
    Figure,
    canvas,
    finish,
    label_rows,
    short,
    styled,
)
from .fit import LearnedGraph
from .layout import cluster_order, page_layout
from .node_names import FEW_NODES, LARGE_TEXT, NAME_LENGTH, SMALL_TEXT, text_width, write_names
from .node_values import Colouring, aligned_coordinates, aligned_labels, colouring

NAMED_ROWS, NAMED_COLUMNS = 85, 35  # of the weight matrix: a page's height, and a figure's width
ROW_HEIGHT = 6.5  # points, for the smallest names that can be read
MAX_VECTOR_MARKS = 2000  # lines or points, beyond which they are drawn as an image, to save space
MAX_CELLS = 200  # on a side of the weight matrix; smaller cells could not be seen
LISTED_EDGES, SHOWN_ROWS = 14, 120  # as many as one plot shows legibly
MAX_SPECTRUM = 3000  # nodes, for a dense eigendecomposition
FIRST_ROWS = 500  # of the signals, which may be too many to read
LEGEND_HANDLE = 3.4 * LARGE_TEXT  # points that an entry's mark and the gaps around it take
INK = "#1d2733"  # of nodes without labels
# The shades of a positive and of a negative edge start from a tint, since white is no edge.
SHADES = {1: ["#d3e2f5", BLUE, "#0b2a52"], -1: ["#fbe0bf", ORANGE, "#8a4200"]}


def _weights(fit: LearnedGraph) -> sparse.csr_array:
    source, target, weight = fit.pairs()
    upper = sparse.csr_array((weight, (source, target)), shape=fit.laplacian.shape)
    return upper + upper.T


def _first_rows(signals: Any) -> np.ndarray:
    return np.asarray(signals[:FIRST_ROWS], dtype=float)


def _dot(colour: str, label: str) -> Line2D:
    return Line2D([], [], marker="o", linestyle="", color=colour, mew=0, label=label)


def _legend_columns(texts: list[str]) -> int:
    """The most columns in which a legend fits the figure's width."""
    widths = [text_width(text, LARGE_TEXT) + LEGEND_HANDLE for text in texts]
    for columns in range(len(texts), 1, -1):
        if sum(map(max, np.array_split(widths, columns))) <= 72 * WIDTH:
            return columns
    return 1


def _add_key(fig: Figure, ax: Axes, entries: list[Artist], key: Colouring | None) -> None:
    """Put the entries and the labels' colours above the plot, and grow the figure to hold them."""
    if key is not None:
        entries = entries + [_dot(colour, text) for text, colour in key.legend]
        if key.scale is not None:
            fig.colorbar(key.scale, ax=ax, location="top", label="label", shrink=0.6, aspect=30)
            fig.set_figheight(fig.get_figheight() + 0.6)
    if entries:
        texts = [str(entry.get_label()) for entry in entries]
        columns = _legend_columns(texts)
        fig.legend(entries, texts, loc="outside upper center", ncols=columns, fontsize=LARGE_TEXT)
        fig.set_figheight(fig.get_figheight() + 0.16 * -(-len(entries) // columns))


@styled
def network(fit: LearnedGraph, coordinates: Any = None, labels: Any = None) -> Figure:
    """A line joins nodes whose signals move together, or oppositely if it is negative, and is
    heavier the more they do. Names are written where they fit, best-connected nodes first. Any
    coordinates or labels only place and colour the nodes: the graph was learned without them."""
    n, matrix, (source, target, weight) = len(fit.nodes), _weights(fit), fit.pairs()
    key = None if labels is None else colouring(aligned_labels(fit.nodes, labels))
    if coordinates is None:
        places = page_layout(matrix, _first_rows(fit.signals) / fit.node_scales)
        height = float(np.clip(1.8 + 0.1 * n, 2.6, 4.8))
    else:
        places = aligned_coordinates(fit.nodes, coordinates)
        shape = np.ptp(places[:, 1]) / (np.ptp(places[:, 0]) or 1)
        height = float(np.clip(0.5 + 5.2 * shape, 2.4, 4.6))
    fig, ax = canvas(height)
    negative = fit.signs() < 0
    colour = BLUE if key is None else GREY  # leaves the hues to the labels
    lines = LineCollection(
        list(np.stack([places[source], places[target]], 1)),
        linewidths=(0.3 + 2.2 * weight / weight.max(initial=0)) * min(1, (60 / n) ** 0.3),
        colors=np.where(negative, ORANGE, colour),
        alpha=0.6,
        zorder=0,
        rasterized=len(weight) > MAX_VECTOR_MARKS,
    )
    ax.add_collection(lines)
    dot = float(np.clip((36 if key is None else 64) / np.sqrt(n), 0.6, 6))
    colours = INK if key is None else key.colours
    ax.scatter(*places.T, dot**2, color=colours, linewidths=0, rasterized=n > MAX_VECTOR_MARKS)
    ax.margins(0.08, 0.05)  # for the names of the outermost nodes
    ax.set_axis_off()
    count = f"{len(weight):,} edge{'s' * (len(weight) != 1)}, by weight"
    entries: list[Artist] = [
        Line2D([], [], color=colour, label=count if len(weight) else "no edges")
    ]
    if negative.any():
        entries.append(Line2D([], [], color=ORANGE, label=f"{negative.sum():,} of them negative"))
    _add_key(fig, ax, [*entries, _dot(INK, f"{n:,} nodes")] if key is None else entries, key)
    best_connected = np.lexsort([-matrix.sum(1), -np.diff(matrix.indptr)])
    write_names(fig, ax, fit.nodes, places, best_connected, dot)
    return fig


@styled
def weights(fit: LearnedGraph, labels: Any = None) -> Figure:
    """The weight of every pair, with the nodes ordered by clustering the graph. Blocks on the
    diagonal are clusters, and white is no edge. Any labels colour the strip at the side, and
    play no part in the order."""
    n, (source, target, weight) = len(fit.nodes), fit.pairs()
    key = None if labels is None else colouring(aligned_labels(fit.nodes, labels))
    order = cluster_order(_weights(fit))
    cells = min(n, MAX_CELLS)
    cell = np.argsort(order) * cells // n
    fig, ax = canvas(max(4.6, 0.9 + n * ROW_HEIGHT / 72) if n <= NAMED_ROWS else 4.6)
    signs = fit.signs()
    options = {"extent": (-0.5, n - 0.5, n - 0.5, -0.5), "aspect": "auto", "interpolation": "none"}
    norm = PowerNorm(0.5, 0, weight.max(initial=0) or 1)
    for sign, shades in SHADES.items():
        image, chosen = np.zeros((cells, cells)), signs == sign
        np.maximum.at(image, (cell[source[chosen]], cell[target[chosen]]), weight[chosen])
        image = np.ma.masked_equal(np.maximum(image, image.T), 0)
        ax.imshow(image, LinearSegmentedColormap.from_list("", shades), norm, **options)
    if len(weight):
        bar: dict[str, Any] = {"location": "bottom", "shrink": 0.7, "aspect": 30, "pad": 0.02}
        fig.colorbar(ax.images[0], label="weight", ticks=MaxNLocator(3), **bar)
    else:
        ax.text(0.5, 0.5, "no edges", color=GREY, ha="center", transform=ax.transAxes)
    if key is not None:
        strip = ax.inset_axes((-0.045, 0, 0.035, 1))
        strip.imshow(key.colours[order, None], aspect="auto", interpolation="nearest")
        strip.set_axis_off()
    ax.tick_params(axis="y", length=0, pad=3 if key is None else 15)
    ax.spines[:].set_visible(True)
    _name_axes(ax, [fit.nodes[i] for i in order])
    negative: list[Artist] = (
        [Patch(color=ORANGE, label="negative edge")] if (signs < 0).any() else []
    )
    _add_key(fig, ax, negative, key)
    return fig


def _name_axes(ax: Axes, nodes: list[Any]) -> None:
    """Name the rows and the columns of the weight matrix, each if there is room for all."""
    if len(nodes) > NAMED_ROWS:
        ax.set(xlabel="node, reordered", ylabel="node, reordered")
        ax.locator_params(nbins=5)
        return
    names = [short(node, NAME_LENGTH) for node in nodes]
    size = LARGE_TEXT if len(nodes) <= FEW_NODES else SMALL_TEXT
    ax.set_yticks(range(len(names)), names, size=size)
    if len(nodes) <= NAMED_COLUMNS:
        ax.set_xticks(range(len(names)), names, rotation=90, size=size)
    else:
        ax.set(xticks=[], xlabel="the same nodes, in the same order")


@styled
def edges(fit: LearnedGraph) -> Figure:
    """An edge's stability is the share of random halves of the rows in which it is found again:
    trust those near 1. Without stabilities, the heaviest edges are shown."""
    table = fit.edges
    if "stability" in table:
        fig, ax = canvas()
        style = {"alpha": 0.5, "rasterized": len(table) > MAX_VECTOR_MARKS}
        for rows, colour, kind in _by_sign(table):
            label = f"{len(rows):,} {kind}edges"
            ax.plot(rows["weight"], rows["stability"], ".", color=colour, label=label, **style)
        ax.axhline(0.5, color=GREY, linestyle="--", linewidth=1, label="as often absent as present")
        ax.set(xlabel="weight", ylabel="stability", ylim=(-0.03, 1.03))
        return finish(fig, ax, 2)
    table = table[:LISTED_EDGES]
    fig, ax = canvas(1.1 + 0.2 * max(len(table), 1))
    for rows, colour, kind in _by_sign(table):
        ax.barh(rows.index, rows["weight"], color=colour, height=0.6, label=f"{kind}edge")
    pairs = zip(table["source"], table["target"], strict=True)
    label_rows(ax, [f"{short(a, 14)} – {short(b, 14)}" for a, b in pairs] or ["no edges"], 31)
    ax.set(xlabel="weight", xlim=(0, None if len(table) else 1))
    return finish(fig, ax) if (table["sign"] < 0).any() else fig


def _by_sign(table: pd.DataFrame) -> list[tuple[pd.DataFrame, str, str]]:
    """The edges of each sign, with their colour and, if any are negative, a word for the sign."""
    negative = table["sign"] < 0
    if not negative.any():
        return [(table, BLUE, "")]
    groups = [(table[~negative], BLUE, "positive "), (table[negative], ORANGE, "negative ")]
    return [group for group in groups if len(group[0])]


@styled
def objective(fit: LearnedGraph) -> Figure:
    """The objective should fall and level off. If it is still falling, the fit stopped early."""
    fig, ax = canvas(2.6)
    rounds = np.arange(1, len(fit.objective) + 1)
    label = f"objective, less its final value of {fit.objective[-1]:.6g}"
    ax.plot(rounds, fit.objective - fit.objective[-1], ".-", color=BLUE, label=label)
    ax.set(xlabel="round")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(fig, ax)


@styled
def spectrum(fit: LearnedGraph) -> Figure:
    """The Laplacian's eigenvalues are the graph's frequencies, with one zero for each separate
    part. Signals that are smooth on the graph keep their power at the low ones."""
    if len(fit.nodes) > MAX_SPECTRUM:
        raise ValueError(
            f"the spectrum is drawn up to {MAX_SPECTRUM:,} nodes; this has {len(fit.nodes):,}"
        )
    values, vectors = np.linalg.eigh(fit.laplacian.toarray())
    denoised, raw = _first_rows(fit.signals), _first_rows(fit.readings)
    raw = np.where(np.isnan(raw), denoised, raw)
    fig, (top, bottom) = canvas(3.6, 2, sharex=True)
    top.plot(values, color=GREY)
    top.set_ylabel("eigenvalue")
    for signals, colour, name in [(raw, ORANGE, "raw"), (denoised, BLUE, "denoised")]:
        power = np.var(signals / fit.node_scales @ vectors, axis=0)
        bottom.plot(np.log10(np.where(power > 0, power, np.nan)), color=colour, lw=1.1, label=name)
    bottom.set(xlabel="frequency, lowest first", ylabel="log₁₀ power")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(fig, bottom)


@styled
def denoising(fit: LearnedGraph) -> Figure:
    """The first readings of the node that denoising changes most, and of a typical one. The line
    should follow the points without their jitter, and it fills their gaps."""
    denoised, raw = _first_rows(fit.signals)[:SHOWN_ROWS], _first_rows(fit.readings)[:SHOWN_ROWS]
    order = np.argsort(np.nansum((raw - denoised) ** 2, axis=0))
    fig, axes = canvas(3.6, 2, sharex=True)
    for ax, node in zip(axes, order[[-1, len(order) // 2]], strict=True):
        ax.plot(raw[:, node], ".", color=ORANGE, ms=4, label="raw")
        ax.plot(denoised[:, node], color=BLUE, lw=1.1, label="denoised")
        ax.set_title(short(fit.nodes[node], 48))
    axes[1].set_xlabel("row")
    return finish(fig, axes[0])
