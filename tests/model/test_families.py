"""The rows of Gaussian sites under handlers."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from oracle import by_autodiff

from ppl_inference import exact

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
