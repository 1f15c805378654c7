"""Models whose likelihood is not Gaussian, written as a user would. Each has two forms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy.special import expit

from ppl_inference.samplers.convergence import by_parameter, ess
from ppl_models import GraphNormal


def gaps(first, second):
    """Between two sets of chains, in combined MCSE: those of each entry's mean, and of its sd."""
    found = []
    for draws in first, second:
        x = np.concatenate([by_parameter(draws[site]) for site in first])
        squares = (x - x.mean((1, 2), keepdims=True)) ** 2
        sd = x.std((1, 2))
        errors = sd / np.sqrt(ess(x)), squares.std((1, 2)) / np.sqrt(ess(squares)) / (2 * sd)
        found.append((np.append(x.mean((1, 2)), sd), np.concatenate(errors)))
    (ours, our_error), (theirs, their_error) = found
    return (ours - theirs) / np.hypot(our_error, their_error)


def predictor(X, groups, centred, spread=2.5):
    """Fixed effects, and a random intercept for each of the `groups`."""
    total = X @ sample("w", dist.Normal(0, spread).expand([X.shape[1]]))
    for name, index in groups.items():
        scale, shape = sample(f"{name}_sd", dist.HalfNormal(spread / 2)), [int(index.max()) + 1]
        if centred:
            total += sample(name, dist.Normal(0, scale).expand(shape))[index]
        else:
            total += scale * sample(name, dist.Normal().expand(shape))[index]
    return total


def binary(X, groups, y=None, centred=True):
    sample("y", dist.Bernoulli(logits=predictor(X, groups, centred)), obs=y)


def binomial(X, groups, trials, y=None, centred=True):
    sample("y", dist.Binomial(trials, logits=predictor(X, groups, centred)), obs=y)


def poisson(X, groups, y=None, centred=True):
    sample("y", dist.Poisson(jnp.exp(predictor(X, groups, centred))), obs=y)


def negative_binomial(X, groups, y=None, centred=True):
    mean = jnp.exp(predictor(X, groups, centred))
    sample("y", dist.NegativeBinomial2(mean, sample("shape", dist.Gamma(2, 0.5))), obs=y)


def ordinal(X, groups, levels, y=None, centred=True):
    prior = dist.Normal(0, 2.5).expand([levels - 1])
    cuts = sample("cuts", dist.TransformedDistribution(prior, dist.transforms.OrderedTransform()))
    sample("y", dist.OrderedLogistic(predictor(X, groups, centred), cuts), obs=y)


def robust(X, groups, y=None, centred=True):
    degrees, noise = sample("degrees", dist.Gamma(2, 0.1)), sample("noise", dist.HalfNormal(5))
    sample("y", dist.StudentT(degrees, predictor(X, groups, centred, 20), noise), obs=y)


def disease_map(graph, y=None, centred=True):
    level, scale = sample("level", dist.Normal(0, 2.5)), sample("scale", dist.HalfNormal(1))
    field = sample("field", GraphNormal(graph, scale if centred else 1.0))
    sample("y", dist.Poisson(jnp.exp(level + (field if centred else scale * field))), obs=y)


def volatility(steps, y=None, centred=True):
    level, scale = sample("level", dist.Normal(0, 2.5)), sample("scale", dist.HalfNormal(0.2))
    walk = sample("walk", dist.GaussianRandomWalk(scale if centred else 1.0, steps))
    sample("y", dist.Normal(0, jnp.exp(level + (walk if centred else scale * walk))), obs=y)


def _simulated(model, groups, rows, level, simulate, rng):
    """A draw from the prior, with an offset in the data that sets the typical outcome."""
    index, X = np.repeat(np.arange(groups), rows), rng.normal(size=(groups * rows, 1))
    truth = {"w": rng.normal(0, 0.5, 2), "sd": abs(rng.normal(0, 1.5))}
    truth["u"] = rng.normal(0, truth["sd"], groups)
    X = np.c_[np.ones(len(X)), X]
    return truth, (
        _calibrated,
        model,
        X,
        index,
        level,
        simulate(level + X @ truth["w"] + truth["u"][index]),
    )


def _calibrated(likelihood, X, index, level, y):
    w, sd = sample("w", dist.Normal(0, 0.5).expand([2])), sample("sd", dist.HalfNormal(1.5))
    u = sample("u", dist.Normal(0, sd).expand([int(index.max()) + 1]))
    sample("y", likelihood(level + X @ w + u[index]), obs=y)


def _binary_pairs(rng):
    return _simulated(dist.BernoulliLogits, 40, 2, 0.0, lambda x: rng.binomial(1, expit(x)), rng)


def _mostly_zero(rng):
    return _simulated(
        lambda x: dist.Poisson(jnp.exp(x)), 30, 3, -2.5, lambda x: rng.poisson(np.exp(x)), rng
    )


CALIBRATION = {"binary, two rows a group": _binary_pairs, "counts, mostly zero": _mostly_zero}
