"""Each Gaussian family, against the Hessian of NumPyro's own density, also under handlers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from generator import sites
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


PATH = np.eye(4, k=1) + np.eye(4, k=-1)
SD = np.array([[0.5, 1.0], [1.5, 2.0]])  # a batch of two axes, which shows one that is transposed
EXAMPLES = {  # one for each family, from a mean of four entries
    dist.Normal: lambda m: dist.Normal(m, SD[..., None]),
    dist.LogNormal: lambda m: dist.LogNormal(m, SD[..., None]),
    dist.MultivariateNormal: lambda m: dist.MultivariateNormal(m, S * SD[..., None, None]),
    dist.LowRankMultivariateNormal: lambda m: dist.LowRankMultivariateNormal(
        m, A[:, :2] * SD[..., None, None], np.ones(4)
    ),
    dist.GaussianRandomWalk: lambda m: dist.GaussianRandomWalk(SD, 4),
    dist.ZeroSumNormal: lambda m: dist.ZeroSumNormal(0.7, (4,)),
    dist.CAR: lambda m: dist.CAR(m, 0.6, SD, PATH),
}


@pytest.mark.parametrize("kind", FAMILIES, ids=lambda kind: kind.__name__)
def test_each_family_is_solved_documented_and_generated(kind):
    def model():
        fn = EXAMPLES[kind](sample("mean", dist.Normal(Y, 1)))
        if not FAMILIES[kind].objection(fn, False):
            sample("seen", dist.Normal(sample("latent", fn), 1), obs=np.broadcast_to(Y, fn.shape()))
        if not FAMILIES[kind].objection(fn, True):
            sample("observed", fn, obs=np.broadcast_to(np.exp(Y), fn.shape()))

    assert_solved(model)
    assert f"`{kind.__name__}`" in (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert kind is dist.Normal or kind.__name__ in str([*sites.LATENT, *sites.OBSERVED])


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.moments])
def test_the_moments_of_a_family_are_those_of_its_draws(kind):
    fn = EXAMPLES[kind](Y)
    mean, sd = FAMILIES[kind].moments(fn)
    scores = (np.asarray(fn.sample(jax.random.key(0), (20_000,))) - mean) / sd
    assert abs(scores.mean(0)).max() < 0.03
    assert abs(scores.std(0) - 1).max() < 0.02


@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        (lambda: dist.CAR(Y, 0.5, 1.0, jnp.asarray(PATH)), "not one NumPy or sparse array"),
        (lambda: dist.MatrixNormal(A, np.eye(4), np.eye(4)), "not among the Gaussian families"),
    ],
)
def test_a_gaussian_that_is_not_solved_is_told_why(prior, reason):
    assert reason in analyze(lambda: sample("w", prior())).reasons["w"]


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
