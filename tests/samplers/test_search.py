"""`fit` on posteriors with several modes, against quadrature, and its warnings where it cannot."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from problems import multimodal
from scipy import stats

from ppl_inference import fit
from ppl_inference.model.prepare import prepare
from ppl_inference.samplers import importance, marginal_sampling, search
from ppl_inference.samplers.priors import PriorPoints
from ppl_inference.samplers.sweeps import resolve, sweep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

T = np.arange(200.0)
WAVES = np.sin(2 * np.pi * T / 5) + 0.6 * np.sin(2 * np.pi * T / 30)
WAVES += 0.5 * np.random.default_rng(2).normal(size=200)


def wave(xp, period):
    angle = 2 * np.pi * T[:, None] / period[..., None, :]
    return xp.concatenate([xp.sin(angle), xp.cos(angle)], -1)


def assert_right(problem):
    post = fit(problem.model)
    cdf, evidence = multimodal.gaps(problem, post)
    assert cdf < multimodal.CDF_GAP
    assert abs(evidence) < min(multimodal.EVIDENCE_GAP, 5 * post.log_evidence_error + 0.01)
    assert f"k̂ = {post.solution.chains.pareto_k:.2f}" in post.method
    return post


def test_a_narrow_main_mode_beats_a_wide_lesser_one():
    edges = 1 / np.linspace(1 / 2, 1 / 40, 10_001)
    post = assert_right(multimodal.regression(wave, WAVES, *multimodal.uniform(2, 40), edges))
    assert post.mean["theta"] == pytest.approx(5, abs=0.01)


def uneven_wave(period, span):
    """Two harmonics at 60 uneven times, so that twice the period is a lesser mode."""
    rng = np.random.default_rng(0)
    t = rng.uniform(0, span, 60)

    def columns(xp, theta):
        angle = 2 * np.pi * t[:, None] * np.array([1, 2]) / theta[..., None, :]
        return xp.concatenate([xp.sin(angle), xp.cos(angle)], -1)

    return columns, columns(np, np.array([period])) @ [1, 0, 0, 0.6] + rng.normal(0, 0.3, 60)


def test_a_period_at_the_short_end_of_a_uniform_prior_is_found():
    edges = np.linspace(1.149, 1.151, 401)
    assert_right(multimodal.regression(*uneven_wave(1.15, 600), *multimodal.uniform(1, 500), edges))


def test_ripples_that_cannot_be_resolved_give_a_warning_however_little_prior_they_hold(monkeypatch):
    monkeypatch.setattr(search.Effort, "at_cost", lambda *_: search.Effort(256, 20_000, True))
    edges = np.linspace(1, 2, 3)
    problem = multimodal.regression(*uneven_wave(1.15, 3000), *multimodal.uniform(1, 2000), edges)
    with pytest.warns(UserWarning, match="ripples too fine"):
        assert fit(problem.model, draws=200).log_evidence is None


@pytest.mark.parametrize(
    ("centre", "sd"), [(-20, 9), (0, 2e4)], ids=["seven prior sds out", "on a wide plateau"]
)
def test_a_narrow_peak_is_found_where_the_prior_has_little_mass(centre, sd):
    def pulse(xp, theta):
        return xp.exp(-2 * (T[:, None] / 2 - theta[..., None, :]) ** 2)

    y = 6 * pulse(np, np.array([43.0]))[:, 0] + np.random.default_rng(0).normal(0, 0.5, len(T))
    prior = dist.Normal(centre, sd), stats.norm(centre, sd).cdf
    assert_right(multimodal.regression(pulse, y, *prior, np.linspace(42, 44, 401)))


def test_every_combination_of_four_signs_is_found():
    assert "16 modes" in assert_right(multimodal.signs(np.random.default_rng(0), 4)).method


@pytest.mark.parametrize(
    ("family", "case"),
    [
        (multimodal.sinusoid, 3),
        (multimodal.change_point, 2),
        (multimodal.change_point, 6),
        (multimodal.change_point, 7),
    ],
    ids=["faint ripples", "plateaus", "pulses on a floor", "two steps"],
)
def test_rough_posteriors_match_quadrature(family, case):
    assert_right(family(np.random.default_rng(0), case))


def squared(prior, y=4.0, shift=0.0):
    def model():
        a = sample("a", prior) - shift
        sample("y", dist.Normal(a**2 + sample("b", dist.Normal(0, 0.1)), 0.1), obs=y)

    return model


@pytest.mark.parametrize(
    ("prior", "y", "shift"),
    [
        (dist.Normal(1000, 3), 4.0, 1000.0),
        (dist.Normal(3, 1), 400.0, 3.0),
        (dist.ImproperUniform(dist.constraints.real, (), ()), 900.0, 10.0),
    ],
    ids=["a prior far from zero", "modes 20 prior sds out", "a flat prior"],
)
def test_both_roots_are_found(prior, y, shift):
    draws = fit(squared(prior, y, shift)).sample(4000)["a"] - shift
    assert np.abs(draws).mean() == pytest.approx(y**0.5, rel=0.01)
    assert (draws > 0).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("seed", range(5))
def test_either_the_mean_or_the_noise_gives_way_when_prior_and_data_conflict(seed):
    y = np.array([30.0, 30.1])

    def model():
        mean = sample("a", dist.StudentT(2, 0, 0.1)) + sample("b", dist.Normal(0, 1e-6))
        sample("y", dist.Normal(mean, sample("noise", dist.HalfCauchy(0.1))), obs=y)

    a, noise = np.linspace(-20, 60, 8001)[:, None], np.geomspace(1e-2, 1e4, 200)
    logs = stats.norm.logpdf(y[0], a, noise) + stats.norm.logpdf(y[1], a, noise)
    mass = (np.exp(logs) * stats.halfcauchy.pdf(noise, 0, 0.1) * noise).sum(1)
    mass *= stats.t.pdf(a[:, 0], 2, 0, 0.1)
    found = (fit(model, seed=seed).sample(4000)["a"] > 15).mean()
    assert found == pytest.approx(mass[a[:, 0] > 15].sum() / mass.sum(), abs=0.04)


def test_endless_modes_give_a_warning_and_no_evidence(monkeypatch):
    monkeypatch.setattr(search, "MAX_MODES", 16)

    def model():
        a = sample("a", dist.Normal(0, 30))
        sample("y", dist.Normal(jnp.sin(a) + sample("b", dist.Normal(0, 0.1)), 0.1), obs=0.0)

    with pytest.warns(UserWarning, match="still finding new ones"):
        post = fit(model)
    assert "did not finish" in post.method
    assert post.log_evidence is None


@pytest.mark.parametrize(
    "limit", [(marginal_sampling, "_EFFICIENT", np.inf), (importance, "IMPORTANCE_LIMIT", 0)]
)
def test_nuts_does_not_sit_in_one_mode_silently(monkeypatch, limit):
    """One chain, so that R-hat cannot tell; after a failed proposal, and with none at all."""
    monkeypatch.setattr(*limit)
    with pytest.warns(UserWarning, match="NUTS does not move between them"):
        post = fit(squared(dist.Normal(0, 3), 25.0), chains=1, draws=300)
    assert post.method.startswith("NUTS")
    assert "do not cover the modes" in post.method


@pytest.mark.parametrize("others", [1, 16], ids=["importance sampling", "NUTS"])
def test_a_model_with_no_block_moves_to_the_main_mode(others):
    def model():
        sample("others", dist.LogNormal().expand([others]))
        period, size = sample("period", dist.Uniform(2, 40)), sample("size", dist.HalfNormal(1))
        sample("y", dist.Normal(size * jnp.sin(2 * np.pi * T / period), 0.7), obs=WAVES)

    assert fit(model, draws=200, chains=1).mean["period"] == pytest.approx(5, abs=0.01)


def test_nuts_on_a_whole_model_does_not_lack_a_mode_silently():
    def model():
        sample("many", dist.LogNormal().expand([16]))
        sample("y", dist.Normal(sample("root", dist.Normal(0, 3)) ** 2, 0.2), obs=9.0)

    with pytest.warns(UserWarning, match="a further mode"):
        assert "lack a mode" in fit(model, draws=200, chains=1).method


def test_a_line_is_refined_until_each_ripple_shows():
    def density(points):
        return np.cos(2 * np.pi * points[:, 0])

    rng = np.random.default_rng(0)
    (coarse,) = sweep(density, np.zeros(1), {0: np.sort(rng.uniform(0.5, 700.5, 256))})
    line, resolved = resolve(density, coarse, 50_000, rng)
    assert resolved
    assert len(line.peaks()) > 0.98 * np.ptp(line.places)
    assert not resolve(density, coarse, 1000, rng)[1]


def test_prior_points_follow_the_prior_and_the_sites_above_it():
    def model():
        level = sample("level", dist.Normal(500, 10))
        sample("child", dist.Normal(level, 1))
        sample("scale", dist.InverseGamma(3, 100))
        sample("rate", dist.Gamma(25, 4))
        sample("shares", dist.Dirichlet(np.ones(3)))
        sample("flat", dist.Normal().mask(False))

    names = ["child", "scale", "rate", "shares", "flat"]
    points = PriorPoints(prepare(model, (), {}), names)(np.random.default_rng(0), 1000)
    assert points.shape == (1000, 6)
    assert np.isfinite(points).all()
    found = points[:, 0], np.exp(points[:, 1]), np.exp(points[:, 2])
    wanted = stats.norm(500, 101**0.5), stats.invgamma(3, scale=100), stats.gamma(25, scale=1 / 4)
    for values, prior in zip(found, wanted, strict=True):
        assert stats.kstest(values, prior.cdf).statistic < 0.12
