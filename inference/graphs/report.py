"""A learned graph in the report, and as a card in a notebook."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csgraph

from ..diagnostics import posterior_plots
from ..diagnostics.check import Check, check_table
from ..diagnostics.criticism import FEWEST_ROWS, Finding, calibration_finding, cross_check_finding
from ..diagnostics.pages import card
from ..diagnostics.report import TABLE_ROWS, Section, answers_from, plot
from ..diagnostics.tables import as_text
from . import plots as graph_plots
from .denoise import denoised, field_of
from .fit import LearnedGraph
from .stability import edge_stability

# The report computes the edges' stability unasked up to these sizes, where that takes seconds,
SMALL_GRAPH, SMALL_DATA = 30, 200_000  # nodes and readings
SPLITS = 10
FEWEST_ROWS_TO_SPLIT = 16  # and only if each half has some rows to learn from.
HIDDEN_READINGS, HIDDEN_NODES = 400, 40  # enough to tell the coverage of intervals to a few percent
MAX_TESTED_NODES = 500  # for hidden readings, since denoising is cubic in the nodes


def graph_sections(
    fit: LearnedGraph, check: Check | None, places: Any, labels: Any
) -> list[Section]:
    """The sections of a graph's report. The nodes' `places` and `labels` may each be None."""
    if fit.stability is None and _is_quick_to_split(fit):
        fit = replace(fit, stability=edge_stability(fit, SPLITS, None, seed=0, progress=False))
    plots, edges, rounds = graph_plots, fit.edges, len(fit.objective)
    solver = Finding("ok", "Solver", f"Converged at round {rounds}.")
    if not fit.converged:
        solver = Finding("caution", "Solver", f"Stopped at round {rounds} without converging.")
    parts = csgraph.connected_components(fit.laplacian, directed=False)[0]
    settings = {"α": fit.alpha, "β": fit.beta, "noise sd": fit.noise_scale}
    given = "".join(f", {name} = {value:.4g}" for name, value in settings.items() if value)
    text = (
        f"{len(fit.nodes):,} nodes and {len(edges):,} edges in {parts:,} connected "
        f"part{'s' * (parts > 1)}, learned by {fit.origin.model.__name__}{given}. An edge "
        "says that two signals move together, or oppositely if its sign is negative, and not that "
        "one drives the other."
    )
    drawn = [
        plot("Network", plots.network, fit, places, labels),
        plot("Weight matrix", plots.weights, fit, labels),
        plot("Edge uncertainty" if "stability" in edges else "Heaviest edges", plots.edges, fit),
        plot("Objective by round", plots.objective, fit),
        plot("Raw against denoised", plots.denoising, fit),
    ]
    if len(fit.nodes) <= plots.MAX_SPECTRUM:
        drawn.append(plot("Spectrum", plots.spectrum, fit))
    heaviest = edges[:TABLE_ROWS].set_axis(range(1, min(len(edges), TABLE_ROWS) + 1))
    sections = [
        Section(
            "", answers=answers_from([cross_check_finding(check), solver], graph_findings(fit))
        ),
        Section("The graph", text, plots=drawn),
        Section("Edges", f"The heaviest {len(heaviest)} of {len(edges):,}.", as_text(heaviest)),
    ]
    if check is not None:
        gaps = "mean_gap" in check.table
        drawn = (
            [plot("Standardised discrepancies", posterior_plots.discrepancies, check)]
            if gaps
            else []
        )
        text = "What the check measured, against the NumPyro model's own density."
        sections.append(Section("Cross-check", text, check_table(check, 20), drawn))
    return sections


def _is_quick_to_split(fit: LearnedGraph) -> bool:
    rows, nodes = fit.readings.shape
    in_memory = isinstance(fit.readings, np.ndarray)
    return in_memory and nodes <= SMALL_GRAPH and FEWEST_ROWS_TO_SPLIT <= rows <= SMALL_DATA / nodes


def graph_findings(fit: LearnedGraph) -> Iterator[Finding]:
    """How well the graph predicts hidden readings, and how many of its edges are stable."""
    n, rng = len(fit.nodes), np.random.default_rng(0)
    rows = np.array(fit.readings[:HIDDEN_READINGS], dtype=float)
    # One reading is hidden in each row.
    at = np.arange(len(rows)), rng.choice(rng.permutation(n)[:HIDDEN_NODES], len(rows))
    truth, known = rows[at], ~np.isnan(rows[at])
    if n > MAX_TESTED_NODES or known.sum() < FEWEST_ROWS:
        text = f"Not tested: that takes {FEWEST_ROWS} rows, and {MAX_TESTED_NODES} nodes at most."
        yield Finding("unknown", "Hidden readings", text)
    else:
        rows[at] = np.nan
        guess = denoised(field_of(fit), fit.nodes, rows)
        z = (truth - guess.mean["readings"][at])[known] / guess.std["readings"][at][known]
        yield calibration_finding(z, "Hidden readings")
    if fit.stability is not None and len(edges := fit.edges):
        share = (edges["stability"] >= 0.5).mean()
        text = f"{share:.0%} of the edges are found again in most halves of the rows."
        yield Finding("ok" if share >= 0.5 else "caution", "Stability", text)


def graph_card(fit: LearnedGraph) -> str:
    """The HTML that a notebook shows for a graph."""
    edges = fit.edges
    heading = f"Learned graph: {len(fit.nodes):,} nodes, {len(edges):,} edges"
    state = "Converged" if fit.converged else "Not converged"
    return card(heading, as_text(edges[:8]), f"{state}. The heaviest edges are shown.")
