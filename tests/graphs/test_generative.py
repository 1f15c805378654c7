"""`graph_factor_analysis`: its density, its mode and its posterior."""

import pickle

import graph_problems as problems
import jax
import networkx as nx
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats
from scipy.sparse.csgraph import laplacian as laplacian_of
from scipy.spatial.distance import squareform

from ppl_inference import exact, fit, learn_graph
from ppl_models import graph_factor_analysis, log_degree, smooth_signals


def test_the_likelihood_is_the_gaussian_of_the_readings_that_were_seen():
    signals = problems.with_gaps(50 + 7 * problems.field(6, 20), 0.25)

    def visit():
        sites = handlers.trace(handlers.seed(graph_factor_analysis, 0)).get_trace(signals)
        terms = [sites[k]["fn"].log_prob(sites[k]["value"]).sum() for k in ("signals", "gaps")]
        return sum(terms), {k: s["value"] for k, s in sites.items() if s["type"] != "plate"}

    with jax.enable_x64(True):
        found, value = jax.device_get(jax.jit(visit)())
    spread, gain = value["scale"] / value["relative_scale"], 1 + value["loading"]
    gain -= value["loading"].mean()
    covariance = (
        np.linalg.pinv(laplacian_of(squareform(value["weights"])), rtol=1e-13)
        + value["noise_scale"] ** 2 * (np.eye(6) - 1 / 6)
        + spread**2 * value["relative_common_variance"] / 6 * np.outer(gain, gain)
    )
    expected = sum(
        stats.multivariate_normal(value["mean"][seen], covariance[seen][:, seen]).logpdf(row[seen])
        for row, seen in zip(signals, ~np.isnan(signals), strict=True)
    )
    assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("model", [graph_factor_analysis, smooth_signals, log_degree])
def test_stock_tools_accept_the_models(model):
    signals = problems.field(4, 10)
    draws = jax.jit(lambda key: Predictive(model, num_samples=3)(key, signals))(jax.random.key(0))
    assert draws["weights"].shape == (3, 6) and (draws["weights"] >= 0).all()
    assert "weights" in numpyro.render_model(model, (signals,)).source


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


def test_a_known_graph_and_noise_make_the_model_exact():
    graph, signals = nx.path_graph(5), problems.field(5, 8)
    signals[2, 1] = np.nan
    post = exact(graph_factor_analysis, signals, laplacian=graph, noise_scale=0.3)
    vague, seen = (10 * np.nanstd(signals)) ** 2, ~np.isnan(signals).ravel()
    each = np.linalg.pinv(nx.laplacian_matrix(graph).toarray()) + vague
    prior = np.kron(np.eye(8), each) + np.kron(np.ones((8, 8)), vague * np.eye(5))
    gain = np.linalg.solve(prior[seen][:, seen] + 0.09 * np.eye(39), prior[seen]).T
    expected = np.nanmean(signals) + gain @ (signals.ravel()[seen] - np.nanmean(signals))
    np.testing.assert_allclose(post.mean["denoised"].ravel(), expected, atol=1e-9)


def test_the_posterior_gives_each_pair_an_interval_and_a_probability():
    truth, names = nx.to_numpy_array(nx.path_graph(6)), list("fedcba")
    signals = problems.signals_on(truth, 200, np.random.default_rng(0), noise=0.3)
    post = fit(
        graph_factor_analysis,
        pd.DataFrame(signals, columns=names),
        noise_scale=0.3,
        forbidden=nx.Graph([("a", "f")]),
        draws=200,
        chains=2,
    )
    edges = pickle.loads(pickle.dumps(post)).edges
    assert len(edges) == 14 and post.mean["edge"].max() == pytest.approx(edges.probability[0])
    present, absent = edges[:5], edges[5:]
    assert sorted(present.source + present.target) == ["ba", "cb", "dc", "ed", "fe"]
    assert present.probability.min() > 0.9 and absent.probability.max() < 0.5
    assert ((present.low < 1) & (present.high > 1)).sum() >= 4
    with pytest.raises(ValueError, match="with_stability"):
        fit(graph_factor_analysis, np.zeros((5, 61)))
