"""The mode of `graph_factor_analysis`, against known graphs."""

import graph_problems as problems
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import laplacian as laplacian_of

from ppl_inference import cross_check, learn_graph
from ppl_models import graph_factor_analysis, smooth_signals
from ppl_models.graph import as_graph


@pytest.mark.parametrize(("rows", "least"), [(100, 0.81), (1000, 0.93)])
@pytest.mark.slow
def test_the_mode_finds_the_edges_without_tuning(rows, least):
    cases = [problems.synthetic(name, seed, rows) for name in problems.TUNED for seed in range(5)]
    fits = [(learn_graph(graph_factor_analysis, x), truth) for x, truth in cases]
    assert np.mean([problems.f_measure(*pair) for pair in fits]) > least
    assert all(fit.converged and np.all(np.diff(fit.objective) < 1e-8) for fit, _ in fits)


def test_gains_and_signs_on_the_nodes_are_found():
    for name in problems.TUNED:
        signals, truth = problems.synthetic(name, 1, 1000)
        turned = problems.with_gains(signals)
        fit, signs = learn_graph(graph_factor_analysis, turned), np.sign(turned[0] / signals[0])
        source, target, _ = fit.pairs()
        assert problems.f_measure(fit, truth) > 0.88
        np.testing.assert_array_equal(fit.signs(), signs[source] * signs[target])
        assert np.std(np.log(abs(fit.node_scales * signals[0] / turned[0]))) < 0.1


@pytest.mark.parametrize("correlation", [0.8, -0.8])
def test_one_pair_among_independent_nodes_is_the_only_edge(correlation):
    rng = np.random.default_rng(0)
    signals = np.hstack(
        [problems.on_a_tree(rng, 2000, 2, correlation), rng.normal(size=(2000, 18))]
    )
    edges = learn_graph(graph_factor_analysis, signals).edges
    assert edges[["source", "target", "sign"]].values.tolist() == [[0, 1, np.sign(correlation)]]


@pytest.mark.parametrize("rows", [100, 20_000])
@pytest.mark.parametrize("factors", [0, 2])
def test_independent_blocks_stay_apart_under_any_common_factors(rows, factors):
    rng = np.random.default_rng(0)
    blocks = [problems.on_a_tree(rng, rows, size, 0.7) for size in (8, 8, 3, 3, 2, 1, 1, 1, 1)]
    common = rng.normal(size=(rows, factors)) @ rng.choice([-1, 1], (factors, 28))
    fit = learn_graph(graph_factor_analysis, np.hstack(blocks) + common)
    assert problems.across_blocks(fit.laplacian.toarray() < 0, blocks).mean() <= 1 / 200
    assert len(fit.edges) >= 17 and len(fit.form["anchors"]) == factors


@pytest.mark.parametrize("rows", [100, 2000])
def test_the_components_of_the_plain_model_stay_apart(rows):
    rng, ring = np.random.default_rng(0), nx.to_numpy_array(nx.cycle_graph(10)) / 2
    blocks = [problems.signals_on(ring, rows, rng) for _ in range(3)]
    fit = learn_graph(graph_factor_analysis, np.hstack(blocks))
    assert problems.f_measure(fit, np.kron(np.eye(3), ring)) > 0.9
    assert not problems.across_blocks(fit.laplacian.toarray(), blocks).any()


@pytest.mark.parametrize(
    "graph", [nx.star_graph(15), nx.watts_strogatz_graph(16, 4, 0), nx.grid_2d_graph(4, 4)]
)
def test_a_hub_and_edges_of_either_sign_are_found(graph):
    rng, weights = np.random.default_rng(0), nx.to_numpy_array(graph)
    signed = np.triu(weights * rng.choice([-1, 1, 1], weights.shape))
    covariance = np.linalg.inv(np.diag(weights.sum(1) + 0.4) - signed - signed.T)
    clean = rng.multivariate_normal(np.zeros(16), covariance, 5000)
    fit = learn_graph(graph_factor_analysis, clean / clean.std(0) + rng.normal(0, 0.4, clean.shape))
    assert problems.f_measure(fit, weights) > 0.95
    assert (fit.signs() * signed[fit.pairs()[:2]] >= 0).all()


def _on_a_grid(rows, seed=0):
    weights = nx.to_numpy_array(nx.grid_2d_graph(4, 4))
    covariance = np.linalg.inv(laplacian_of(weights) + 0.3 * np.eye(16)) + 0.05 * np.eye(16)
    return np.random.default_rng(seed).multivariate_normal(np.zeros(16), covariance, rows), weights


@pytest.mark.parametrize("size", [10, 1000])
def test_a_large_common_mode_leaves_the_edges_as_they_are(size):
    for seed in range(3):
        (signals, truth), rng = _on_a_grid(20_000, seed), np.random.default_rng(102 + seed)
        signals += size * rng.uniform(0.5, 1.5, 16) * rng.normal(size=(20_000, 1))
        assert problems.f_measure(learn_graph(graph_factor_analysis, signals), truth) > 0.95


@pytest.mark.parametrize("apart", [1e-2, 1e-3])
def test_near_twins_are_joined_and_keep_their_neighbours(apart):
    signals, truth = _on_a_grid(2000)
    twin = signals[:, 5] + apart * np.random.default_rng(1).normal(size=2000)
    found = learn_graph(graph_factor_analysis, np.c_[signals, twin]).laplacian.toarray() < 0
    assert found[5, 16] and (found[5, :16] | found[16, :16])[truth[5] > 0].all()


@pytest.mark.parametrize(("parts", "noise"), [(2, 0.3), (5, 0.3), (5, 1.0)])
@pytest.mark.slow
def test_a_total_is_joined_to_each_part_with_a_positive_sign(parts, noise):
    signals = np.random.default_rng(0).normal(size=(3000, 10))
    signals[:, parts] = signals[:, :parts].sum(1) + noise * signals[:, parts]
    fit = learn_graph(graph_factor_analysis, signals)
    edges = fit.edges
    assert edges[edges.target == parts].sign.tolist() == [1] * parts
    assert (edges[edges.target < parts].sign == -1).all()
    if parts == 2:
        assert not fit.form["with_degrees"] and cross_check(fit, chains=1).verdict == "agree"


@pytest.mark.filterwarnings("ignore:signals")
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(2, 10), st.sampled_from([3, 30, 3000]), st.integers(0, 4))
def test_any_signals_give_a_valid_graph(seed, size, rows, twist):
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((rows, size)).cumsum(1)
    signals = [
        signals * rng.lognormal(0, 4, size),
        signals[:, [*range(size), 0]],
        signals - signals.mean(1, keepdims=True),
        signals * rng.standard_cauchy(signals.shape),
        np.vstack([signals[:2], problems.with_gaps(signals[:50], 0.3, seed)]),
    ][twist]
    fit = learn_graph(graph_factor_analysis, signals)
    assert fit.converged and np.isfinite(fit.signals).all() and np.isfinite(fit.score(signals))
    assert len(as_graph(fit.laplacian).weight) == len(fit.edges)


def test_many_blocks_of_parameters_give_one_graph_in_any_order():
    rng = np.random.default_rng(0)
    signals, order = problems.on_a_tree(rng, 300, 260, 0.6), rng.permutation(260)
    fit, moved = (learn_graph(graph_factor_analysis, x) for x in (signals, signals[:, order]))
    assert fit.converged and 259 <= len(fit.edges) < 285
    np.testing.assert_allclose(
        moved.laplacian.toarray(), fit.laplacian.toarray()[order][:, order], atol=1e-2
    )


def test_real_graphs(shared):
    names = "molene", "us_weather_2025", "irish_wind"
    cases = [problems.real(shared / "graphs" / name) for name in names]
    assert (
        np.mean([problems.f_measure(learn_graph(smooth_signals, x), w) for x, w in cases]) >= 0.66
    )
    # The factor model keeps only direct dependences, which are fewer than a proxy's neighbours.
    fits = [(learn_graph(graph_factor_analysis, x, degree=4), w) for x, w in cases]
    assert np.mean([problems.f_measure(*pair) for pair in fits]) >= 0.66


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
    assert std.mean() == pytest.approx(errors.std(), rel=0.05)


@pytest.mark.filterwarnings("ignore:signals")
@pytest.mark.parametrize("shape", [(2, 2), (2, 6), (3, 30), (40, 2), (40, 3)])
def test_tiny_inputs_and_rows_that_sum_to_zero(shape):
    signals = problems.field(*shape[::-1])
    for readings in signals, signals - signals.mean(1, keepdims=True):
        learned = learn_graph(graph_factor_analysis, readings)
        assert learned.converged and np.isfinite(learned.signals).all()
