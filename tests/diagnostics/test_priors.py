"""An unnormalised prior gives no prior draws and no Bayes factor."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from diagnostics.cases import from_draws, line, line_data
from numpyro import handlers, sample
from scipy import stats

from ppl_inference import compare, exact
from ppl_inference.diagnostics.priors import unnormalised_sites
from ppl_models import linear_regression

X, Y = line_data(rows=10, columns=2)
PRIOR = dist.Normal().expand([2])
DRAWS = {"a": np.zeros((1, 4)), "w": np.random.default_rng(0).normal(size=(1, 4, 2))}


def scaled(_):
    with handlers.scale(scale=0.5):
        return sample("w", PRIOR)


def penalised(_):
    w = sample("w", PRIOR)
    numpyro.factor("penalty", -(w @ w))
    return w


def with_prior(prior):
    def model(X, y):
        sample("y", dist.Normal(X @ prior(sample("a", dist.Normal())), 0.5), obs=y)

    return model


@pytest.mark.parametrize(
    ("prior", "sites"),
    [
        (lambda a: sample("w", dist.Normal(a, 1).expand([2])), ()),
        (lambda a: sample("w", PRIOR.mask(jnp.arange(2) >= 0)), ()),
        (lambda a: sample("w", PRIOR.mask(jnp.arange(2) > 0)), ("w",)),
        (lambda a: sample("w", PRIOR.mask(a < 1)), ("w",)),
        (lambda a: sample("w", dist.ImproperUniform(dist.constraints.real, (2,), ())), ("w",)),
        (scaled, ("w",)),
        (penalised, ("penalty",)),
    ],
    ids=["proper", "mask of ones", "computed mask", "latent mask", "flat", "scaled", "factor"],
)
def test_unnormalised_sites_are_found_without_a_structure(prior, sites):
    assert unnormalised_sites(from_draws(with_prior(prior), (X, Y), DRAWS)) == sites


def test_the_log_prior_honours_masks_and_scales():
    model = with_prior(handlers.mask(scaled, np.array([False, True])))
    tree = from_draws(model, (X, Y), DRAWS).to_arviz(sites="a", predictive=False)
    assert "prior" not in tree
    np.testing.assert_allclose(tree.log_prior["w"], stats.norm.logpdf(DRAWS["w"]) * [0, 0.5])


def test_an_unnormalised_prior_has_no_evidence_to_show():
    proper = exact(line, X, Y)
    listed = replace(proper, structure=replace(proper.structure, flat_sites=("w",)))
    table = compare({"proper": proper, "listed": listed, "scaled": exact(with_prior(scaled), X, Y)})
    assert list(table["log_bayes_factor"].dropna().index) == ["proper"]
    assert "evidence" in repr(proper) and "evidence" not in repr(listed)
    tree = listed.to_arviz(draws=10, log_likelihood=False, log_prior=False)
    assert not {"prior", "prior_predictive"} & set(tree.children)
    assert "log_evidence" not in tree.posterior.attrs


def test_the_default_regression_prior_is_not_drawn_or_compared():
    post = exact(linear_regression, X, Y)
    table = compare({"default": post, "own": exact(line, X, Y)})
    assert list(table["log_bayes_factor"].dropna().index) == ["own"]
    assert set(post.update(X, Y).to_arviz(draws=10).children) == {"posterior"}
    draws = {site: x[None] for site, x in post.sample(4).items()}
    for result in (post, from_draws(linear_regression, (X, Y), draws)):
        tree = result.to_arviz(draws=10, predictive=False, log_likelihood=False, log_prior=False)
        assert "prior" not in tree
    assert unnormalised_sites(from_draws(partial(linear_regression, noise_scale=1), (X, Y), draws))


def test_missing_observations_are_no_part_of_the_prior():
    def model(y):
        level = sample("level", dist.Normal())
        with numpyro.plate("row", 10):
            sample("y", dist.Normal(level, 1), obs=y, obs_mask=np.arange(10) > 2)

    tree = exact(model, Y).to_arviz(draws=10, predictive=False, log_likelihood=False)
    assert "prior" in tree and list(tree.log_prior.data_vars) == ["level"]
