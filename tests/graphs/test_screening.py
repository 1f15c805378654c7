"""Warnings about signals that break a graph model's assumptions."""

import warnings

import dask.array as da
import numpy as np
import pytest

from ppl_inference import fit, learn_graph
from ppl_inference.graphs import alternation
from ppl_inference.graphs.screening import warn_of_time_order
from ppl_models import graph_factor_analysis, smooth_signals

rng = np.random.default_rng(0)
SIGNALS = rng.normal(size=(200, 6)).cumsum(1)


def test_a_node_that_is_mostly_gaps_is_named_by_the_smoothness_models():
    gappy = SIGNALS.copy()
    gappy[:120, 2] = np.nan
    with pytest.warns(UserWarning, match="node 2 is mostly gaps"):
        learn_graph(smooth_signals, gappy)
    with warnings.catch_warnings(action="error"):
        learn_graph(graph_factor_analysis, gappy)


def test_a_posterior_over_graphs_warns_of_rows_in_time_order():
    with warnings.catch_warnings(action="error"):
        warn_of_time_order(SIGNALS)
        with pytest.raises(UserWarning, match=r"consecutive rows have a correlation of 0\.9"):
            fit(graph_factor_analysis, SIGNALS.cumsum(0))


@pytest.mark.parametrize("container", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("message", "signals", "settings"),
    [
        ("varies over", SIGNALS * [1, 1, 1, 1, 1, 1000], {"standardize": False}),
        ("are duplicates", SIGNALS[:, [0, 1, 2, 3, 3]] * [1, 1, 1, 1, -1], {}),
        (
            "mostly gaps",
            np.where(np.outer(np.arange(200) < 120, np.eye(6)[2]), np.nan, SIGNALS),
            {},
        ),
        ("look independent", rng.normal(size=(200, 6)), {}),
        ("the nearest graph has", SIGNALS, {"degree": 4, "allowed": np.eye(6)[::-1]}),
    ],
)
def test_the_warnings_of_learn_graph_name_the_callers_file(container, message, signals, settings):
    with pytest.warns(UserWarning) as caught:
        learn_graph(smooth_signals, container(signals), **settings)
    assert {w.filename for w in caught if message in str(w.message)} == {__file__}


def test_a_learner_that_stops_early_warns_at_the_callers_line(monkeypatch):
    monkeypatch.setattr(alternation, "ROUNDS", 1)
    with pytest.warns(UserWarning, match="did not converge in 1 rounds") as caught:
        assert not learn_graph(smooth_signals, SIGNALS).converged
    assert caught[0].filename == __file__


def test_the_warnings_of_fit_name_the_callers_file():
    in_time_order = SIGNALS.cumsum(0)[:, [0, 1, 2, 3, 3]]
    # The warnings come before the pairs are read, so allowing none spares the sampling.
    with pytest.warns(UserWarning) as caught, pytest.raises(ValueError, match="leave no pair"):
        fit(graph_factor_analysis, in_time_order, forbidden=np.ones((5, 5)))
    assert [w.filename for w in caught] == [__file__, __file__]
