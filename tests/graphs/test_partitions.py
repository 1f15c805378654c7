"""Signals in Dask give the graph that they give in memory."""

import dask.array as da
import dask.dataframe as dd
import graph_problems as problems
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from ppl_inference import cross_check, learn_graph
from ppl_inference.graphs.learners import LEARNERS
from ppl_models import graph_factor_analysis, smooth_signals


def assert_same(lazy, eager):
    assert abs(lazy.laplacian - eager.laplacian).max() < 1e-7 * eager.laplacian.max()
    assert lazy.nodes == eager.nodes and isinstance(lazy.signals, da.Array)
    np.testing.assert_allclose(lazy.signals.compute(), eager.signals, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", LEARNERS)
@pytest.mark.parametrize("chunks", [(7, 12), (100, 5), ((0, 1, 149, 0), 12)])
def test_any_partitioning_gives_the_same_graph(signals, model, chunks):
    signals = problems.with_gaps(signals, 0.01) + 1e6
    assert_same(learn_graph(model, da.from_array(signals, chunks)), learn_graph(model, signals))


def test_a_frame_on_a_cluster(signals):
    frame = pd.DataFrame(signals).add_prefix("station ")
    lazy = dd.from_pandas(frame, npartitions=10)
    options = {"n_workers": 2, "processes": False, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(protocol="tcp://", **options) as cluster, Client(cluster):
        fit = learn_graph(smooth_signals, lazy[lazy.index.to_series() >= 40])
        assert_same(fit, learn_graph(smooth_signals, frame[40:]))
    for use in cross_check, type(fit).with_stability:
        with pytest.raises(ValueError, match="needs the rows in memory"):
            use(fit)


def test_a_bad_partition_is_named(signals):
    signals[104, 3] = np.inf
    with pytest.raises(ValueError, match=r"partition 2, .*row 4, node 3"):
        learn_graph(smooth_signals, da.from_array(signals, (50, 12)))
    with pytest.raises(ValueError, match="nodes at most"):
        learn_graph(graph_factor_analysis, da.zeros((10**9, 10**4), chunks=(10**7, 10**4)))
