"""Problems with several modes, with quadrature as the truth.

The truth is computed in plain NumPy, and shares nothing with the package.

A result is right if the distribution function of each searched parameter lies within 0.05 of the
truth everywhere, and the log evidence within 0.1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy import stats
from scipy.special import logsumexp

CDF_GAP = 0.05  # which 1,000 independent draws from the truth exceed once in 75 times
EVIDENCE_GAP = 0.1
NOISE = np.geomspace(0.05, 6, 160)  # the grid of the noise sd, whose prior is HalfNormal(1)


class Problem(NamedTuple):
    """A model without arguments, and the truth about its site "theta"."""

    model: Callable[[], None]
    edges: np.ndarray  # of the cells of the grid, the same for each entry of the site
    masses: list[np.ndarray]  # for each entry, the posterior mass of each cell
    log_evidence: float


def over_noise(variances, projections, y):
    """log ∫ N(y; 0, K + σ²I) p(σ) dσ, from K's eigenvalues and the squares of y along its axes."""
    rest, left = len(y) - variances.shape[-1], y @ y - projections.sum(-1)
    terms = []
    for sd in NOISE:
        total = variances + sd**2
        energy = (np.log(total) + projections / total).sum(-1) + rest * np.log(sd**2) + left / sd**2
        terms.append(-energy / 2 + stats.halfnorm.logpdf(sd) + np.log(sd))
    step = np.log(NOISE[1] / NOISE[0])
    return logsumexp(terms, 0) + np.log(step) - len(y) / 2 * np.log(2 * np.pi)


def on_grid(model, edges, cdf, size, log_likelihood):
    """The midpoint rule over `size` entries that have independent priors."""
    middles, prior = (edges[1:] + edges[:-1]) / 2, np.log(np.diff(cdf(edges)))
    cells = np.indices((len(middles),) * size).reshape(size, -1).T
    parts = np.array_split(cells, -(-len(cells) // 2000))
    logs = np.concatenate([log_likelihood(middles[c]) + prior[c].sum(1) for c in parts])
    mass = np.exp(logs - logsumexp(logs))
    return Problem(model, edges, [np.bincount(c, mass) for c in cells.T], logsumexp(logs))


def regression(columns, y, prior, cdf, edges, size=1):
    """y = columns(θ) w + noise, with w ~ N(0, 2²). `columns` takes NumPy or jax.numpy."""

    def model():
        design = columns(jnp, sample("theta", prior.expand([size])))
        w = sample("w", dist.Normal(0, 2).expand([design.shape[-1]]))
        sample("y", dist.Normal(design @ w, sample("noise", dist.HalfNormal(1))), obs=y)

    def log_likelihood(theta):
        axes, spread, _ = np.linalg.svd(2 * columns(np, theta), full_matrices=False)
        return over_noise(spread**2, (y @ axes) ** 2, y)

    return on_grid(model, edges, cdf, size, log_likelihood)


def uniform(low, high):
    return dist.Uniform(low, high), stats.uniform(low, high - low).cdf


def sinusoid(rng, case):
    """A period or frequency: strong, faint, aliased, unevenly sampled, or one of two."""
    n = 40 if case >= 8 else int(rng.integers(80, 300))
    t = np.sort(rng.uniform(0, n, n)) if case % 2 else np.arange(float(n))
    amplitudes = [(1, 0.6), (1, 0.97), (0.22, 0), (0.2, 0.2), (1, 0), (2, 1), (1, 1), (0.3, 0)]
    y = rng.normal(0, 0.5, n)
    periods = rng.uniform(2.5, 8), rng.uniform(10, 35)
    for amplitude, period in zip([*amplitudes, (1, 0.7), (1, 0.4)][case], periods, strict=True):
        y += amplitude * np.sin(2 * np.pi * t / period + rng.uniform(0, 7))

    def by_frequency(xp, theta):
        angle = 2 * np.pi * t[:, None] * theta[..., None, :]
        return xp.concatenate([xp.sin(angle), xp.cos(angle)], -1)

    def by_period(xp, theta):
        return by_frequency(xp, 1 / theta)

    if case >= 8:
        return regression(by_frequency, y, *uniform(0.02, 0.45), np.linspace(0.02, 0.45, 501), 2)
    if case == 4:  # whole-number times cannot tell f from 1 − f, 1 + f and so on
        return regression(by_frequency, y, *uniform(0, 3), np.linspace(0, 3, 90_001))
    if case in (5, 6):
        prior = dist.LogNormal(2.5, 0.8), stats.lognorm(0.8, scale=np.exp(2.5)).cdf
        return regression(by_period, y, *prior, 1 / np.linspace(2, 0.002, 120_001))
    return regression(by_period, y, *uniform(2, 40), 1 / np.linspace(1 / 2, 1 / 40, 20_001))


def periodic_kernel(rng, case):
    """A Gaussian process with an unknown period, whose multiples fit nearly as well."""
    n = int(rng.integers(20, 36))
    t = np.sort(rng.uniform(0, n, n)) if case % 2 else np.arange(float(n))
    length, noise = rng.uniform(0.7, 1.5), rng.uniform(0.2, 0.7)

    def kernel(xp, period):
        angle = np.pi * (t[:, None] - t) / period[..., None]
        return xp.exp(-2 * (xp.sin(angle) / length) ** 2) + 1e-6 * np.eye(n)

    root = np.linalg.cholesky(kernel(np, rng.uniform(2, 7, 1)))
    y = root @ rng.normal(size=n) + rng.normal(0, noise, n)
    prior, cdf = uniform(1.5, 15)

    def model():
        covariance = kernel(jnp, sample("theta", prior.expand([1])))
        f = sample("f", dist.MultivariateNormal(np.zeros(n), covariance))
        sample("y", dist.Normal(f, sample("noise", dist.HalfNormal(1))), obs=y)

    def log_likelihood(theta):
        variances, axes = np.linalg.eigh(kernel(np, theta))
        return over_noise(variances, (y @ axes) ** 2, y)

    return on_grid(model, 1 / np.linspace(1 / 1.5, 1 / 15, 6001), cdf, 1, log_likelihood)


def signs(rng, case):
    """Up to six loadings whose signs the data cannot tell. Off-centre mirrors in odd cases."""
    size, n = 2 + case // 2, int(rng.integers(15, 40))
    centre, mirror = rng.normal(0, 0.7, size), rng.normal(0, 1, size) * (case % 2)
    y = rng.normal(size=(size, n)) * np.hypot(1, rng.uniform(1.5, 4, (size, 1)))

    def model():
        loading = sample("theta", dist.Normal(centre, 3)) - mirror
        z = sample("z", dist.Normal().expand([size, n]))
        sample("y", dist.Normal(loading[:, None] * z, 1), obs=y)

    edges = np.linspace(-20, 20, 8001)
    grid = (edges[1:] + edges[:-1])[:, None] / 2
    variance = 1 + (grid - mirror) ** 2
    logs = -(n * np.log(2 * np.pi * variance) + (y**2).sum(1) / variance) / 2
    logs += stats.norm.logpdf(grid, centre, 3) + np.log(edges[1] - edges[0])
    totals = logsumexp(logs, 0)
    return Problem(model, edges, list(np.exp(logs - totals).T), totals.sum())


def change_point(rng, case):
    """Steps through `where`, so a density of plateaus; a kink; and a narrow pulse."""
    n = 60 if case >= 7 else int(rng.integers(60, 250))
    t = np.arange(float(n))
    first, second = n * rng.uniform(0.15, 0.35), n * rng.uniform(0.65, 0.85)
    height = [2, 1, 0.5, 0.25, 0, 1, 1, 2, 1, 0.7][case]
    y = height * ((t > first) & (t < second)) + rng.normal(0, 0.5, n)

    def steps(xp, theta):
        after = xp.where(t[:, None] > theta[..., None, :], 1.0, 0.0)
        return xp.concatenate([xp.ones_like(after[..., :1]), after], -1)

    def kink(xp, theta):
        return xp.maximum(t[:, None] - theta[..., None, :], 0) / 10 * (t[:, None] % 2 * 2 - 1)

    def pulse(xp, theta):
        return xp.exp(-((t[:, None] - theta[..., None, :]) ** 2) / 2)

    if case == 5:
        y = rng.normal(0, 0.5, n)
        return regression(kink, y, *uniform(0, n), np.linspace(0, n, 20 * n + 1))
    if case == 6:  # the data cover a tenth of the prior, and the rest of it is one plateau
        y = 1.6 * pulse(np, np.array([first, second])).sum(1) + rng.normal(0, 0.5, n)
        return regression(pulse, y, *uniform(0, 10 * n), np.linspace(0, 10 * n, 100 * n + 1))
    return regression(steps, y, *uniform(0, n), np.arange(n + 1.0), 1 + (case >= 7))


FAMILIES = [sinusoid, periodic_kernel, signs, change_point]


def gaps(problem, post):
    """The largest gap in a distribution function, and the gap in the log evidence."""
    draws = np.concatenate(post.solution.chains.draws["theta"]).T
    ranks = [
        np.interp(x, problem.edges, np.append(0, np.cumsum(mass)))
        for x, mass in zip(draws, problem.masses, strict=True)
    ]
    evidence = np.inf if post.log_evidence is None else post.log_evidence
    return max(stats.kstest(r, "uniform").statistic for r in ranks), evidence - problem.log_evidence
