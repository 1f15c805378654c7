"""What lies far out: rounding error that looks like a mode, a plateau, and a heavy tail."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

from ppl_inference import ImproperPosteriorError, fit

COUNTS = np.random.default_rng(1).poisson(5, 30)
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def test_a_negative_binomial_is_not_drawn_to_shapes_at_which_numpyro_loses_its_digits():
    def model():
        mean, shape = sample("mean", dist.Normal(0, 3)), sample("shape", dist.Normal(0, 8))
        sample("y", dist.NegativeBinomial2(jnp.exp(mean), jnp.exp(shape)), obs=COUNTS)

    b, k = np.meshgrid(np.linspace(1, 2.5, 100), np.linspace(-5, 60, 400))
    logs = stats.norm.logpdf(b, 0, 3) + stats.norm.logpdf(k, 0, 8)
    for y in COUNTS:
        logs += sum(np.log1p(j / np.exp(k)) for j in range(y)) + y * b
        logs -= (np.exp(k) + y) * np.log1p(np.exp(b - k))
    post, mass = fit(model), special.softmax(logs)
    assert post.mean["mean"] == pytest.approx((mass * b).sum(), abs=0.01)
    assert post.mean["shape"] == pytest.approx((mass * k).sum(), abs=0.4)


def lapses():
    chance = 0.01 + 0.98 / (1 + jnp.exp(-sample("flat", FLAT)))
    sample("y", dist.Bernoulli(chance), obs=np.arange(100) % 2)


def vanishing_effects():
    effects = jnp.exp(sample("flat", FLAT)) * sample("u", dist.Normal().expand([30]))
    sample("y", dist.Poisson(jnp.exp(1 + effects)), obs=COUNTS)


@pytest.mark.parametrize("model", [lapses, vanishing_effects])
def test_a_plateau_under_a_flat_prior_is_improper(model):
    with pytest.raises(ImproperPosteriorError, match="'flat' has a flat prior"):
        fit(model)


def test_a_heavy_tail_is_not_cut_off():
    def model():
        slope = sample("slope", dist.Cauchy(0, 2.5))
        sample("y", dist.Bernoulli(logits=slope * np.array([0.5, 1, 2] * 2)), obs=np.ones(6, int))

    post = fit(model)
    assert post.method.startswith("NUTS (importance sampling cut off a heavy tail")
    assert post.sample(4000)["slope"].max() > 303  # the 99% quantile, by quadrature
