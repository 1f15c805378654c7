"""`graph_factor_analysis` as an ordinary NumPyro model."""

import graph_problems as problems
import jax
import networkx as nx
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats
from scipy.sparse.csgraph import laplacian as laplacian_of
from scipy.spatial.distance import squareform

from ppl_inference import exact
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
