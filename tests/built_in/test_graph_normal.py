import pickle

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import sparse, stats

from ppl_models import GraphNormal


def two_parts():
    graph = nx.Graph()
    graph.add_weighted_edges_from([(0, 2, 2.0), (2, 4, 0.5), (1, 3, 3.0)])
    return graph, nx.laplacian_matrix(graph, range(5)).toarray()


def test_density_on_two_components_and_an_island():
    graph = nx.empty_graph(6)
    graph.add_weighted_edges_from([(0, 1, 2), (1, 2, 0.5), (3, 4, 3)])
    with jax.enable_x64(True):
        with pytest.warns(UserWarning, match="node 5 is isolated and pinned to zero"):
            prior = GraphNormal(graph, 2**-0.5)
        value = float(prior.log_prob(np.array([0.5, 0.25, -0.75, 1.0, -1.0, 0.0])))
    assert value == pytest.approx(-12.896908949826019, rel=1e-13)
    assert np.exp(prior.graph.log_pdet) == pytest.approx(18)
    assert prior.graph.component.tolist() == [0, 0, 0, 1, 1, 2]


def test_numbered_nodes_are_in_order_and_self_loops_do_not_count():
    graph = nx.Graph()
    graph.add_weighted_edges_from([(2, 0, 1), (0, 1, 4), (1, 1, 7)])
    prior = GraphNormal(graph)
    assert prior.graph.laplacian().toarray().tolist() == [[5, -4, -1], [-4, 4, 0], [-1, 0, 1]]
    smoothness = 2 * (prior.log_prob(np.zeros(3)) - prior.log_prob(np.array([1.0, 3, -2])))
    assert smoothness == pytest.approx(25)


def test_every_form_of_a_graph_is_the_same_graph():
    graph, laplacian = two_parts()
    names, order = list("abcde"), [3, 0, 4, 2, 1]
    frame = pd.DataFrame(laplacian, names, names)
    forms = [
        GraphNormal(graph),
        GraphNormal(laplacian.tolist()),
        GraphNormal(jnp.asarray(laplacian)),
        GraphNormal(sparse.coo_matrix(laplacian)),
        GraphNormal(nx.to_numpy_array(graph, range(5))),
        GraphNormal(frame.iloc[order]),
        GraphNormal(frame.iloc[order, order], nodes=names),
        GraphNormal(nx.relabel_nodes(graph, dict(enumerate(names))), nodes=names),
    ]
    for form in forms:
        np.testing.assert_array_equal(form.graph.laplacian().toarray(), laplacian)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([[0, 2, 0], [0, 0, 1], [0, 1, 0]], r"not symmetric at \(0, 1\).*W \+ W.T"),
        (nx.DiGraph([(0, 1)]), "directed"),
        (nx.Graph([("a", "b", {"weight": -1})]), r"negative weight on the edge \(a, b\)"),
        ([[-1, 1], [1, -1]], "negative weight"),
        ([[2, -1], [-1, 1]], "row 0 does not sum to zero"),
        ([[0, np.nan], [np.nan, 0]], r"not finite at \(0, 1\)"),
        (np.zeros((2, 3)), "square"),
        (nx.Graph(), "no nodes"),
    ],
)
def test_bad_graphs_are_named(graph, message):
    with pytest.raises(ValueError, match=message):
        GraphNormal(graph)


@pytest.mark.filterwarnings("ignore:GraphNormal")
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.floats(0.15, 0.9))
def test_density_matches_scipy_and_the_transform_is_an_isometry(seed, density):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.uniform(0.1, 5, (7, 7)) * (rng.random((7, 7)) < density), 1)
    weights[0, 1] = 1
    laplacian = sparse.csgraph.laplacian(weights + weights.T)
    loc, covariance = rng.normal(size=7), 4 * np.linalg.pinv(laplacian, rtol=1e-10)
    with jax.enable_x64(True):
        prior = GraphNormal(laplacian, 2.0, loc)
        transform = dist.biject_to(prior.support)
        free = rng.normal(size=transform.inverse_shape((7,)))
        value = transform(free)
        assert prior.support(value) and not prior.support(value + 1e-3)
        np.testing.assert_allclose(transform.inv(value), free, atol=1e-12)
        assert np.linalg.norm(value - loc) == pytest.approx(np.linalg.norm(free))
        expected = stats.multivariate_normal(loc, covariance, allow_singular=True).logpdf(value)
        assert float(prior.log_prob(value)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("x64", [False, True])
def test_draws_have_the_pseudo_inverse_as_covariance(x64):
    graph, laplacian = two_parts()
    with jax.enable_x64(x64):
        prior = GraphNormal(graph, np.array([1.0, 3.0]), np.arange(5))
        draws = np.asarray(jax.jit(lambda d: d.sample(jax.random.key(0), (10_000,)))(prior))
        assert prior.log_prob(draws).shape == (10_000, 2)
    assert draws.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(draws[:, 0].mean(0), np.arange(5), atol=0.04)
    np.testing.assert_allclose(np.cov(draws[:, 1].T) / 9, np.linalg.pinv(laplacian), atol=0.04)


def test_gradients_in_scale_vmap_and_pickle():
    graph, laplacian = two_parts()
    value, key = np.array([1.0, 2, 0, -2, -1]), jax.random.key(1)
    slope = jax.grad(lambda scale: GraphNormal(graph, scale).log_prob(value))(2.0)
    assert slope == pytest.approx(value @ laplacian @ value / 8 - 3 / 2)
    slope = jax.grad(lambda scale: GraphNormal(graph, scale).sample(key)[0])(2.0)
    assert slope == pytest.approx(GraphNormal(graph).sample(key)[0])
    batch = jax.vmap(lambda scale: GraphNormal(graph, scale))(jnp.array([1.0, 2.0]))
    batch = pickle.loads(pickle.dumps(batch))
    densities = jax.vmap(lambda prior: prior.log_prob(value))(batch)
    np.testing.assert_allclose(densities, GraphNormal(graph, [1, 2]).log_prob(value), rtol=1e-6)


def test_a_graph_is_factored_once_until_it_changes():
    laplacian = two_parts()[1]
    first = GraphNormal(laplacian).graph
    assert GraphNormal(laplacian.copy()).graph is first
    laplacian *= 2
    assert GraphNormal(laplacian).graph.log_pdet == pytest.approx(first.log_pdet + 3 * np.log(2))


def test_a_path_of_100_000_nodes():
    size = 100_000
    prior = GraphNormal(sparse.diags_array([np.ones(size - 1)] * 2, offsets=[-1, 1]))
    assert prior.graph.log_pdet == pytest.approx(np.log(size), abs=1e-6)
    assert np.diff(prior.sample(jax.random.key(0))).std() == pytest.approx(1, abs=0.01)


def test_stock_inference_with_a_latent_loc():
    graph, laplacian = two_parts()
    data = np.array([3.0, 1, 2, 4, 0])

    def model(y=None):
        level = numpyro.sample("level", dist.Normal(0, 2))
        effect = numpyro.sample("effect", GraphNormal(graph, 1.0, level))
        numpyro.sample("y", dist.Normal(effect, 1).to_event(1), obs=y)

    covariance = np.linalg.pinv(laplacian) + 4
    gain = covariance @ np.linalg.inv(covariance + np.eye(5))
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    draws = np.asarray(mcmc.get_samples()["effect"])
    np.testing.assert_allclose(draws.mean(0), gain @ data, atol=0.06)
    np.testing.assert_allclose(np.cov(draws.T), gain, atol=0.06)

    assert Predictive(model, num_samples=3)(jax.random.key(0))["y"].shape == (3, 5)

    fixed = numpyro.handlers.condition(model, {"level": 2.0})
    guide = AutoNormal(fixed)
    svi = SVI(fixed, guide, numpyro.optim.Adam(0.01), Trace_ELBO(4))
    params = svi.run(jax.random.key(0), 1500, data, progress_bar=False).params
    expected = 2 + np.linalg.pinv(laplacian) @ np.linalg.solve(covariance - 4 + np.eye(5), data - 2)
    np.testing.assert_allclose(guide.median(params)["effect"], expected, atol=0.15)
