"""Likelihoods that are not Gaussian, against quadrature and against the exact Gaussian route."""

import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from problems import likelihoods
from scipy import special, stats

from ppl_inference import analyze, fit
from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.rows.joint import Joint
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers.approximate import run
from ppl_inference.samplers.approximate.density import Unsuited
from ppl_inference.samplers.convergence import by_parameter, ess
from ppl_inference.tracing import batching
from ppl_models import GraphNormal

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(24), 3)
X = RNG.normal(size=72)
ETA = 0.3 + RNG.normal(size=24)[GROUP]
COUNTS, YES = RNG.poisson(np.exp(ETA)), RNG.binomial(1, special.expit(ETA))
REAL, LEVELS = ETA + 0.7 * RNG.standard_t(5, 72), np.digitize(ETA + RNG.logistic(size=72), [-1, 1])
GAPPY = np.where(np.arange(72) % 5, COUNTS, np.nan)


# Each is a site for the predictor, and SciPy's log density of it.
CASES = {
    "Poisson": (
        lambda eta: sample("y", dist.Poisson(jnp.exp(eta)), obs=COUNTS),
        lambda eta: stats.poisson.logpmf(COUNTS, np.exp(eta)),
    ),
    "Poisson with gaps": (
        lambda eta: sample("y", dist.Poisson(jnp.exp(eta)), obs=GAPPY),
        lambda eta: np.nan_to_num(stats.poisson.logpmf(GAPPY, np.exp(eta))),
    ),
    "probit": (
        lambda eta: sample("y", dist.Bernoulli(dist.Normal().cdf(eta)), obs=YES),
        lambda eta: stats.norm.logcdf((2 * YES - 1) * eta),
    ),
    "ordinal": (
        lambda eta: sample("y", dist.OrderedLogistic(eta, np.array([-1.0, 1])), obs=LEVELS),
        lambda eta: np.log(
            stats.logistic.cdf(np.array([-1, 1, np.inf])[LEVELS] - eta)
            - stats.logistic.cdf(np.array([-np.inf, -1, 1])[LEVELS] - eta)
        ),
    ),
    "Student-t": (
        lambda eta: sample("y", dist.StudentT(5, eta, 0.7), obs=REAL),
        lambda eta: stats.t.logpdf(REAL, 5, eta, 0.7),
    ),
    "log-variance": (
        lambda eta: sample("y", dist.Normal(0, jnp.exp(eta / 2)), obs=REAL),
        lambda eta: stats.norm.logpdf(REAL, 0, np.exp(eta / 2)),
    ),
    "factor": (
        lambda eta: numpyro.factor("y", YES * eta - jnp.logaddexp(0, eta)),
        lambda eta: stats.bernoulli.logpmf(YES, special.expit(eta)),
    ),
}


def grouped(observe, centred=True):
    sd = sample("sd", dist.HalfNormal(1))
    u = sample("u", dist.Normal(0, sd if centred else 1).expand([24]))
    observe(0.3 + (u if centred else sd * u)[GROUP])


def by_quadrature(log_density):
    """The evidence, and the means and sds of `sd` and of each group's effect."""
    sds, (nodes, weights) = (np.arange(200) + 0.5) / 50, special.roots_hermitenorm(120)
    u = sds[:, None] * nodes
    with np.errstate(all="ignore"):
        terms = np.exp(log_density(0.3 + u[..., None]).reshape(*u.shape, 24, 3).sum(-1))
    terms = np.nan_to_num(terms) * weights[:, None] / weights.sum()
    mass = stats.halfnorm.pdf(sds) * terms.sum(1).prod(1) / 50
    powers = [
        mass @ np.c_[sds**p, np.einsum("sn,sng->sg", u**p, terms) / terms.sum(1)] / mass.sum()
        for p in (1, 2)
    ]
    return np.log(mass.sum()), powers[0], np.sqrt(powers[1] - powers[0] ** 2)


def assert_matches(x, mean, sd):
    """Within four and a half of the errors that the chains' own effective sizes give."""
    squares = (x - mean[:, None, None]) ** 2
    assert ess(x).min() > 500
    assert (abs(x.mean((1, 2)) - mean) < 4.5 * sd / np.sqrt(ess(x))).all()
    error = squares.std((1, 2)) / np.sqrt(ess(squares))
    assert (abs(squares.mean((1, 2)) - sd**2) < 4.5 * error).all()


@pytest.fixture(params=["importance sampling from", "Hamiltonian chains in"])
def method(request, monkeypatch):
    """Each of the two samplers, whatever it costs."""
    monkeypatch.setattr(run, "_MOST_THINNING", 50 * request.param.startswith("importance"))
    monkeypatch.setattr(run, "MAX_K", np.inf)
    return request.param


def test_weights_with_a_heavy_tail_give_no_evidence(monkeypatch):
    assert fit(grouped, CASES["probit"][0]).log_evidence is not None
    monkeypatch.setattr(run, "pareto_k", lambda _: 0.8)
    assert fit(grouped, CASES["probit"][0]).log_evidence is None


@pytest.mark.filterwarnings("error")
def test_a_missing_count_within_an_event_gives_no_warning():
    def model(y):
        sample(
            "y", dist.Poisson(jnp.exp(sample("a", dist.Normal(0, 3)))).expand([3]).to_event(), obs=y
        )

    post = fit(model, GAPPY.reshape(24, 3))
    assert post.mean["a"] == pytest.approx(np.log(np.nanmean(GAPPY)), abs=0.02)


@pytest.mark.parametrize("name", CASES)
def test_group_effects_and_the_evidence_match_quadrature(name, method):
    observe, log_density = CASES[name]
    post, (evidence, mean, sd) = fit(grouped, observe), by_quadrature(log_density)
    assert post.method.startswith(method)
    draws = post.solution.chains.draws
    assert_matches(np.concatenate([by_parameter(draws["sd"]), by_parameter(draws["u"])]), mean, sd)
    if method.startswith("importance"):
        assert post.log_evidence == pytest.approx(evidence, abs=4.5 * post.log_evidence_error)


def test_a_compiled_likelihood_and_the_other_form_give_the_same(monkeypatch):
    monkeypatch.setattr(batching, "_COMPILING", -np.inf)
    observe, log_density = CASES["Poisson"]
    draws = fit(grouped, observe, False).solution.chains.draws
    effects = draws["sd"][..., None] * draws["u"]
    found = np.concatenate([by_parameter(draws["sd"]), by_parameter(effects)])
    assert_matches(found, *by_quadrature(log_density)[1:])


class Disguised(dist.Normal):
    """A subclass is not read as Gaussian."""


@pytest.mark.parametrize("prior", ["two rings", "walk", "zero sum"])
def test_a_disguised_gaussian_gives_what_the_exact_block_gives(prior, method):
    rings = nx.disjoint_union(nx.cycle_graph(10), nx.cycle_graph(14))

    def model(family):
        sd, noise = sample("sd", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))
        field = {
            "two rings": lambda: GraphNormal(rings, sd),
            "walk": lambda: dist.GaussianRandomWalk(sd, 24),
            "zero sum": lambda: dist.ZeroSumNormal(sd, (24,)),
        }[prior]()
        mean = sample("w", dist.Normal()) * X + sample("level", dist.Normal())
        sample("y", family(mean + sample("u", field)[GROUP], noise), obs=REAL)

    post, wanted = fit(model, Disguised), fit(model, dist.Normal)
    assert post.method.startswith(method) and "integrated out" in wanted.method
    assert abs(likelihoods.gaps(*(p.solution.chains.draws for p in (post, wanted)))).max() < 4.5
    if method.startswith("importance"):
        assert post.log_evidence == pytest.approx(wanted.log_evidence, abs=0.12)


def on_a_grid(log_density, a, b):
    """The means and sds of two parameters."""
    grid = np.stack(np.meshgrid(a, b), -1).reshape(-1, 2)
    mass = special.softmax(log_density(*grid.T[..., None]))
    return mass @ grid, np.sqrt(mass @ (grid - mass @ grid) ** 2)


@pytest.mark.parametrize("padding", [0, 20], ids=["small", "large"])
def test_separated_data(padding):
    def model():
        w = sample("w", dist.Normal(0, 10).expand([2 + padding]))
        sample("y", dist.Bernoulli(logits=w[0] + w[1] * X), obs=1 * (X > 0))

    def log_density(a, b):
        return special.log_expit(np.sign(X) * (a + b * X)).sum(1) - (a**2 + b**2)[:, 0] / 200

    found = by_parameter(fit(model).solution.chains.draws["w"])[:2]
    assert_matches(found, *on_a_grid(log_density, np.linspace(-9, 9, 150), np.linspace(0, 60, 150)))


def two_levels(padding):
    level = sample("w", dist.Normal(0, 10).expand([1 + padding]))[0]
    sample("y", dist.StudentT(4, level, 0.1), obs=np.repeat([-3.0, 3.0], 6))


def test_a_small_robust_model_gets_both_modes():
    assert np.mean(fit(two_levels, 0).sample(4000)["w"] > 0) == pytest.approx(0.5, abs=0.04)


def test_a_large_robust_model_with_two_modes_is_flagged():
    with pytest.warns(UserWarning) as caught:
        post = fit(two_levels, 20, draws=50, chains=1)
    assert "several modes" in post.method
    assert any("several modes" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("model", "arguments", "proposed"),
    [
        (likelihoods.ordinal, (3, LEVELS), {"w", "g"}),
        (likelihoods.negative_binomial, (COUNTS,), {"w", "g"}),
    ],
)
def test_analyze_says_which_sites_are_proposed(model, arguments, proposed):
    structure = analyze(model, X[:, None], {"g": GROUP}, *arguments)
    assert {name for name, why in structure.reasons.items() if "proposes" in why} == proposed
    assert not structure.exact_sites


def test_logs_of_scales_stay_out_of_the_block_and_other_priors_join_it():
    def model():
        u = jnp.exp(sample("log_sd", dist.Normal())) * sample("u", dist.Normal().expand([24]))
        mean = sample("w", dist.Laplace()) * X + u[GROUP]
        sample("y", dist.Logistic(mean, jnp.exp(sample("log_noise", dist.Normal()))), obs=REAL)

    assert {name for name, why in analyze(model).reasons.items() if "proposes" in why} == {"u", "w"}
    assert fit(model, draws=10).method.startswith(("importance sampling from", "Hamiltonian"))


def test_a_seed_repeats_and_any_number_of_draws_is_given():
    first, second = (fit(grouped, CASES["Poisson"][0], draws=7, chains=3) for _ in range(2))
    assert first.solution.chains.draws["u"].shape == (3, 7, 24)
    np.testing.assert_array_equal(first.mean["u"], second.mean["u"])


def test_one_group_with_two_modes_among_many_is_noticed():
    y = np.random.default_rng(1).normal(0, 0.3, (520, 6))
    y[0] = [0, 0.05, -0.05, 8, 8.05, 7.95]

    def model():
        level = sample("level", dist.Normal(0, 10).expand([520]))
        sample("y", dist.StudentT(4, level[:, None], 0.3), obs=y)

    assert_declined(model, "several modes")


@pytest.mark.parametrize(
    ("prior", "why"),
    [
        (
            lambda: dist.MixtureSameFamily(
                dist.Categorical(np.array([0.5, 0.5])), dist.Normal(np.r_[0.0, 3], np.r_[1, 0.02])
            ),
            "several modes",
        ),
        (lambda: dist.Cauchy(0, 2.5), "a tail"),
    ],
)
def test_a_narrow_mode_or_a_heavy_tail_of_a_prior_is_noticed(prior, why):
    def model():
        sample("y", dist.Poisson(jnp.exp(sample("u", dist.Normal().expand([72])))), obs=COUNTS)
        sample("yes", dist.Bernoulli(logits=sample("b", prior())), obs=1)

    assert_declined(model, why)


def assert_declined(model, why):
    joint = Joint(VaryingReader(read(prepare(model, (), {}), predicted=True)))
    with pytest.raises(Unsuited, match=why):
        run.sample_approximately(joint, 0, 1000, 4, False)
