"""Models, data and chains with known answers, shared by the diagnostics' tests."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import signal

from ppl_inference.api.posterior import Posterior
from ppl_inference.model.batches import Batches
from ppl_inference.model.prepare import prepare
from ppl_inference.posteriors.sampled import Sampled
from ppl_inference.samplers.chains import Chains

NOISE, PRIOR = 0.5, 2.0


def line(X, y=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR).expand([X.shape[1]]).to_event(1))
    numpyro.deterministic("total", w.sum())
    with numpyro.plate("row", X.shape[0]):
        numpyro.sample("y", dist.Normal(X @ w, NOISE), obs=y)


def line_data(rows=60, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.8 * rng.normal(size=(rows, 1))
    return X, X @ rng.normal(size=columns) + NOISE * rng.normal(size=rows)


def line_answer(X, y):
    """The posterior mean and covariance of `w`, by the textbook formula."""
    X, y = np.asarray(X)[~np.isnan(y)], np.asarray(y)[~np.isnan(y)]
    cov = np.linalg.inv(X.T @ X / NOISE**2 + np.eye(X.shape[1]) / PRIOR**2)
    return cov @ X.T @ y / NOISE**2, cov


def line_draws(X, y, shape=(4, 1000), seed=0):
    return {"w": np.random.default_rng(seed).multivariate_normal(*line_answer(X, y), size=shape)}


def from_draws(model, args, draws, stats=None):
    """A sampled posterior that holds the given draws."""
    call = prepare(model, args, {})
    return Posterior(Sampled(call, Chains(draws, stats or {})), Batches(call), "nuts")


def autoregressive(rng, size, rho=0.3, shape=(4, 1000)):
    """Standard normal chains with lag-one correlation `rho`."""
    noise = rng.normal(size=(shape[0], shape[1] + 200, size))
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)[:, 200:]
