"""The mode of `graph_factor_analysis`, against known graphs."""

import graph_problems as problems
import networkx as nx
import numpy as np
import pytest
from scipy.sparse.csgraph import laplacian as laplacian_of

from ppl_inference import learn_graph
from ppl_models import graph_factor_analysis, smooth_signals


@pytest.mark.parametrize(("rows", "least"), [(100, 0.80), (1000, 0.92)])
def test_the_mode_finds_the_edges_without_tuning(rows, least):
    cases = [problems.synthetic(name, seed, rows) for name in problems.TUNED for seed in range(12)]
    fits = [(learn_graph(graph_factor_analysis, x), truth) for x, truth in cases]
    assert np.mean([problems.f_measure(*pair) for pair in fits]) > least
    assert all(fit.converged and np.all(np.diff(fit.objective) < 1e-8) for fit, _ in fits)


def test_real_graphs(shared):
    names = "molene", "us_weather_2025", "irish_wind"
    cases = [problems.real(shared / "graphs" / name) for name in names]
    for model in graph_factor_analysis, smooth_signals:
        assert np.mean([problems.f_measure(learn_graph(model, x), w) for x, w in cases]) >= 0.66


def test_weights_and_noise_are_recovered_under_a_large_common_mode():
    rng, truth = np.random.default_rng(0), nx.to_numpy_array(nx.cycle_graph(10)) / 2
    clean = problems.signals_on(truth, 20_000, rng, noise=0)
    clean += 30 * rng.standard_normal((20_000, 1)) * np.linspace(0.8, 1.2, 10) + np.arange(10)
    signals = clean + 0.5 * rng.standard_normal(clean.shape)
    learned = learn_graph(graph_factor_analysis, signals)
    np.testing.assert_allclose(learned.laplacian.toarray(), laplacian_of(truth), atol=0.08)
    assert learned.noise_scale == pytest.approx(0.5, abs=0.04)
    errors, std = learned.signals - clean, learned.denoise(signals[:1]).std["signals"]
    assert errors.std() < 0.47
    assert std.mean() == pytest.approx((errors - errors.mean(1, keepdims=True)).std(), rel=0.05)


@pytest.mark.filterwarnings("ignore:signals")
@pytest.mark.parametrize("shape", [(2, 2), (2, 6), (3, 30), (40, 2), (40, 3)])
def test_tiny_inputs_and_rows_that_sum_to_zero(shape):
    signals = problems.field(*shape[::-1])
    for readings in signals, signals - signals.mean(1, keepdims=True):
        learned = learn_graph(graph_factor_analysis, readings)
        assert learned.converged and np.isfinite(learned.signals).all()
