"""`graph_factor_analysis` as an ordinary NumPyro model."""

from functools import partial

import graph_problems as problems
import jax
import networkx as nx
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

from ppl_inference import exact, learn_graph
from ppl_models import graph_factor_analysis, log_degree, smooth_signals
from ppl_models.graph_factor import NOISE_PRIOR

UNITS = np.array([5.0, -7, 9, 6, 8, 7])
FORMS = {
    "plain": (np.full(6, 7.0), False, np.zeros(6, int), [], []),
    "scaled": (UNITS, True, np.array([0, 0, 0, 1, 1, 2]), [], []),
    "free": (abs(UNITS), True, np.arange(6), [1, 8, 15], [4, 2]),
}


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_the_likelihood_is_the_gaussian_of_the_readings_that_were_seen(name, pooled):
    signals = problems.with_gaps(50 + 7 * problems.field(6, 20), 0.15)
    units, own_scales, groups, negative, anchors = FORMS[name]
    form = {
        "units": units,
        "own_scales": own_scales,
        "groups": groups,
        "with_degrees": True,
        "tails": 6.0,
    }
    form |= {"negative": np.array(negative, int), "anchors": np.array(anchors, int)}
    allowed = (groups[:, None] == groups) | (name == "free")

    def visit():
        model = handlers.seed(graph_factor_analysis, 0)
        sites = handlers.trace(model).get_trace(signals, form=form, pooled=pooled, allowed=allowed)
        terms = [s["fn"].log_prob(s["value"]).sum() for s in sites.values() if s.get("is_observed")]
        return sum(terms), {k: s["value"] for k, s in sites.items() if s["type"] != "plate"}

    with jax.enable_x64(True):
        found, value = jax.device_get(jax.jit(visit)())
    weights, signs = np.zeros((6, 6)), np.ones((6, 6))
    weights[np.triu(allowed, 1)] = value["weights"] * stats.gmean(abs(units)) ** 2
    signs.flat[negative] = -1
    own = np.zeros(6)
    own[np.bincount(groups)[groups] == 1] = 0.5 * np.exp(1.5 * value.get("own_precision", 0))
    precision = np.diag((weights + weights.T).sum(1) + own) - signs * weights - (signs * weights).T
    factors = np.nanstd(signals, 0)[:, None] * value.get("loading", np.zeros((6, 0)))
    factors[anchors] = np.tril(factors[anchors])
    gains = np.exp(0.25 * value.get("gain", np.zeros(6)))
    inner = np.linalg.pinv(precision, rtol=1e-13)
    inner += np.eye(6) * (0.25 * np.exp(NOISE_PRIOR[1] * value["noise"]) + 1e-6 / gains**2)
    inner += factors @ factors.T / np.outer(abs(units) * gains, abs(units) * gains)
    covariance = inner * np.outer(units * gains, units * gains)
    expected = sum(
        stats.multivariate_normal(value["mean"][seen], covariance[seen][:, seen]).logpdf(row[seen])
        for row, seen in zip(signals, ~np.isnan(signals), strict=True)
    )
    assert found == pytest.approx(expected, rel=1e-9)


def test_pooled_rows_cost_nothing_each():
    def sizes(rows):
        model = partial(graph_factor_analysis, problems.field(5, rows), pooled=True)
        traced = jax.make_jaxpr(lambda: log_density(handlers.seed(model, 0), (), {}, {})[0])()
        return [x.aval.shape for step in traced.eqns for x in step.outvars]

    assert sizes(50) == sizes(5000)


def test_a_form_of_other_nodes_is_refused():
    form = learn_graph(graph_factor_analysis, problems.field(5, 50), degree=2).form
    with pytest.raises(ValueError, match="form is for 5 nodes, and signals has 6"):
        graph_factor_analysis(problems.field(6, 50), form=form)
    with pytest.raises(ValueError, match="not that of a learned graph"):
        graph_factor_analysis(problems.field(6, 50), form="plain")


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
