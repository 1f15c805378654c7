"""The model of the posteriors over graphs in formats 1 and 2, whose draws mean nothing without it.

A row has the covariance L† + σ²(I − P), plus a common mode that each node follows with a gain.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppl_models.declarations import self_contained
from ppl_models.gaussian_rows import PrecisionNormal, inverse_and_log_det, observe_rows
from ppl_models.graph import components
from ppl_models.graph_factor import edge_chance, strengths
from ppl_models.signals import (
    deviations_from,
    ends_of,
    node_means,
    permitted_keys,
    read_rows,
    spread_of,
)


@self_contained
def common_mode_graph(
    signals: Any,
    *,
    laplacian: Any = None,
    noise_scale: float | None = None,
    scale: float | None = None,
    degree: float | None = None,
    allowed: Any = None,
    forbidden: Any = None,
) -> None:
    values, nodes = read_rows(signals)
    keys = permitted_keys(nodes, allowed, forbidden)
    size, means = len(nodes), node_means(values)
    spread, (source, target) = spread_of(deviations_from(means, values)), ends_of(keys, size)

    def relative(name: str, given: Any, prior: dist.Distribution) -> Any:
        """A scale in units of `spread`: the given one, or else a latent site."""
        if given is not None:
            return given / spread
        value = numpyro.sample(f"relative_{name}", prior)
        numpyro.deterministic(name, spread * value)
        return value

    step = relative("scale", scale, dist.LogNormal(np.log(0.5), 0.75))
    noise = relative("noise_scale", noise_scale, dist.HalfNormal(1.0, validate_args=False))
    certain = dist.HalfNormal(1.0, validate_args=False)
    weights = strengths(len(keys), edge_chance(degree, size, len(keys)), certain) / step**2
    with numpyro.plate("pair", len(keys)):
        numpyro.deterministic("weights", weights / spread**2)
    common = numpyro.sample("relative_common_variance", dist.InverseGamma(0.5, 0.01))
    with numpyro.plate("node", size):
        loading = numpyro.sample("loading", dist.Normal())
        offset = numpyro.sample("offset", dist.Normal().mask(False))
        mean = numpyro.deterministic("mean", means + spread * offset)

    part, identity = components(size, source, target), np.eye(size)
    null = (part[:, None] == part) / np.bincount(part)[part]
    adjacency = jnp.zeros((size, size)).at[source, target].set(weights)
    adjacency += adjacency.T
    laplacian = jnp.diag(adjacency.sum(axis=1)) - adjacency
    # Off the null space, (L† + σ²)⁻¹ = L (I + σ²L)⁻¹.
    damping, log_damped = inverse_and_log_det(identity + noise**2 * laplacian)
    precision = laplacian @ damping + null / common
    log_det = inverse_and_log_det(laplacian + null)[1] - log_damped - null.trace() * jnp.log(common)
    unload = identity - (loading - loading.mean())[:, None] / size  # its determinant is one
    precision = unload.T @ precision @ unload / spread**2
    observe_rows(values, PrecisionNormal(mean, precision, log_det - 2 * size * np.log(spread)))
