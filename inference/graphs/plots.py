"""Plots of a learned graph. Each plot's docstring is its caption in the report."""

from collections.abc import Mapping
from typing import Any

import networkx
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator
from scipy import sparse
from scipy.sparse import csgraph

from ..diagnostics.figures import (
    BLUE,
    GREY,
    ORANGE,
    Figure,
    canvas,
    finish,
    label_rows,
    short,
    styled,
)
from .fit import LearnedGraph

NAMED_NODES = 25  # nodes, up to which their names fit on a plot
MAX_SPRING_LAYOUT = 500  # nodes, from which a spring layout takes too long
MAX_VECTOR_MARKS = 2000  # lines or points, beyond which they are drawn as an image, to save space
MAX_CELLS = 200  # on a side of the weight matrix; smaller cells could not be seen
LISTED_EDGES, SHOWN_ROWS = 14, 120  # as many as one plot shows legibly
MAX_SPECTRUM = 3000  # nodes, for a dense eigendecomposition
FIRST_ROWS = 500  # of the signals, which may be too many to read


def _weights(fit: LearnedGraph) -> sparse.coo_array:
    source, target, weight = fit.pairs()
    return sparse.coo_array((weight, (source, target)), shape=fit.laplacian.shape)


def _first_rows(signals: Any) -> np.ndarray:
    return np.asarray(signals[:FIRST_ROWS], dtype=float)


def _layout(fit: LearnedGraph) -> np.ndarray:
    """Place the nodes by their signals' first two principal components, and relax the edges."""
    signals = _first_rows(fit.signals)
    signals = signals - signals.mean(0)
    signals -= signals.mean(1, keepdims=True)
    axes = np.linalg.eigh(signals @ signals.T)[1][:, [-1, -min(2, len(signals))]]
    places = signals.T @ axes
    if len(places) >= MAX_SPRING_LAYOUT:
        return places
    scatter = np.random.default_rng(0).normal(0, 0.01, places.shape)  # parts nodes that coincide
    start = dict(enumerate(places / (np.abs(places).max() or 1) + scatter))
    graph = networkx.from_scipy_sparse_array(_weights(fit) / (_weights(fit).max() or 1))
    relaxed = networkx.spring_layout(graph, pos=start, method="energy", seed=0)
    return np.array(list(relaxed.values()))


def positions(fit: LearnedGraph, coordinates: Any) -> np.ndarray:
    """The (x, y) of each node: the user's, or else a layout."""
    n = len(fit.nodes)
    if coordinates is None:
        return _layout(fit)
    if isinstance(coordinates, pd.DataFrame):
        coordinates = dict(zip(coordinates.index, coordinates.to_numpy(), strict=True))
    if isinstance(coordinates, Mapping):
        if absent := [node for node in fit.nodes if node not in coordinates]:
            raise ValueError(
                f"coordinates has no entry for the node {absent[0]!r}; index it by node"
            )
        coordinates = [coordinates[node] for node in fit.nodes]
    if np.shape(coordinates) != (n, 2) or not np.isfinite(np.asarray(coordinates, float)).all():
        raise ValueError(
            f"coordinates has shape {np.shape(coordinates)}; give a finite x and y for each of "
            f"the {n} nodes, such as the columns ['lon', 'lat']"
        )
    return np.asarray(coordinates, float)


@styled
def network(fit: LearnedGraph, coordinates: Any = None) -> Figure:
    """A line joins nodes whose signals move together, and is heavier the more they do. Any
    coordinates only place the nodes: the graph was learned without them."""
    places, upper, n = positions(fit, coordinates), _weights(fit), len(fit.nodes)
    shape = np.ptp(places[:, 1]) / (np.ptp(places[:, 0]) or 1)
    fig, ax = canvas(3.8 if coordinates is None else float(np.clip(0.7 + 5.2 * shape, 2.6, 4.6)))
    share = upper.data / upper.data.max(initial=0)
    lines = LineCollection(
        list(np.stack([places[upper.row], places[upper.col]], 1)),
        linewidths=(0.3 + 2.2 * share) * min(1, (150 / n) ** 0.3),
        color=BLUE,
        alpha=0.6,
        rasterized=upper.nnz > MAX_VECTOR_MARKS,
    )
    ax.add_collection(lines)
    ax.plot([], [], color=BLUE, label=f"{upper.nnz:,} edges, by weight")
    size = float(np.clip(36 / np.sqrt(n), 0.6, 6))
    ax.plot(
        *places.T,
        "o",
        color="#1d2733",
        ms=size,
        mew=0,
        rasterized=n > MAX_VECTOR_MARKS,
        label=f"{n:,} nodes",
    )
    for node, place in zip(fit.nodes, places, strict=True) if n <= NAMED_NODES else ():
        ax.annotate(
            short(node, 16), place, (0, 5), textcoords="offset points", ha="center", size=7.5
        )
    ax.margins(0.12 if n <= NAMED_NODES else 0.02)
    ax.set_axis_off()
    return finish(fig, ax)


@styled
def weights(fit: LearnedGraph) -> Figure:
    """The weight of every pair, with the nodes ordered to bring neighbours together. Blocks on
    the diagonal are clusters, and white is no edge."""
    n, upper = len(fit.nodes), _weights(fit)
    order = csgraph.reverse_cuthill_mckee(sparse.csr_matrix(upper + upper.T), symmetric_mode=True)
    cells = min(n, MAX_CELLS)
    cell = np.argsort(order) * cells // n
    image = np.zeros((cells, cells))
    np.maximum.at(image, (cell[upper.row], cell[upper.col]), upper.data)
    fig, ax = canvas(3.8)
    shown = ax.imshow(
        np.ma.masked_equal(np.maximum(image, image.T), 0),
        cmap="Blues",
        norm=PowerNorm(0.5, 0, image.max() or 1),
        extent=(-0.5, n - 0.5, n - 0.5, -0.5),
        interpolation="nearest",
    )
    fig.colorbar(shown, label="weight", shrink=0.7)
    if n <= NAMED_NODES:
        names = [short(fit.nodes[i], 12) for i in order]
        ax.set_xticks(range(n), names, rotation=90, size=7.5)
        ax.set_yticks(range(n), names, size=7.5)
    else:
        ax.set(xlabel="node, reordered", ylabel="node, reordered")
    ax.spines[:].set_visible(True)
    return fig


@styled
def edges(fit: LearnedGraph) -> Figure:
    """An edge's stability is the share of random halves of the rows in which it is found again:
    trust those near 1. Without stabilities, the heaviest edges are shown."""
    table = fit.edges
    if "stability" in table:
        fig, ax = canvas()
        label = f"{len(table):,} edges"
        ax.plot(
            table["weight"],
            table["stability"],
            ".",
            color=BLUE,
            alpha=0.5,
            label=label,
            rasterized=len(table) > MAX_VECTOR_MARKS,
        )
        ax.axhline(0.5, color=GREY, linestyle="--", linewidth=1, label="as often absent as present")
        ax.set(xlabel="weight", ylabel="stability", ylim=(-0.03, 1.03))
        return finish(fig, ax)
    table = table[:LISTED_EDGES]
    fig, ax = canvas(1.1 + 0.2 * max(len(table), 1))
    ax.barh(range(len(table)), table["weight"], color=BLUE, height=0.6, label="weight")
    pairs = zip(table["source"], table["target"], strict=True)
    label_rows(ax, [f"{short(a, 14)} – {short(b, 14)}" for a, b in pairs] or ["no edges"], 31)
    return finish(fig, ax)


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
        power = np.var(signals @ vectors, axis=0)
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
