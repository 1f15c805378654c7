"""The rows of Gaussian sites under handlers."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from oracle import by_autodiff

from ppl_inference import analyze, exact
from ppl_inference.model.families import FAMILIES, Family, Residuals

rng = np.random.default_rng(0)
A, Y = rng.normal(size=(4, 4)), rng.normal(size=4)
S = A @ A.T + 4 * np.eye(4)


def assert_solved(model):
    post, (means, covs, evidence) = exact(model), by_autodiff(model)
    for site in covs:
        np.testing.assert_allclose(post.mean[site], means[site], atol=1e-10)
        np.testing.assert_allclose(post.cov(site), covs[site], atol=1e-10)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-10)


@pytest.mark.parametrize("shape", [(4,), (3, 1), (3, 4)])
@pytest.mark.parametrize("handler", ["scale", "mask"])
def test_a_weight_larger_than_a_site_counts_its_density_once_for_each_entry(handler, shape):
    weight = np.random.default_rng(1).uniform(0.1, 2, shape)

    def model():
        with handlers.scale(scale=weight):
            a = sample("a", dist.Normal(0.5, 1))
            b = sample("b", dist.MultivariateNormal(Y, S))
            c = sample("c", dist.Normal(a, 1).expand([2]).to_event(1))
            sample("y", dist.Normal(a + b + c[0], 1).mask(Y > 0), obs=Y)
        with (
            handlers.mask(mask=weight > 0.5) if handler == "mask" else handlers.scale(scale=weight)
        ):
            sample("z", dist.LogNormal(a, 1), obs=2.0)

    assert_solved(model)


class Shifted(dist.Normal):
    """N(loc + 1, scale²), which no entry of the table covers."""

    def log_prob(self, value):
        return super().log_prob(value - 1)

    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) + 1

    @property
    def mean(self):
        return super().mean + 1


@pytest.mark.parametrize("moments", [None, lambda fn: (fn.loc + 1, fn.scale)])
def test_one_entry_in_the_table_adds_a_family(moments, monkeypatch):
    def model(y=None):
        sample("y", Shifted(sample("a", dist.Normal()), 1.0).expand([4]), obs=y)

    assert analyze(model, Y).sampled_sites == ("a",)
    family = Family(lambda fn, value: Residuals(fn.loc + 1 - value, fn.scale), moments=moments)
    monkeypatch.setitem(FAMILIES, Shifted, family)
    assert analyze(model, Y).exact_sites == ("a",)
    post, mean = exact(model, Y), (Y - 1).sum() / 5
    assert post.mean["a"] == pytest.approx(mean, abs=1e-12)
    # Without moments the prediction comes from 4,000 draws, with a standard error of 0.007.
    predicted, tolerance = post.predict(), 1e-12 if moments else 0.03
    np.testing.assert_allclose(predicted.mean["y"], mean + 1, atol=tolerance)
    np.testing.assert_allclose(predicted.std["y"], 1.2**0.5, atol=tolerance)
