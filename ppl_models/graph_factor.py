"""The generative model of signals on a graph."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve

from .graph import as_graph, null_projector
from .graph_normal import GraphNormal
from .signals import (
    Nodes,
    deviations_from,
    extremes,
    node_means,
    permitted_keys,
    read_rows,
    require_positive,
    require_variation,
    spread_of,
)

DEGREE = 4.0  # the prior's mean degree
LEAK = 0.05  # the total weight of the absent edges, against that of the present ones
COMMON_PRIOR = 0.5, 0.01  # the inverse gamma's shape and scale
VAGUE = 10.0  # prior sd of means, in units of the signals' sd


def graph_factor_analysis(
    signals: Any,
    *,
    laplacian: Any = None,
    noise_scale: float | None = None,
    scale: float | None = None,
    degree: float | None = None,
    allowed: Any = None,
    forbidden: Any = None,
) -> None:
    """Each row is x = u + χh + ε plus a common mode, where L = χΛχᵀ and h ~ N(0, Λ†).

    Without `laplacian`, each pair's weight is its `strength` over `scale`². A strength is
    half-normal if the edge is present and close to zero if not, and h is integrated out. The
    deterministic sites `weights` and `edge` hold each pair's weight and its probability of being
    present, in the order of `np.triu_indices`, less the pairs that are ruled out. The common
    mode is the row's mean, to which each node responds with its own gain, 1 + `loading`.

    With `laplacian`, χh is the latent site `smooth` and `denoised` is x − ε. Given `noise_scale`
    too, the model is linear-Gaussian.

    Args:
        signals: of shape (rows, nodes), with NaN for a missing reading.
        laplacian: a known graph, in any form that `GraphNormal` takes.
        noise_scale: the sd of ε.
        scale: the size of a step along a typical edge; 1 if `laplacian` is given.
        degree: the mean degree expected beforehand; by default 4.
        allowed, forbidden: the pairs that may, or may not, be edges, as a networkx graph or a mask.
    """
    values, nodes = read_rows(signals)
    require_positive(noise_scale=noise_scale, scale=scale, degree=degree)
    if laplacian is None:
        keys = permitted_keys(nodes, allowed, forbidden)
        _unknown_graph(values, nodes, keys, noise_scale, scale, degree or DEGREE)
    elif any(setting is not None for setting in (degree, allowed, forbidden)):
        raise ValueError("degree, allowed and forbidden describe an unknown graph. Leave them out.")
    else:
        _known_graph(values, GraphNormal(as_graph(laplacian, nodes), scale or 1.0), noise_scale)


def strength_prior(size: int, pairs: int, degree: float) -> tuple[float, float]:
    """The probability that an edge is present, and the mean strength of one that is absent."""
    present = min(1.0, degree * size / 2 / pairs)
    return present, LEAK * min(1.0, present / max(1 - present, present))


def _known_graph(values: np.ndarray, prior: GraphNormal, noise_scale: Any) -> None:
    seen, component = ~np.isnan(values), prior.graph.component
    level, spread = np.nanmean(values), np.nanstd(values) or 1.0
    if noise_scale is None:
        noise_scale = numpyro.sample("noise_scale", dist.HalfNormal(spread))
    mean = numpyro.sample("mean", dist.Normal(level, VAGUE * spread).expand([len(component)]))
    with numpyro.plate("row", len(values)):
        modes = dist.Normal(0, VAGUE * spread).expand([component.max() + 1]).to_event(1)
        common = numpyro.sample("common", modes)
        smooth = numpyro.sample("smooth", prior)
        denoised = numpyro.deterministic("denoised", mean + common[:, component] + smooth)
        noise = dist.Normal(denoised, noise_scale).mask(seen).to_event(1)
        numpyro.sample("signals", noise, obs=np.where(seen, values, level))


def _unknown_graph(
    values: np.ndarray, nodes: Nodes, keys: np.ndarray, noise_scale: Any, scale: Any, degree: float
) -> None:
    require_variation(len(values), *extremes(values), nodes)
    size, means = len(nodes), node_means(values)
    spread, (source, target) = spread_of(deviations_from(means, values)), np.divmod(keys, size)

    def relative(name: str, given: Any) -> Any:
        """Latent sites are free of units, so that samplers start near the posterior."""
        if given is not None:
            return given / spread
        value = numpyro.sample(f"relative_{name}", dist.HalfNormal(1.0, validate_args=False))
        numpyro.deterministic(name, spread * value)
        return value

    step, noise = relative("scale", scale), relative("noise_scale", noise_scale)
    with numpyro.plate("pair", len(keys)):
        weights = _strengths(*strength_prior(size, len(keys), degree)) / step**2
        numpyro.deterministic("weights", weights / spread**2)
    common = numpyro.sample("relative_common_variance", dist.InverseGamma(*COMMON_PRIOR))
    with numpyro.plate("node", size):
        loading = numpyro.sample("loading", dist.Normal())
        offset = numpyro.sample("offset", dist.Normal().mask(False))
        mean = numpyro.deterministic("mean", means + spread * offset)

    null, identity = null_projector(size, source, target), np.eye(size)
    adjacency = jnp.zeros((size, size)).at[source, target].set(weights)
    adjacency += adjacency.T
    shifted = jnp.diag(adjacency.sum(axis=1)) - adjacency + null  # its inverse is L† + null
    covariance = cho_solve((jnp.linalg.cholesky(shifted), True), identity)
    covariance += noise**2 * (identity - null) + (common - 1) * null
    # The constant vector is an eigenvector, so the gains change only these terms.
    gain = 1 + loading - loading.mean()
    covariance += common / size * (jnp.outer(gain, gain) - 1)
    _observe(values, mean, spread * jnp.linalg.cholesky(covariance))


def _strengths(present: float, leak: float) -> jax.Array:
    slab = dist.HalfNormal(1.0, validate_args=False)  # zero is a strength
    if present == 1:
        strength = numpyro.sample("strength", slab)
        numpyro.deterministic("edge", jnp.ones_like(strength))
        return strength
    spike = dist.Exponential(1 / leak, validate_args=False)
    choice = dist.Categorical(probs=jnp.array([1 - present, present]))
    mixture = dist.MixtureGeneral(choice, [spike, slab], support=slab.support, validate_args=False)
    strength = numpyro.sample("strength", mixture)
    odds = np.log(present / (1 - present)) + slab.log_prob(strength) - spike.log_prob(strength)
    numpyro.deterministic("edge", jax.nn.sigmoid(odds))
    return strength


def _observe(values: np.ndarray, mean: jax.Array, root: jax.Array) -> None:
    """Rows from N(mean, root rootᵀ), with the missing readings integrated out.

    p(seen) = p(seen, gaps) / p(gaps | seen), at any gaps; their conditional mean is the simplest.
    """
    missing, filled = np.isnan(values), values
    rows = np.flatnonzero(missing.any(axis=1))
    if len(rows):
        precision = cho_solve((root, True), np.eye(len(root)))
        columns = np.argsort(~missing[rows], axis=1)[:, : missing.sum(axis=1).max()]
        real = missing[rows[:, None], columns]  # the rest pads every row to the same count
        block = precision[columns[:, :, None], columns[:, None, :]]
        block = jnp.where(real[:, :, None] & real[:, None, :], block, np.eye(real.shape[1]))
        known = jnp.where(missing, 0, np.nan_to_num(values) - mean)
        pull = real * jnp.take_along_axis(known[rows] @ precision, columns, axis=1)
        system = jnp.concatenate([block, -pull[..., None]], axis=2)
        solved, pivots = jax.lax.scan(_eliminate, system, np.arange(real.shape[1]))
        filled = mean + known.at[rows[:, None], columns].add(solved[..., -1])
        numpyro.factor("gaps", (real.sum() * np.log(2 * np.pi) - jnp.log(pivots).sum()) / 2)
    with numpyro.plate("row", len(values)):
        rows_prior = dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
        numpyro.sample("signals", rows_prior, obs=filled)


def _eliminate(systems: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A Gauss–Jordan step on many small systems. Batched LAPACK can deadlock parallel chains."""
    pivots = systems[:, index, index]
    rows = systems[:, index] / pivots[:, None]
    return (systems - systems[:, :, index, None] * rows[:, None]).at[:, index].set(rows), pivots
