"""The solver that `smooth_signals` and `log_degree` share, against independent answers."""

import cvxpy as cp
import graph_problems as problems
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy.sparse.csgraph import laplacian as laplacian_of
from scipy.spatial.distance import pdist, squareform

from ppl_inference import learn_graph
from ppl_models import log_degree, smooth_signals


def weights_of(fit):
    return -fit.laplacian.toarray()[np.triu_indices(len(fit.nodes), 1)]


@pytest.mark.parametrize("rows", [8, 300])
def test_alternation_matches_cvxpy(rows):
    signals = problems.field(15, rows) + 3
    fit = learn_graph(smooth_signals, signals, alpha=0.3, beta=rows / 30)
    rounds = len(fit.objective)
    weights, smooth = problems.cvxpy_alternation(
        signals, 0.3, fit.beta, rounds, "OSQP", **problems.TIGHT
    )
    np.testing.assert_allclose(weights_of(fit), weights, atol=1e-8, rtol=0)
    np.testing.assert_allclose(fit.signals, smooth + signals.mean(0), atol=1e-8, rtol=0)


def test_log_degree_matches_cvxpy(signals):
    fit = learn_graph(log_degree, signals, alpha=30, beta=20)
    w, distances = cp.Variable(66, nonneg=True), pdist((signals - signals.mean(0)).T) ** 2
    barrier = cp.sum(cp.log(problems.incidence(12) @ w))
    problem = cp.Problem(cp.Minimize(2 * distances @ w - 30 * barrier + 20 * cp.sum_squares(w)))
    assert fit.objective[-1] == pytest.approx(problem.solve("CLARABEL"), rel=1e-7)
    np.testing.assert_allclose(weights_of(fit), w.value, atol=1e-4)


@pytest.mark.filterwarnings("ignore:signals")
@settings(max_examples=60)
@given(
    st.sampled_from([smooth_signals, log_degree]),
    st.integers(0, 10**6),
    st.integers(2, 25),
    st.integers(3, 60),
    st.floats(-3, 0.5),
    st.floats(-6, 6),
    st.booleans(),
)
def test_the_graph_is_valid_and_the_objective_falls(model, seed, size, rows, alpha, beta, gaps):
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((rows, size)) * np.exp(rng.normal(size=size))
    signals[2:][gaps & (rng.random((rows - 2, size)) < 0.15)] = np.nan
    fit = learn_graph(model, signals, alpha=10**alpha, beta=10**beta)
    laplacian = fit.laplacian.toarray()
    assert fit.converged and np.isfinite(fit.signals).all()
    assert np.all(np.diff(fit.objective) <= 1e-10 * abs(fit.objective).max())
    assert (laplacian == laplacian.T).all() and (weights_of(fit) >= 0).all()
    np.testing.assert_allclose(laplacian.sum(1), 0, atol=1e-12 * laplacian.max())
    if model is smooth_signals:
        assert laplacian.trace() == pytest.approx(size, rel=1e-9)
    else:
        assert laplacian.diagonal().min() > 0


@pytest.mark.parametrize("model", [smooth_signals, log_degree])
def test_the_objective_is_the_log_density_up_to_scale_and_a_constant(signals, model):
    rng, centred, alpha, beta = np.random.default_rng(0), signals - signals.mean(0), 0.4, 7.0
    fit = learn_graph(model, signals, alpha=alpha, beta=beta)
    points, objectives = [(weights_of(fit), fit.signals)], [fit.objective[-1]]
    for _ in range(4):
        weights, smooth = 6 * rng.dirichlet(np.ones(66)), centred + rng.normal(size=centred.shape)
        laplacian = laplacian_of(squareform(weights))
        points.append((weights, smooth + signals.mean(0)))
        objectives.append(
            np.sum((centred - smooth) ** 2)
            + alpha * np.trace(smooth @ laplacian @ smooth.T)
            + beta * np.sum(laplacian**2)
            if model is smooth_signals
            else 2 * np.trace(centred @ laplacian @ centred.T)
            - alpha * np.log(laplacian.diagonal()).sum()
            + beta * weights @ weights
        )

    def density(weights, smooth):
        sites = {"shares": weights / 6, "denoised": smooth} if model is smooth_signals else {}
        keywords = {"alpha": alpha, "beta": beta}
        return log_density(model, (signals.copy(),), keywords, sites or {"weights": weights})[0]

    with jax.enable_x64(True):
        densities = np.array(jax.jit(jax.vmap(density))(*map(np.array, zip(*points, strict=True))))
    slopes = np.diff(densities) / np.diff(objectives)
    assert slopes[0] < 0
    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-9)


def test_the_synthetic_protocol_is_reproduced():
    for family, (alpha, beta, known) in problems.TUNED.items():
        cases = [problems.synthetic(family, seed) for seed in range(50)]
        fits = [(learn_graph(smooth_signals, x, alpha=alpha, beta=beta), w) for x, w in cases]
        assert np.mean([problems.f_measure(*pair) for pair in fits]) == pytest.approx(
            known, abs=0.03
        )


@pytest.mark.parametrize("model", [smooth_signals, log_degree])
def test_nodes_are_put_on_one_scale_where_the_data_call_for_it(model):
    signals = problems.with_gaps(problems.field(20, 150), 0.03)
    gains = np.random.default_rng(0).lognormal(0, 3, 20)
    even, fit = learn_graph(model, signals, standardize=True), learn_graph(model, signals * gains)
    assert fit.standardized and not learn_graph(model, signals).standardized
    np.testing.assert_allclose(weights_of(fit), weights_of(even), atol=1e-6)
    np.testing.assert_allclose(fit.signals / gains, even.signals, atol=1e-6)
    assert fit.score(signals * gains) + np.log(gains) @ np.isfinite(signals).mean(
        0
    ) == pytest.approx(even.score(signals), abs=1e-3)
    penalty = {"alpha": fit.alpha, "beta": fit.beta}
    again = learn_graph(model, signals * gains, **penalty, standardize=True)
    np.testing.assert_allclose(weights_of(again), weights_of(fit), atol=1e-9)
    with pytest.warns(UserWarning, match="varies over 30 times.*standardize=True"):
        assert not learn_graph(model, signals * gains, **penalty).standardized
    # Under L† a node's variance tells its degree.
    assert not learn_graph(model, problems.synthetic("Barabási–Albert", 0)[0]).standardized


def test_many_isolated_nodes_are_named():
    noise = 3 * np.random.default_rng(0).standard_normal((150, 10))
    with pytest.warns(UserWarning, match=r"node 2\d, .* has no edge"):
        learn_graph(smooth_signals, np.hstack([problems.field(20, 150), noise]), standardize=False)


def test_log_degree_in_large_units(signals):
    fits = [learn_graph(log_degree, unit * signals, alpha=1, beta=1) for unit in (1e2, 1e6)]
    assert all(fit.converged and fit.laplacian.diagonal().min() > 0 for fit in fits)
    np.testing.assert_allclose(weights_of(fits[0]), 1e8 * weights_of(fits[1]), atol=1e-10)


@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_log_degree_keeps_a_distant_node_attached(signals, factor):
    signals[:, 4] *= factor
    with pytest.warns(UserWarning, match="node 4 varies"):
        fit = learn_graph(log_degree, signals, degree=3, standardize=False)
    assert fit.converged and fit.laplacian.diagonal().min() > 0
