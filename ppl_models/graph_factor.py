"""The generative model of signals on a graph."""

from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .declarations import self_contained
from .graph import as_graph, null_projector
from .graph_normal import GraphNormal
from .signals import (
    Nodes,
    deviations_from,
    ends_of,
    extremes,
    node_means,
    permitted_keys,
    read_rows,
    require_positive,
    require_variation,
    spread_of,
)

DEGREE = 5  # the prior's mean degree, unless that makes an edge likelier than not
AFFINITY_SD = 0.4  # of the mean affinity, which lets the data move the degree severalfold
SHARPNESS = 10  # of the threshold between absent and present edges; NUTS must be able to cross it
WEIGHT_SPREAD = 0.7  # the growth of a present edge's log weight with its affinity
# The rest are in units of the signals' sd.
STEP_PRIOR = np.log(0.5), 0.75  # log-normal: a step along an edge is from a ninth to twice that sd
COMMON_PRIOR = 0.5, 0.01  # an inverse gamma so wide that the common mode may be absent or dominant
VAGUE = 10.0  # the prior sd of means, which leaves them to the data


@self_contained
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

    Without `laplacian`, h is integrated out. An edge is present if its pair's normal `affinity`
    is positive, and its weight is then about 1 / `scale`², and otherwise close to zero. The
    deterministic sites `weights` and `edge` (one if present, so that its mean is a probability)
    follow `np.triu_indices`, less the pairs that are ruled out. The common mode is the row's
    mean, to which each node responds with a gain of 1 + `loading`.

    With `laplacian`, χh is the latent site `smooth` and `denoised` is x − ε. Given `noise_scale`
    too, the model is linear-Gaussian.

    Args:
        signals: of shape (rows, nodes), with NaN for a missing reading.
        laplacian: a known graph, in any form that `GraphNormal` takes.
        noise_scale: the sd of ε.
        scale: the size of a step along a typical edge; 1 if `laplacian` is given.
        degree: the mean degree expected beforehand; by default 5.
        allowed, forbidden: the pairs that may, or may not, be edges, as a networkx graph or a mask.
    """
    values, nodes = read_rows(signals)
    require_positive(noise_scale=noise_scale, scale=scale, degree=degree)
    if laplacian is None:
        keys = permitted_keys(nodes, allowed, forbidden)
        present = (degree or DEGREE) * len(nodes) / 2 / len(keys)
        _unknown_graph(
            values, nodes, keys, noise_scale, scale, present if degree else min(present, 0.5)
        )
    elif any(setting is not None for setting in (degree, allowed, forbidden)):
        raise ValueError("degree, allowed and forbidden describe an unknown graph. Leave them out.")
    else:
        _known_graph(values, GraphNormal(as_graph(laplacian, nodes), scale or 1.0), noise_scale)


def _known_graph(values: np.ndarray, prior: GraphNormal, noise_scale: Any) -> None:
    """The model on a given graph, with each row's smooth part as a latent site."""
    # A copy, as JAX ties an array to the precision in which it first saw it.
    seen, component = ~np.isnan(values), prior.graph.component.copy()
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
    values: np.ndarray, nodes: Nodes, keys: np.ndarray, noise_scale: Any, scale: Any, present: float
) -> None:
    """The model on the pairs `keys`, each of which is an edge with about the chance `present`."""
    require_variation(len(values), *extremes(values), nodes)
    size, means = len(nodes), node_means(values)
    spread, (source, target) = spread_of(deviations_from(means, values)), ends_of(keys, size)

    def relative(name: str, given: Any, prior: dist.Distribution) -> Any:
        """A scale in units of `spread`: the given one, or else a latent site.

        Latent sites are free of units, so that samplers start near the posterior.
        """
        if given is not None:
            return given / spread
        value = numpyro.sample(f"relative_{name}", prior)
        numpyro.deterministic(name, spread * value)
        return value

    step = relative("scale", scale, dist.LogNormal(*STEP_PRIOR))
    noise = relative("noise_scale", noise_scale, dist.HalfNormal(1.0, validate_args=False))
    weights = _strengths(len(keys), present) / step**2
    with numpyro.plate("pair", len(keys)):
        numpyro.deterministic("weights", weights / spread**2)
    common = numpyro.sample("relative_common_variance", dist.InverseGamma(*COMMON_PRIOR))
    with numpyro.plate("node", size):
        loading = numpyro.sample("loading", dist.Normal())
        offset = numpyro.sample("offset", dist.Normal().mask(False))
        mean = numpyro.deterministic("mean", means + spread * offset)

    null, identity = null_projector(size, source, target), np.eye(size)
    adjacency = jnp.zeros((size, size)).at[source, target].set(weights)
    adjacency += adjacency.T
    laplacian = jnp.diag(adjacency.sum(axis=1)) - adjacency
    # Off the null space, (L† + σ²)⁻¹ = L (I + σ²L)⁻¹.
    damping, log_damped = _inverse_and_log_det(identity + noise**2 * laplacian)
    precision = laplacian @ damping + null / common
    log_det = (
        _inverse_and_log_det(laplacian + null)[1] - log_damped - null.trace() * jnp.log(common)
    )
    unload = identity - (loading - loading.mean())[:, None] / size  # its determinant is one
    precision = unload.T @ precision @ unload / spread**2
    _observe(values, _PrecisionNormal(mean, precision, log_det - 2 * size * np.log(spread)))


def _strengths(pairs: int, present: float) -> jax.Array:
    """Each pair's strength, when an edge is present with about this probability.

    A soft threshold on a normal variable makes most strengths tiny without the valley between a
    spike and a slab, which NUTS seldom crosses. Edges that are certain are half-normal.
    """
    if present >= 1:
        with numpyro.plate("pair", pairs):
            strength = numpyro.sample("strength", dist.HalfNormal(1.0, validate_args=False))
            numpyro.deterministic("edge", jnp.ones(pairs))
        return strength
    centre = NormalDist().inv_cdf(present)
    mean_affinity = numpyro.sample("mean_affinity", dist.Normal(centre, AFFINITY_SD))
    with numpyro.plate("pair", pairs):
        affinity = numpyro.sample("affinity", dist.Normal(mean_affinity))
        numpyro.deterministic("edge", jnp.where(affinity > 0, 1.0, 0.0))
    return jax.nn.sigmoid(SHARPNESS * affinity) * jnp.exp(WEIGHT_SPREAD * affinity) / 2


def _observe(values: np.ndarray, prior: _PrecisionNormal) -> None:
    """Rows from `prior`, with the missing readings integrated out.

    p(seen) = p(seen, gaps) / p(gaps | seen), at any gaps; their conditional mean is the simplest.
    """
    filled: Any = values
    missing = np.isnan(values)
    rows = np.flatnonzero(missing.any(axis=1))
    if len(rows):
        mean, precision = prior.mean, prior.precision
        columns = np.argsort(~missing[rows], axis=1)[:, : missing.sum(axis=1).max()]
        real = missing[rows[:, None], columns]  # the rest pads every row to the same count
        block = precision[columns[:, :, None], columns[:, None, :]]
        block = jnp.where(real[:, :, None] & real[:, None, :], block, np.eye(real.shape[1]))
        known = jnp.where(missing, 0, np.nan_to_num(values) - mean)
        pull = real * jnp.take_along_axis(known[rows] @ precision, columns, axis=1)
        covariance, log_det = _inverse_and_log_det(block)
        filled = mean + known.at[rows[:, None], columns].add(-(covariance * pull[:, None]).sum(2))
        numpyro.factor("gaps", (real.sum() * np.log(2 * np.pi) - log_det.sum()) / 2)
    with numpyro.plate("row", len(values)):
        numpyro.sample("signals", prior, obs=filled)


@jax.custom_jvp
def _inverse_and_log_det(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverses and log determinants of small positive definite matrices, by sweeping.

    LAPACK's threads fight those of parallel chains, and its batched calls can deadlock them.
    """

    def sweep(swept: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        here, pivot = jnp.arange(swept.shape[-1]) == index, swept[..., index, index]
        row = jnp.where(here, -1, swept[..., index, :])
        update = row[..., :, None] * (row / pivot[..., None])[..., None, :]
        return jnp.where(here | here[:, None], 0, swept) - update, pivot

    swept, pivots = jax.lax.scan(sweep, matrices, jnp.arange(matrices.shape[-1]))
    return -swept, jnp.log(pivots).sum(axis=0)


@_inverse_and_log_det.defjvp
def _inverse_and_log_det_jvp(primals: Any, tangents: Any) -> Any:
    """Both derivatives are products with the inverse, so the sweep is not differentiated."""
    (inverse, log_det), (change,) = _inverse_and_log_det(*primals), tangents
    return (inverse, log_det), (-inverse @ change @ inverse, (inverse * change).sum((-2, -1)))


class _PrecisionNormal(dist.Distribution):
    """A multivariate normal whose precision and its log determinant are already known."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("loc", "precision", "log_det")

    def __init__(self, loc: jax.Array, precision: jax.Array, log_det: jax.Array) -> None:
        self.loc, self.precision, self.log_det = loc, precision, log_det
        super().__init__((), loc.shape)

    @property
    def mean(self) -> jax.Array:
        return self.loc

    @property
    def variance(self) -> jax.Array:
        return _inverse_and_log_det(self.precision)[0].diagonal()

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        centred = value - self.loc
        square = jnp.sum(centred @ self.precision * centred, axis=-1)
        return (self.log_det - square - len(self.loc) * np.log(2 * np.pi)) / 2

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        covariance = _inverse_and_log_det(self.precision)[0]
        return jax.random.multivariate_normal(key, self.loc, covariance, sample_shape)
