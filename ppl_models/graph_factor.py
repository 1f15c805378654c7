"""The generative model of signals on a graph."""

from statistics import NormalDist
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .declarations import self_contained
from .gaussian_rows import PrecisionNormal, inverse_and_log_det, observe_rows
from .graph import as_graph
from .graph_normal import GraphNormal
from .signals import (
    Nodes,
    ends_of,
    extremes,
    permitted_keys,
    read_rows,
    require_positive,
    require_variation,
)

DEGREE = 5  # the prior's mean degree, unless that makes an edge likelier than not
AFFINITY_SD = 0.4  # of the mean affinity, which lets the data move the degree severalfold
SHARPNESS = 10  # of the threshold between absent and present edges; NUTS must be able to cross it
WEIGHT_SPREAD = 0.7  # the growth of a present edge's log weight with its affinity
TAILS = 6.0  # degrees of freedom of a certain edge's weight, so that near twins can have a huge one
VAGUE = 10.0  # the prior sd of means, in sds of the signals, which leaves them to the data
# The rest are in the nodes' `units`. A pair holds the mean and the sd of a logarithm.
STEP_PRIOR = np.log(0.5), 0.75  # a step along an edge is from a ninth to twice the unit
OWN_PRIOR = np.log(0.5), 1.5  # a node's own precision, which may be dwarfed by its edges
NOISE_PRIOR = np.log(0.25), 0.6  # a noise variance: its sd is from 0.3 to 0.9 units
GAIN_SPREAD = 0.25  # the sd of the nodes' log scales about their units
LEAST_NOISE = 1e-6  # a variance, without which duplicated nodes would have an infinite density


class Form(TypedDict):
    """How much freedom `graph_factor_analysis` takes. `learn_graph` chooses this from the data."""

    units: np.ndarray  # of each node; negative for one that is recorded upside down
    own_scales: bool  # whether each node has a scale of its own
    # A label for each node. The smooth part sums to zero over the nodes that share a label, as it
    # does under L†. A node that is alone has a precision of its own instead.
    groups: np.ndarray
    # Whether the precision's diagonal holds the nodes' degrees, as L's does. Without them it can
    # tie a total to its parts, but the prior then also reaches precisions that are invalid.
    with_degrees: bool
    tails: float  # the degrees of freedom of the weights' prior, where every edge is certain
    negative: np.ndarray  # the keys of the pairs whose edge joins a node to the other's opposite
    anchors: np.ndarray  # a node for each common factor, which the later factors do not load on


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
    form: Form | None = None,
    pooled: bool = False,
) -> None:
    """Each row is x = u + S (z + ε) + Ff: a smooth part z, noise ε, and common factors f.

    S holds the nodes' scales, and z has the precision L + diag κ. In the plain case, that of Dong
    et al., S is constant, there are no factors, and z = χh, where L = χΛχᵀ and h ~ N(0, Λ†).

    Without `laplacian`, z and f are integrated out. An edge is present if its pair's normal
    `affinity` is positive, and its weight is then about 1 / `scale`², and otherwise close to zero.
    The deterministic sites `weights`, `sign` and `edge` (one if present, so that its mean is a
    probability) follow `np.triu_indices`, less the pairs that are ruled out.

    With `laplacian`, the case is the plain one with a level for each row. χh is the latent site
    `smooth`, and `denoised` is x − ε. Given `noise_scale` too, the model is linear-Gaussian.

    Args:
        signals: of shape (rows, nodes), with NaN for a missing reading.
        laplacian: a known graph, in any form that `GraphNormal` takes.
        noise_scale: the sd of every node's noise.
        scale: the size of a step along a typical edge; 1 if `laplacian` is given.
        degree: the mean degree expected beforehand; by default 5.
        allowed, forbidden: the pairs that may, or may not, be edges, as a networkx graph or a mask.
        form: the `form` of a learned graph, for a sampler. `fit` finds it by itself. By default
            each node has a scale, a noise and a precision of its own, and there are no factors.
        pooled: whether the complete rows are one term of the density, which is quicker to sample
            and gives no term for each row.
    """
    values, nodes = read_rows(signals)
    require_positive(noise_scale=noise_scale, scale=scale, degree=degree)
    if laplacian is not None:
        if pooled or any(setting is not None for setting in (degree, allowed, forbidden, form)):
            raise ValueError(
                "degree, allowed, forbidden, form and pooled are for an unknown graph. Leave them "
                "out, or leave out laplacian."
            )
        _known_graph(values, GraphNormal(as_graph(laplacian, nodes), scale or 1.0), noise_scale)
        return
    keys = permitted_keys(nodes, allowed, forbidden)
    require_variation(len(values), *extremes(values), nodes)
    form = _free_form(values) if form is None else _checked(form, nodes)
    smooth = _smooth_covariance(keys, form, scale, edge_chance(degree, len(nodes), len(keys)))
    observe_rows(values, _row_distribution(values, smooth, form, noise_scale), pooled)


def edge_chance(degree: float | None, size: int, pairs: int) -> float:
    """About the prior probability that one of `pairs` permitted pairs is an edge."""
    chance = (degree or DEGREE) * size / 2 / pairs
    return chance if degree else min(chance, 0.5)


def has_own_noise(own_scales: Any, factors: int) -> bool:
    """Whether each node has a noise of its own. In the plain case they share one."""
    return bool(own_scales or factors)


def typical_unit(units: np.ndarray) -> float:
    """The unit in which the weights are reported: the geometric mean over the nodes."""
    return float(np.exp(np.log(np.abs(units)).mean()))


def group_basis(groups: np.ndarray) -> np.ndarray:
    """An orthonormal column for each group of several nodes, which is constant on that group."""
    counts = np.bincount(groups)
    shared = np.flatnonzero(counts > 1)
    return (groups[:, None] == shared) / np.sqrt(counts[shared])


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


def _free_form(values: np.ndarray) -> Form:
    """Every freedom but factors, with each pair signed by its partial correlation."""
    size, sds = values.shape[1], np.nanstd(values, axis=0)
    scores = np.nan_to_num((values - np.nanmean(values, axis=0)) / sds)
    # The ridge makes the correlations invertible where there are fewer rows than nodes.
    precision = np.linalg.inv(scores.T @ scores + size * np.eye(size))
    return Form(
        units=sds,
        own_scales=True,
        groups=np.arange(size),
        with_degrees=True,
        tails=TAILS,
        negative=np.flatnonzero(np.triu(precision > 0, 1)),
        anchors=np.zeros(0, int),
    )


def _checked(form: Any, nodes: Nodes) -> Form:
    """A copy of the form, as JAX ties an array to the precision in which it first saw it."""
    if not isinstance(form, dict) or form.keys() != Form.__required_keys__:
        raise ValueError("form is not that of a learned graph. Pass learn_graph(...).form.")
    if len(form["units"]) != len(nodes):
        raise ValueError(
            f"form is for {len(form['units'])} nodes, and signals has {len(nodes)}. Pass the form "
            "of a graph that was learned from the same columns."
        )
    copy: Any = {name: np.array(value) for name, value in form.items()}
    return copy


def _smooth_covariance(keys: np.ndarray, form: Form, scale: Any, chance: float) -> jax.Array:
    """The covariance of z, where each of the pairs `keys` is an edge with about this chance."""
    size, unit = len(form["units"]), typical_unit(form["units"])
    source, target = ends_of(keys, size)
    if scale is None:
        # Latent sites are free of units, so that samplers start near the posterior.
        step = numpyro.sample("relative_scale", dist.LogNormal(*STEP_PRIOR))
        scale = numpyro.deterministic("scale", unit * step)
    certain = dist.FoldedDistribution(dist.StudentT(form["tails"]), validate_args=False)
    weights = strengths(len(keys), chance, certain) * (unit / scale) ** 2
    signs, upright = np.where(np.isin(keys, form["negative"]), -1.0, 1.0), np.sign(form["units"])
    with numpyro.plate("pair", len(keys)):
        numpyro.deterministic("weights", weights / unit**2)
        numpyro.deterministic("sign", jnp.asarray(signs * upright[source] * upright[target]))

    diagonal = (
        jnp.zeros(size).at[source].add(weights).at[target].add(weights) * form["with_degrees"]
    )
    basis = group_basis(form["groups"])
    if len(alone := np.flatnonzero(~basis.any(axis=1))):
        own = numpyro.sample("own_precision", dist.Normal().expand([len(alone)]).to_event(1))
        diagonal = diagonal.at[alone].add(jnp.exp(OWN_PRIOR[0] + OWN_PRIOR[1] * own))
    upper = jnp.zeros((size, size)).at[source, target].set(signs * weights)
    covariance, log_det = inverse_and_log_det(
        jnp.diag(diagonal) - upper - upper.T + basis @ basis.T
    )
    if not basis.size:
        return covariance + 0 * log_det  # which is NaN unless the precision is positive definite
    sums = covariance @ basis  # on which z is conditioned to be zero
    return covariance - sums @ inverse_and_log_det(basis.T @ sums)[0] @ sums.T


def _row_distribution(
    values: np.ndarray, smooth: jax.Array, form: Form, noise_scale: Any
) -> PrecisionNormal:
    """Add the noise, the factors, the scales and the means to the covariance of z."""
    units, anchors, size = form["units"], form["anchors"], len(smooth)
    scales = jnp.asarray(units)
    with numpyro.plate("node", size):
        offset = numpyro.sample("offset", dist.Normal().mask(False))
        mean = numpyro.deterministic("mean", np.nanmean(values, axis=0) + units * offset)
        if form["own_scales"]:
            scales *= jnp.exp(GAIN_SPREAD * numpyro.sample("gain", dist.Normal()))
    if noise_scale is None:
        shape = [size] if has_own_noise(form["own_scales"], len(anchors)) else []
        level = numpyro.sample("noise", dist.Normal().expand(shape).to_event())
        noise = (
            jnp.exp(NOISE_PRIOR[0] + NOISE_PRIOR[1] * level) + LEAST_NOISE * (units / scales) ** 2
        )
        numpyro.deterministic("noise_scale", jnp.exp(jnp.log(noise * scales**2).mean() / 2))
    else:
        noise = (noise_scale / scales) ** 2
    covariance = smooth + jnp.diag(noise)
    if len(anchors):
        loading = numpyro.sample("loading", dist.Normal().expand([size, len(anchors)]).to_event(2))
        # The zeros stop the factors from rotating into one another, which no chain could follow.
        reach = np.outer(np.nanstd(values, axis=0) / np.abs(units), np.ones(len(anchors)))
        reach[anchors] = np.tril(reach[anchors])
        factors = reach * loading * (units / scales)[:, None]
        covariance += factors @ factors.T
    precision, log_det = inverse_and_log_det(covariance)
    log_det += jnp.log(scales**2).sum()
    return PrecisionNormal(mean, precision / jnp.outer(scales, scales), -log_det)


def strengths(pairs: int, present: float, certain: dist.Distribution) -> jax.Array:
    """Each pair's strength, when an edge is present with about this probability.

    A soft threshold on a normal variable makes most strengths tiny without the valley between a
    spike and a slab, which NUTS seldom crosses. `certain` is the prior where all are edges.
    """
    if present >= 1:
        with numpyro.plate("pair", pairs):
            strength = numpyro.sample("strength", certain)
            numpyro.deterministic("edge", jnp.ones(pairs))
        return strength
    centre = NormalDist().inv_cdf(present)
    mean_affinity = numpyro.sample("mean_affinity", dist.Normal(centre, AFFINITY_SD))
    with numpyro.plate("pair", pairs):
        affinity = numpyro.sample("affinity", dist.Normal(mean_affinity))
        numpyro.deterministic("edge", jnp.where(affinity > 0, 1.0, 0.0))
    return jax.nn.sigmoid(SHARPNESS * affinity) * jnp.exp(WEIGHT_SPREAD * affinity) / 2
