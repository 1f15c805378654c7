"""Warnings about signals that break a graph model's assumptions."""

import warnings

import numpy as np
import pytest

from ppl_inference import fit, learn_graph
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
