"""Graph learning on real signals, beside scikit-learn's covariance estimators.

python benchmarks/graph_data.py [SECTION ...]
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import SHARED, row, run_sections, seconds, table
from sklearn.covariance import GraphicalLassoCV, LedoitWolf
from sklearn.decomposition import FactorAnalysis
from sklearn.model_selection import cross_val_score

from ppl_inference import cross_check, learn_graph
from ppl_models import graph_factor_analysis, log_degree, smooth_signals

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from graph_problems import real, with_moved_edges

MODELS = graph_factor_analysis, smooth_signals, log_degree
IN_VIEW = ["animals", "chickenpox", "eeg", "irish_wind", "sachs", "sp500", "stocks3"]
IN_VIEW += ["us_weather_2025"]
ASIDE = ["metr_la", "molene", "senate"]  # which had no part in choosing the defaults
UNORDERED = "animals", "sachs", "senate"  # whose held-out rows are random, and not the last
MASKS = 10


def signals_of(name):
    return pd.read_csv(SHARED / "graphs" / name / "signals.csv", index_col=0).to_numpy(float)


def split(name):
    """Four fifths of the rows to learn from, and the rest."""
    rows = signals_of(name)
    if name in UNORDERED:
        rows = np.random.default_rng(0).permutation(rows)
    return np.split(rows, [len(rows) * 4 // 5])


def hidden_error(complete, known, held):
    """The error on a fifth of the held-out readings, in each node's sds, over that of its mean."""
    hidden = np.random.default_rng(1).random((MASKS, *held.shape)) < 0.2
    guesses = np.array([complete(np.where(mask, np.nan, held)) for mask in hidden])
    errors = (
        np.nansum(hidden * ((guess - held) / np.nanstd(known, axis=0)) ** 2)
        for guess in (guesses, np.nanmean(known, axis=0))
    )
    return np.sqrt(next(errors) / next(errors))


def conditional_mean(known, precision, rows):
    """The rows with their gaps filled, under a precision of the standardised nodes."""
    mean, sd = np.nanmean(known, axis=0), np.nanstd(known, axis=0)
    scores = (rows - mean) / sd
    for one, gaps in zip(scores, np.isnan(scores), strict=True):
        pull = precision[gaps][:, ~gaps] @ one[~gaps]
        one[gaps] = -np.linalg.solve(precision[gaps][:, gaps], pull)
    return mean + sd * scores


def standardised(rows):
    return np.nan_to_num((rows - np.nanmean(rows, axis=0)) / np.nanstd(rows, axis=0))


def peer_precisions(known):
    scores = standardised(known)
    counts = [k for k in (1, 2, 3, 5, 8, 12, 20, 30) if k < scores.shape[1]]
    best = max(counts, key=lambda k: cross_val_score(FactorAnalysis(k), scores, cv=3).mean())
    peers = GraphicalLassoCV(), LedoitWolf(), FactorAnalysis(best)
    return [peer.fit(scores).get_precision() for peer in peers]


def by_set(figures, *columns):
    """A row for each set, and the means over those in view, those set aside, and all."""
    table("set", *columns)
    found = {}
    for name in IN_VIEW + ASIDE:
        found[name] = figures(name)
        row(name, *map(float, found[name]))
    for label, names in ("in view", IN_VIEW), ("set aside", ASIDE), ("all", IN_VIEW + ASIDE):
        row(f"mean, {label}", *np.mean([found[name] for name in names], axis=0))


def prediction():
    """The error on hidden readings of held-out rows, and the number of edges."""

    def figures(name):
        known, held = split(name)
        graph, peers = learn_graph(graph_factor_analysis, known), peer_precisions(known)
        ours = hidden_error(lambda rows: graph.denoise(rows).mean["readings"], known, held)
        theirs = [hidden_error(partial(conditional_mean, known, x), known, held) for x in peers]
        edges = len(graph.edges), np.count_nonzero(np.triu(peers[0], 1))
        return ours, *theirs, ours / min(theirs), *edges

    by_set(figures, "ours", "lasso", "Ledoit-Wolf", "factors", "over best", "edges", "lasso's")


def reference_score(name, found):
    """F against the reference edges, or else the share of edges between nodes of one label."""
    folder = SHARED / "graphs" / name
    if (folder / "edges.csv").exists():
        true = real(folder)[1] > 0
        return 2 * (found & true).sum() / (found.sum() + true.sum())
    labels = pd.read_csv(folder / "nodes.csv")["label"].to_numpy()
    return (found & (labels[:, None] == labels)).sum() / found.sum()


def nearest_four(signals):
    alike = pd.DataFrame(signals).corr().to_numpy() - 2 * np.eye(signals.shape[1])
    found = alike >= np.sort(alike, axis=1)[:, -4, None]
    return found | found.T


def references():
    """The score against the reference graphs, beside four nearest neighbours by correlation."""

    def figures(name):
        signals = signals_of(name)
        nearest = nearest_four(signals)
        graphs = [learn_graph(model, signals) for model in MODELS]
        graphs.insert(1, learn_graph(MODELS[0], signals, degree=nearest.sum() / len(nearest)))
        found = [graph.laplacian.toarray() < 0 for graph in graphs]
        return [reference_score(name, edges) for edges in (*found, nearest)]

    names = [model.__name__ for model in MODELS]
    by_set(figures, names[0], "at the neighbours' degree", *names[1:], "four neighbours")


def noise():
    """The noise sd that is found in signal sds, before and after adding half of one."""

    def figures(name):
        signals = signals_of(name)
        signals = signals / np.nanstd(signals, axis=0)
        added = signals + 0.5 * np.random.default_rng(0).standard_normal(signals.shape)
        return [learn_graph(graph_factor_analysis, x).noise_scale for x in (signals, added)]

    by_set(figures, "as they are", "with 0.5 added")


def speed():
    """The 452 stocks, beside GraphicalLassoCV."""
    signals = signals_of("sp500")
    ours = [seconds(partial(learn_graph, graph_factor_analysis, signals)) for _ in range(2)]
    theirs = seconds(partial(GraphicalLassoCV().fit, standardised(signals)))
    table("first s", "warm s", "GraphicalLassoCV s", "speed-up of the first")
    row(*ours, theirs, theirs / ours[0])


def checks():
    """The cross-check at full size, as learned and with a twentieth of the edges moved."""
    table("set", "model", "verdict", "s", "with edges moved")
    for name in "us_weather_2025", "sp500":
        for model in MODELS:
            graph, found = learn_graph(model, signals_of(name)), []
            took = seconds(lambda g=graph, f=found: f.append(cross_check(g, progress=False)))
            moved = cross_check(with_moved_edges(graph, 0.05), progress=False)
            row(name, model.__name__, found[0].verdict, took, moved.verdict)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn|numpy")
    warnings.filterwarnings("ignore", "signals:|degree is")
    sections = prediction, references, noise, speed, checks
    run_sections({section.__name__: section for section in sections})
