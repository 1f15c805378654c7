"""`exact` and `fit` against NumPyro's density, with faults planted in the reader."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample

from ppl_inference import NotConjugateError, exact, fit, nuts
from ppl_inference.model import families, self_check
from ppl_inference.tracing import interpreter, program

rng = np.random.default_rng(0)
X = np.linspace(0, 10, 40)
Y = 1 + 2 * np.sqrt(np.maximum(X - 1, 0)) + rng.normal(0, 0.3, 40)
SHORT = {"draws": 200, "chains": 2, "progress": False}


def model(x, y, noise=None):
    w = sample("w", dist.Normal(0, 5).expand([2]))
    noise = noise or sample("noise", dist.HalfNormal(1))
    with handlers.scale(scale=0.5):
        sample("y", dist.Normal(w[0] - w[1] * jnp.tanh(x), noise), obs=y)


def drop_the_weights(monkeypatch):
    rows = families.residuals_of
    monkeypatch.setattr(families, "residuals_of", lambda *given: rows(*given)._replace(power=1.0))


def subtract_as_add(monkeypatch):
    monkeypatch.setattr(interpreter, "_MINUS", np.asarray(1.0))


def spoil_a_numpy_form(monkeypatch):
    form = program.numpy_form
    monkeypatch.setattr(self_check, "_confirmed", set())
    monkeypatch.setattr(
        program, "numpy_form", lambda e: np.arctan if e.primitive.name == "tanh" else form(e)
    )


FAULTS = [drop_the_weights, subtract_as_add, spoil_a_numpy_form]


@pytest.mark.parametrize("plant", FAULTS)
def test_exact_refuses_what_it_has_misread(plant, monkeypatch):
    assert exact(model, X, Y, 0.3).method.startswith("exact")
    plant(monkeypatch)
    with pytest.raises(NotConjugateError, match=r"NumPyro's own density.*Use fit"):
        exact(model, X, Y, 0.3)


@pytest.mark.parametrize("plant", FAULTS)
def test_fit_samples_the_untouched_model_and_says_why(plant, monkeypatch):
    wanted = nuts(model, X, Y, **SHORT)
    plant(monkeypatch)
    with pytest.warns(UserWarning, match="NumPyro's own density"):
        post = fit(model, X, Y, **SHORT)
    assert post.method.startswith("nuts (what was read")
    assert not post.structure.exact_sites
    np.testing.assert_allclose(post.mean["w"], wanted.mean["w"])


def test_a_fault_that_shows_only_in_the_priors_range_is_caught(monkeypatch):
    rows = families.residuals_of

    def floored(*given):
        found = rows(*given)
        return found._replace(scale=jnp.where(found.scale < 0.5, np.nan, found.scale))

    assert "importance" in fit(model, X, 3 * Y, **SHORT).method
    monkeypatch.setattr(families, "residuals_of", floored)
    with pytest.warns(UserWarning, match="in the prior's range"):
        fit(model, X, 3 * Y, **SHORT)


def test_an_ill_conditioned_covariance_is_no_fault():
    factor = 100 * rng.normal(size=(40, 2))

    def low_rank(y):
        f = sample("f", dist.LowRankMultivariateNormal(np.zeros(40), factor, np.full(40, 1e-6)))
        sample("y", dist.Normal(f, 1), obs=y)

    cov = factor @ factor.T + 1e-6 * np.eye(40)
    wanted = cov @ np.linalg.solve(cov + np.eye(40), Y)
    np.testing.assert_allclose(exact(low_rank, Y).mean["f"], wanted, atol=1e-7)


@pytest.mark.parametrize("noise", [1e-4, None])
def test_rounding_where_large_numbers_cancel_is_no_fault(noise):
    def shifted(x, y):
        sd = noise or sample("noise", dist.HalfNormal(1e-3))
        sample("y", dist.Normal(1e10 + sample("w", dist.Normal(0, 5)) * x, sd), obs=y)

    post = fit(shifted, X, 1e10 + 2 * X + 1e-4 * np.cos(np.arange(40)))
    assert post.structure.exact_sites == ("w",)
    assert post.mean["w"] == pytest.approx(2, abs=1e-5)
