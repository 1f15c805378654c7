"""Large graphs are solved on some of the pairs, and must be optimal over all."""

import graph_problems as problems
import numpy as np
import pytest
from scipy.spatial.distance import squareform

from ppl_inference import learn_graph
from ppl_inference.graphs import candidates
from ppl_models import log_degree, smooth_signals


@pytest.mark.parametrize("model", [smooth_signals, log_degree])
@pytest.mark.parametrize("degree", [3, 45])
def test_the_scan_finds_the_optimum_over_all_pairs(monkeypatch, model, degree):
    signals = problems.with_gaps(problems.field(150, 30), 0.02)
    barred = squareform(np.random.default_rng(0).random(150 * 149 // 2) < 0.2)
    dense = learn_graph(model, signals, degree=degree, forbidden=barred)
    monkeypatch.setattr(candidates, "ALL_PAIRS", 10)
    monkeypatch.setattr(candidates, "BLOCK", 2000)
    scanned = learn_graph(model, signals, alpha=dense.alpha, beta=dense.beta, forbidden=barred)
    assert abs(scanned.laplacian - dense.laplacian).max() < 1e-4
    assert scanned.objective[-1] == pytest.approx(dense.objective[-1], rel=1e-9)


def test_a_dense_optimum_on_many_nodes_is_refused(monkeypatch):
    monkeypatch.setattr(candidates, "MAX_CANDIDATES", 20_000)
    with pytest.raises(ValueError, match="smaller beta or degree"):
        learn_graph(smooth_signals, problems.field(600, 10), beta=1e9)
