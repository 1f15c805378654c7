"""NaN observations and `obs_mask`, and models that only look as if they had them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan

from ppl_inference import exact, fit

rng = np.random.default_rng(0)
Y, SEEN = rng.normal(1, 2, 12), np.arange(12) % 3 > 0


@pytest.mark.parametrize("scale", [0.5, np.linspace(0.2, 3, 12), np.array([[0.5], [2.0]])])
def test_the_unused_entries_of_obs_mask_leave_a_scaled_posterior_alone(scale):
    def model(mask):
        sd = sample("v", dist.InverseGamma(3.0, 3.0)) ** 0.5
        mu = sample("mu", dist.Normal(0, sd))
        with numpyro.plate("n", 12), handlers.scale(scale=scale):
            sample("y", dist.Normal(mu, sd), obs=Y, obs_mask=mask)

    wanted, found = exact(model, None), exact(model, np.ones(12, bool))
    assert found.mean["v"] == pytest.approx(wanted.mean["v"], rel=1e-12)
    assert found.log_evidence == pytest.approx(wanted.log_evidence, rel=1e-12)


def test_obs_mask_inside_scan_infers_what_is_missing():
    def model():
        mu = sample("mu", dist.Normal())

        def step(_, row):
            return None, sample("y", dist.Normal(mu, 1), obs=row[0], obs_mask=row[1])

        scan(step, None, (jnp.asarray(Y), jnp.asarray(SEEN)))

    mu = Y[SEEN].sum() / (SEEN.sum() + 1)
    np.testing.assert_allclose(exact(model).mean["y"], np.where(SEEN, Y, mu))


def test_a_users_own_site_named_unobserved_keeps_its_mask():
    def model():
        sample("x_observed", dist.Normal(sample("a", dist.Normal()), 1), obs=np.zeros(2))
        x = numpyro.deterministic("x", sample("x_unobserved", dist.Normal().mask(False)))
        sample("y", dist.Normal(x, 1), obs=10.0)

    assert exact(model).mean["x_unobserved"] == pytest.approx(10)


@pytest.mark.parametrize("backend", [exact, fit])
def test_a_missing_covariate_is_not_read_as_zero(backend):
    def model(x, y):
        x = sample("x", dist.Normal(sample("mu", dist.Normal()), 1), obs=x)
        sample("y", dist.Normal(sample("b", dist.Normal()) * x, 0.5), obs=y)

    with pytest.raises(ValueError, match=r"missing value of 'x'.*obs_mask"):
        backend(model, np.where(SEEN, Y, np.nan), 2 * Y)


def test_a_random_parameter_is_the_same_on_every_run():
    def model(x, y=None, noise=None):
        features = numpyro.param("features", lambda key: jax.random.normal(key, (8,)))
        w = sample("w", dist.Normal().expand([8]))
        noise = noise or sample("noise", dist.HalfNormal(1))
        sample("y", dist.Normal(jnp.tanh(x[:, None] * features) @ w, noise), obs=y)

    x = np.linspace(-2, 2, 30)
    for noise in (0.1, None):
        new = fit(model, x, np.sin(x) + 0.1 * np.cos(50 * x), noise=noise).predict(x)
        np.testing.assert_allclose(new.mean["y"], np.sin(x), atol=0.15)
        np.testing.assert_allclose(new.sample(500)["y"].mean(0), np.sin(x), atol=0.15)


def test_draws_from_the_models_own_key_are_those_of_stock_numpyro_or_refused():
    key = jax.random.key(0)

    def model(dtype):
        feature = jax.random.uniform(key, dtype=dtype)
        sample("y", dist.Normal(sample("w", dist.Normal()) * feature, 1), obs=1.0)

    feature = float(jax.random.uniform(key))
    assert exact(model, "float32").mean["w"] == pytest.approx(feature / (1 + feature**2))
    with pytest.raises(ValueError, match="Draw them outside the model"):
        exact(model, None)
    with jax.enable_x64(True):
        feature = float(jax.random.uniform(key))
        assert exact(model, None).mean["w"] == pytest.approx(feature / (1 + feature**2))


def test_a_model_may_be_an_unhashable_object_that_holds_float32():
    @dataclass
    class Model:
        x: np.ndarray

        def __call__(self, y):
            sample("y", dist.Normal(sample("w", dist.Normal()) * self.x, 1), obs=y)

    post = exact(Model(np.arange(3, dtype=np.float32)), np.arange(3.0))
    assert post.mean["w"] == pytest.approx(5 / 6)


@pytest.mark.parametrize("form", ["plate", "scaled", "scan"])
def test_obs_mask_on_a_positive_site_counts_only_what_was_seen(form):
    y, seen = np.exp(np.random.default_rng(0).normal(size=6)), np.arange(6) % 3 > 0
    weight = 2.0 if form == "scaled" else 1.0

    def model():
        fn = dist.LogNormal(numpyro.sample("b", dist.Normal()), 1)
        if form == "scan":
            scan(lambda c, x: (c, numpyro.sample("y", fn, obs=x[0], obs_mask=x[1])), 0, (y, seen))
            return
        with numpyro.plate("row", 6), numpyro.handlers.scale(scale=np.where(seen, weight, 1.0)):
            numpyro.sample("y", fn, obs=y, obs_mask=seen)

    post, precision = fit(model), 1 + weight * seen.sum()
    assert post.mean["b"] == pytest.approx(weight * np.log(y[seen]).sum() / precision, abs=0.05)
    assert post.std["b"] == pytest.approx(precision**-0.5, rel=0.08)
