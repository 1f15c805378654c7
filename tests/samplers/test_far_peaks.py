"""A column in tiny units, whose coefficient only a heavy-tailed prior lets grow far enough."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from ppl_inference import fit

# A horseshoe's funnels remain in any form of the whole model.
pytestmark = pytest.mark.filterwarnings("ignore:NUTS did not mix")


@pytest.mark.parametrize("columns", [3, pytest.param(17, marks=pytest.mark.slow)])
def test_a_horseshoe_reaches_a_column_in_tiny_units(columns):
    def horseshoe(X, y):
        scales = numpyro.sample("scales", dist.HalfCauchy(0.1).expand([X.shape[1]]))
        w = numpyro.sample("w", dist.Normal(0, scales))
        numpyro.sample("y", dist.Normal(X @ w, numpyro.sample("sd", dist.HalfNormal(2))), obs=y)

    rng = np.random.default_rng(3)
    X = rng.normal(size=(80, columns))
    y = 2 * X[:, 0] + rng.normal(size=80)
    post = fit(horseshoe, X * np.r_[1e-6, np.ones(columns - 1)], y, draws=300, chains=2)
    assert post.mean["w"][0] * 1e-6 == pytest.approx(X[:, 0] @ y / (X[:, 0] @ X[:, 0]), abs=0.1)


@pytest.mark.parametrize("columns", [1, pytest.param(34, marks=pytest.mark.slow)])
def test_so_does_a_centred_one_with_a_binary_outcome(columns):
    def horseshoe(X, y):
        scales = numpyro.sample("scales", dist.HalfCauchy(0.01).expand([X.shape[1]]))
        w = numpyro.sample("w", dist.Normal(0, scales))
        numpyro.sample("y", dist.Bernoulli(logits=X @ w), obs=y)

    rng = np.random.default_rng(3)
    X = rng.normal(size=(200, columns))
    y = (2 * X[:, 0] + rng.logistic(size=200) > 0) * 1
    post = fit(horseshoe, X * np.r_[1e-6, np.ones(columns - 1)], y, draws=200, chains=2)
    slopes = np.linspace(0.5, 5, 400)  # where the prior of w falls as its inverse square
    logs = -np.logaddexp(0, -np.outer(slopes, X[:, 0] * (2 * y - 1))).sum(1) - 2 * np.log(slopes)
    expected = np.average(slopes, weights=np.exp(logs - logs.max()))
    assert post.mean["w"][0] * 1e-6 == pytest.approx(expected, abs=0.2)


def test_a_cauchy_coefficient_gets_there_with_its_evidence():
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Cauchy(0, 2.5)) * x), obs=y)

    rng = np.random.default_rng(3)
    x, slopes = rng.normal(size=100), np.linspace(0.5, 2.5, 401)
    y = 1.5 * x + rng.normal(size=100)
    logs = stats.norm.logpdf(y, slopes[:, None] * x).sum(1) + stats.cauchy.logpdf(slopes, 0, 2.5e-6)
    post = fit(model, x * 1e-6, y)
    assert post.mean["w"] * 1e-6 == pytest.approx(special.softmax(logs) @ slopes, abs=0.01)
    assert post.log_evidence == pytest.approx(special.logsumexp(logs, b=0.005), abs=0.03)


@pytest.mark.parametrize("degrees", [np.inf, pytest.param(5, marks=pytest.mark.slow)])
def test_the_scale_of_many_slopes_gets_there(degrees):
    def model(x, y):
        scale = numpyro.sample("scale", dist.HalfCauchy(1))
        prior = dist.StudentT(degrees, 0, scale) if degrees < np.inf else dist.Normal(0, scale)
        slopes = numpyro.sample("slopes", prior.expand([20, 1]))
        numpyro.sample("y", dist.Poisson(jnp.exp(slopes * x)), obs=y)

    rng = np.random.default_rng(2)
    x, slopes, scales = rng.normal(size=(20, 20)), np.linspace(-4, 4, 401), np.linspace(0.1, 2, 96)
    y = rng.poisson(np.exp(rng.normal(0, 0.6, (20, 1)) * x))
    groups = np.exp(stats.poisson.logpmf(y, np.exp(slopes[:, None, None] * x)).sum(2))
    logs = np.log(stats.t.pdf(slopes, degrees, 0, scales[:, None]) @ groups).sum(1)
    expected = special.softmax(logs - 2 * np.log(scales)) @ scales
    post = fit(model, x * 1e-6, y, draws=500, chains=2)
    assert post.mean["scale"] * 1e-6 == pytest.approx(expected, abs=0.05)
