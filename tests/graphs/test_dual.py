"""The graph step, against cvxpy and a known answer."""

import graph_problems as problems
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from ppl_inference.graphs import dual
from ppl_inference.graphs.dual import graph_step


@pytest.mark.parametrize(("size", "beta"), [(5, 0.1), (20, 0.5), (20, 30.0)])
@pytest.mark.parametrize("direct", [0, 100])
def test_graph_step_matches_cvxpy(monkeypatch, size, beta, direct):
    monkeypatch.setattr(dual, "DIRECT", direct)
    signals = problems.field(size, 40)
    expected, _ = problems.cvxpy_alternation(signals, 0.1, beta, 1, "OSQP", **problems.TIGHT)
    cost = 0.1 * pdist((signals - signals.mean(0)).T, "sqeuclidean") / (4 * beta)
    weights, _, solved = graph_step(size, *np.triu_indices(size, 1), cost, barrier=False)
    assert solved
    np.testing.assert_allclose(weights, expected, atol=1e-8, rtol=0)
    np.testing.assert_array_equal(weights == 0, expected < 1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1, 1000])
def test_one_step_in_tiny_units(scale):
    nodes = scale * np.array([[1, 2, 0, -3], [1.5, 1, 0.5, -3], [-1, 1, 2, -2], [-2, -1, 2, 1]])
    distances = pdist(nodes, "sqeuclidean")
    weights = graph_step(4, *np.triu_indices(4, 1), distances / distances.mean(), barrier=False)[0]
    expected = [
        0.8190697674418604,
        0.34604651162790695,
        0,
        0.36465116279069765,
        0,
        0.4702325581395349,
    ]
    np.testing.assert_allclose(weights, expected, rtol=1e-12)
