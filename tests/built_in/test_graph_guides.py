"""GraphNormal with a latent loc under NumPyro's own tools, against dense algebra."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers, infer, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, reparam, util
from scipy import stats

from ppl_inference import exact
from ppl_models import GraphNormal

GRAPH = nx.Graph()
GRAPH.add_weighted_edges_from([(0, 2, 2.0), (2, 4, 0.5), (1, 3, 3.0)])
SPREAD = np.linalg.pinv(nx.laplacian_matrix(GRAPH, range(5)).toarray())
SHAPE = np.array([1.0, 2.0, 0.5, 1.0, 1.5])  # loc is mu times this
Y = np.array([5.5, 9.0, 3.0, 5.0, 7.0])
KEY = jax.random.key(0)


def model(y=None):
    mu = sample("mu", dist.Normal(0, 10))
    f = sample("f", GraphNormal(GRAPH, 0.7, mu * SHAPE))
    sample("y", dist.Normal(f, 0.5).to_event(1), obs=y)


def dense_posterior():
    """The mean and covariance of (mu, f) in `model`."""
    prior = 100 * np.outer(np.append(1, SHAPE), np.append(1, SHAPE))
    prior[1:, 1:] += 0.49 * SPREAD
    gain = prior[:, 1:] @ np.linalg.inv(prior[1:, 1:] + 0.25 * np.eye(5))
    return gain @ Y, prior - gain @ prior[1:]


def joined(draws):
    return np.column_stack([draws["mu"], draws["f"]])


def trained(guide, steps=1500):
    optimiser = numpyro.optim.Adam(lambda step: 0.1 * 0.01 ** (step / steps))
    svi = SVI(model, guide, optimiser, Trace_ELBO(8))
    return svi.run(KEY, steps, Y, progress_bar=False).params


def off_support(gaps):
    """The largest sum of value − loc over a component."""
    gaps = np.asarray(gaps)
    return max(abs(gaps[..., nodes].sum(-1)).max() for nodes in ([0, 2, 4], [1, 3]))


@pytest.mark.slow
def test_a_full_rank_guide_finds_the_posterior():
    guide = autoguide.AutoMultivariateNormal(model)
    params, (mean, cov) = trained(guide), dense_posterior()
    for draws in [
        guide.sample_posterior(KEY, params, sample_shape=(4000,)),
        Predictive(guide, params=params, num_samples=4000)(KEY, Y),
    ]:
        np.testing.assert_allclose(joined(draws).mean(0), mean, atol=0.03)
        np.testing.assert_allclose(np.cov(joined(draws).T), cov, atol=0.015)


def test_a_mean_field_guide_finds_the_mean_and_the_conditional_sd():
    guide = autoguide.AutoNormal(model)
    draws = guide.sample_posterior(KEY, trained(guide), sample_shape=(4000,))
    np.testing.assert_allclose(joined(draws).mean(0), dense_posterior()[0], atol=0.03)
    assert draws["mu"].std() == pytest.approx((0.01 + SHAPE @ SHAPE / 0.25) ** -0.5, rel=0.08)


def test_a_point_guide_finds_the_mode():
    guide = autoguide.AutoDelta(model)
    found = guide.sample_posterior(KEY, trained(guide), sample_shape=(1,))
    np.testing.assert_allclose(joined(found)[0], dense_posterior()[0], atol=1e-3)


def test_the_renyi_bound_and_its_gradient_are_those_of_a_plain_multivariate_normal():
    basis = np.asarray(jax.jit(lambda: dist.biject_to(GraphNormal(GRAPH).support)(jnp.eye(3)))())

    def plain(y):
        mu = sample("mu", dist.Normal(0, 10))
        z = sample("f", dist.MultivariateNormal(np.zeros(3), 0.49 * basis @ SPREAD @ basis.T))
        sample("y", dist.Normal(mu * SHAPE + z @ basis, 0.5).to_event(1), obs=y)

    def loss_and_gradient(model):
        guide = autoguide.AutoDiagonalNormal(model)
        handlers.seed(guide, 0)(Y)
        params = {"auto_loc": jnp.array([1.0, -0.5, 0.3, 2.0]), "auto_scale": jnp.full(4, 0.3)}
        loss = jax.value_and_grad(infer.RenyiELBO(0.5, 8).loss, argnums=1)
        return ravel_pytree(loss(KEY, params, model, guide, Y))[0]

    ours, expected = jax.jit(lambda: (loss_and_gradient(model), loss_and_gradient(plain)))()
    np.testing.assert_allclose(ours, expected, rtol=1e-3)


def in_a_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), hide=["y"])))
    return guide


@pytest.mark.parametrize("kind", [autoguide.AutoDiagonalNormal, autoguide.AutoDAIS, in_a_list])
def test_other_guides_draw_about_their_own_loc(kind):
    guide = kind(model)
    handlers.seed(guide, 0)(Y)
    draw = handlers.seed(guide, 1)(Y)
    assert abs(draw["mu"] - guide.prototype_trace["mu"]["value"]) > 0.01
    assert off_support(draw["f"] - draw["mu"] * SHAPE) < 1e-4


def masked_and_joined():
    mu, scale = sample("mu", dist.Normal(3, 1)), sample("scale", dist.LogNormal())
    prior = GraphNormal(GRAPH, scale, mu * SHAPE).expand([2]).mask(np.ones(2, bool))
    with numpyro.plate("days", 3):
        sample("f", prior.to_event(1))


def autoregression():
    mu = sample("mu", dist.Normal(3, 1))

    def step(last, _):
        return sample("f", GraphNormal(GRAPH, 1.0, mu + last / 2)), None

    scan(step, jnp.zeros((2, 5)), None, length=3)


WRAPPED = {
    "to_event": (masked_and_joined, lambda draw: draw["mu"] * SHAPE),
    "scan": (
        autoregression,
        lambda draw: draw["mu"] + np.concatenate([np.zeros((1, 2, 5)), draw["f"][:-1]]) / 2,
    ),
}


@pytest.mark.parametrize("case", WRAPPED)
@pytest.mark.slow
def test_wrappers_keep_every_draw_about_its_own_loc(case):
    model, loc = WRAPPED[case]
    start = infer.init_to_value(values={"mu": 0.0})

    def moved(unconstrained):
        return jax.tree.map(lambda x: x + 1, unconstrained)

    @jax.jit
    def draws():
        info = util.initialize_model(KEY, model, init_strategy=start, validate_grad=False)
        found = [info.postprocess_fn(moved(info.param_info.z))]
        for kind in [autoguide.AutoNormal, autoguide.AutoDelta]:
            guide = kind(model, init_loc_fn=start)
            svi = SVI(model, guide, numpyro.optim.SGD(0.1), Trace_ELBO())
            state = svi.init(KEY).optim_state
            params = svi.constrain_fn(moved(svi.optim.get_params(state)))
            found += [guide.median(params), handlers.seed(handlers.substitute(guide, params), 1)()]
        return found

    for draw in draws():
        assert set(draw) <= {"mu", "scale", "f"}
        assert abs(draw["mu"]) > 0.01
        assert off_support(draw["f"] - loc(draw)) < 1e-4


def test_nuts_through_to_event_and_the_tools_that_read_its_draws():
    def joint(y=None):
        mu = sample("mu", dist.Normal(0, 10))
        f = sample("f", GraphNormal(GRAPH, 0.7, mu * SHAPE).expand([1]).to_event(1))
        sample("y", dist.Normal(f[0], 0.5).to_event(1), obs=y)

    kernel = NUTS(joint, init_strategy=infer.init_to_median)
    mcmc = MCMC(kernel, num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(KEY, Y)
    draws, (mean, cov) = mcmc.get_samples(), dense_posterior()
    assert set(draws) == {"mu", "f"}
    values = np.column_stack([draws["mu"], draws["f"][:, 0]])
    np.testing.assert_allclose(values.mean(0), mean, atol=0.03)
    np.testing.assert_allclose(np.cov(values.T), cov, atol=0.02)
    np.testing.assert_allclose(Predictive(joint, draws)(KEY)["y"].mean(0), mean[1:], atol=0.05)
    expected = stats.norm(values[:, 1:], 0.5).logpdf(Y).sum(1)
    np.testing.assert_allclose(infer.log_likelihood(joint, draws, Y)["y"], expected, rtol=1e-4)


def test_guides_that_cannot_follow_say_so():
    split = autoguide.AutoGuideList(model)
    for site in ["mu", "f"]:
        split.append(autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), expose=[site])))
    with pytest.raises(ValueError, match=r"does not draw 'mu'.*loc \+ sample"):
        handlers.seed(split, 0)(Y)

    def learned():
        sample("f", GraphNormal(GRAPH, loc=numpyro.param("level", 0.0)))

    def subsampled():
        with numpyro.plate("days", 4, subsample_size=2) as days:
            sample("f", GraphNormal(GRAPH, loc=jnp.arange(4.0)[days, None]))

    for refused, name in [(learned, "level"), (subsampled, "days")]:
        with pytest.raises(ValueError, match=f"does not draw '{name}'"):
            handlers.seed(autoguide.AutoNormal(refused), 0)()


@pytest.mark.parametrize("loss", [Trace_ELBO(), infer.TraceMeanField_ELBO()])
def test_a_guide_of_ones_own_must_draw_on_the_support(loss):
    def elbo(gap):
        def guide(y):
            mu = sample("mu", dist.Normal(5, 0.2))
            sample("f", GraphNormal(GRAPH, 0.5, mu * SHAPE + gap))

        return loss.loss(KEY, {}, model, guide, Y)

    on, off = jax.jit(jax.vmap(elbo))(np.array([[1.0, 0, -1, 0, 0], [1.0, 0, 0, 0, 0]]))
    assert np.isfinite(on) and np.isnan(off)


def test_a_transformed_site_needs_its_reparameterisation():
    def shifted():
        shift = dist.transforms.AffineTransform(sample("mu", dist.Normal()), 2.0)
        sample("f", dist.TransformedDistribution(GraphNormal(GRAPH), shift))

    with pytest.raises(ValueError, match="apply TransformReparam"):
        util.initialize_model(KEY, shifted)
    info = util.initialize_model(KEY, handlers.reparam(shifted, {"f": reparam.TransformReparam()}))
    draw = info.postprocess_fn(info.param_info.z)
    assert off_support(draw["f"] - draw["mu"]) < 1e-4


def test_float64_after_numpyro_has_run_in_float32():
    graph, loc, y = nx.path_graph(4), np.array([0.1, 0.2, 0.3, 0.4]), np.arange(4.0)

    def fixed(y):
        sample("y", dist.Normal(sample("f", GraphNormal(graph, loc=loc)), 0.5), obs=y)

    mcmc = MCMC(NUTS(fixed), num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.run(KEY, y)
    spread = np.linalg.pinv(nx.laplacian_matrix(graph).toarray())
    expected = loc + spread @ np.linalg.solve(spread + 0.25 * np.eye(4), y - loc)
    np.testing.assert_allclose(exact(fixed, y).mean["f"], expected, rtol=1e-12)
