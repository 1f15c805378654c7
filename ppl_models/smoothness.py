"""Densities whose mode is a graph on which the signals are smooth."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .declarations import self_contained
from .signals import (
    deviations_from,
    ends_of,
    extremes,
    node_means,
    permitted_keys,
    read_rows,
    require_degree,
    require_positive,
    require_variation,
    spread_of,
)

ALPHA = 0.05  # the default of `smooth_signals`: light smoothing, about 5% of the way to neighbours
DEGREE = 5  # the mean degree that a sampler aims at when the call asks for none
# How hard a missing reading is tied to its row's average, where a node's edges sum to about 1. It
# is faint, and only keeps the density proper where a node has no neighbour with a reading.
GAP_PULL = 1e-3
# The sd of the nodes' log sds beyond which they are put on one scale. Signals from L† cancel in a
# row's sum, and there a node's variance tells its degree, so they may differ more.
UNEVEN, UNEVEN_IF_CANCELLING = 0.15, 0.45
CANCELLING = 0.7  # the variance of a row's sum, over that for independent nodes; L† gives about 0.2
ODD_RATIO = 5  # of one node's sd to the median, either way, which is enough by itself


@self_contained
def smooth_signals(
    signals: Any,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    degree: float | None = None,
    allowed: Any = None,
    forbidden: Any = None,
    standardize: bool | None = None,
) -> None:
    """GL-SigRep (Dong, Thanou, Frossard and Vandergheynst, 2016) as a density.

    With X the centred signals, the log density is a constant minus

        (‖X − Y‖² + α tr(Y L Yᵀ) + β‖L‖²) / 2σ²,    over Laplacians with tr L = n,

    where σ² is α times the typical node's variance. The latent sites are `shares` (the weights,
    scaled to sum to one) and `denoised` (Y, with the node means put back).

    Args:
        signals: of shape (rows, nodes), with NaN for a missing reading.
        alpha: how far the signals are smoothed. It has no units; the default is 0.05.
        beta: larger values give more edges. It has the units of ‖X‖².
        degree: a mean degree, in place of `beta`. Given neither, `learn_graph` chooses.
        allowed, forbidden: the pairs that may, or may not, be edges, as a networkx graph or a mask.
        standardize: whether X has each node divided by its sd, relative to the typical one. By
            default it has where the sds differ much, unless `beta` is given.
    """
    missing, scales, means, deviations, source, target = _read(
        signals, allowed, forbidden, standardize, beta
    )
    size, spread = len(means), spread_of(deviations)
    check_settings(size, alpha, beta, degree)
    alpha = alpha or ALPHA
    if beta is None:
        beta = alpha / 4 / steepness(_sorted_distances(deviations), degree or DEGREE, False)

    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(len(source))).mask(False))
    weights = numpyro.deterministic("weights", shares * size / 2)
    scale = spread * np.where(missing, GAP_PULL**-0.5, alpha**0.5)
    near = dist.Normal((means + deviations) * scales, scale * scales)
    denoised = numpyro.sample("denoised", near.to_event(2))
    roughness = weights @ _distances(denoised / scales - means, source, target)
    penalty = jnp.sum(_degrees(weights, source, target, size) ** 2) + 2 * weights @ weights
    numpyro.factor("smoothness", -(roughness + beta / alpha * penalty) / (2 * spread**2))


@self_contained
def log_degree(
    signals: Any,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    degree: float | None = None,
    allowed: Any = None,
    forbidden: Any = None,
    standardize: bool | None = None,
) -> None:
    """The log-degree model (Kalofolias, 2016), which leaves no node isolated, as a density.

    With Z the squared distances between the centred nodes, the log density is a constant minus

        (‖W ∘ Z‖₁ − α Σ log degree + β‖W‖²/2) / 4s²,

    where s² is the typical node's variance. The latent sites are `weights` and, if readings are
    missing, `gaps`. The arguments are those of `smooth_signals`, except that `alpha` scales the
    weights up. Its default, 2β, makes them free of units.
    """
    missing, scales, means, deviations, source, target = _read(
        signals, allowed, forbidden, standardize, beta
    )
    size, spread = len(means), spread_of(deviations)
    check_settings(size, alpha, beta, degree)
    if beta is None:
        slope = steepness(_sorted_distances(deviations), degree or DEGREE, True)
        beta = 1 / slope if alpha is None else 2 / (alpha * slope**2)
    alpha = alpha or 2 * beta

    ridge = dist.HalfNormal(spread * (2 / beta) ** 0.5, validate_args=False)  # zero is a weight
    weights = numpyro.sample("weights", ridge.expand([len(source)]).to_event(1))
    rows, columns = np.nonzero(missing)
    filled = jnp.asarray(deviations)
    if len(rows):
        unit, centre = scales[columns], means[columns] + deviations[rows, columns]
        guess = dist.Normal(centre * unit, spread * GAP_PULL**-0.5 * unit)
        gaps = numpyro.sample("gaps", guess.to_event(1))
        filled = filled.at[rows, columns].set(gaps / unit - means[columns])
    barrier = jnp.sum(jnp.log(_degrees(weights, source, target, size)))
    roughness = weights @ _distances(filled, source, target)
    numpyro.factor("smoothness", (alpha * barrier - 2 * roughness) / (4 * spread**2))


def check_settings(size: int, alpha: Any, beta: Any, degree: Any) -> None:
    """Refuse settings that are out of range or that contradict each other."""
    require_positive(alpha=alpha, beta=beta)
    if beta is not None and degree is not None:
        raise ValueError("beta and degree both set the number of edges. Give only one of them.")
    require_degree(size, degree)


def steepness(nearest: np.ndarray, degree: float, barrier: bool) -> float:
    """Roughly the s at which weights max(0, v_i + v_j − s·distance) have this mean degree.

    Each row of `nearest` holds a node's squared distances to the others, in rising order. A node
    whose neighbours share its v has weights s·(reach − distance), which must sum to 1, or to 1/v
    under the log barrier.
    """
    count = min(int(np.ceil(degree)), nearest.shape[1] - 1)
    reach = np.median(nearest[:, count])
    total = np.median((nearest[:, count, None] - nearest[:, :count]).sum(axis=1))
    reach, total = reach or nearest.max() or 1.0, total or nearest.max() or 1.0
    return float(np.sqrt(2 / reach) / np.sqrt(total) if barrier else 1 / total)


def node_scales(
    deviations: np.ndarray, seen: np.ndarray, standardize: Any, beta: Any
) -> np.ndarray:
    """What each node is divided by: its sd over the geometric mean of them all, or else one.

    `deviations` are from each node's own mean, with zero in the gaps, and may be compressed.
    `seen` is the number of each node's readings.
    """
    if standardize not in (None, True, False):
        raise ValueError(f"standardize is {standardize!r}. Give True or False, or leave it out.")
    squares = np.einsum("tn,tn->n", deviations, deviations)
    logs = np.log(squares / seen) / 2
    if standardize is None and beta is None:
        cancelling = np.sum(deviations.sum(axis=1) ** 2) < CANCELLING * squares.sum()
        uneven = logs.std() > (UNEVEN_IF_CANCELLING if cancelling else UNEVEN)
        standardize = uneven or np.abs(logs - np.median(logs)).max() > np.log(ODD_RATIO)
    return np.exp(logs - logs.mean()) if standardize else np.ones(len(logs))


def _read(
    signals: Any, allowed: Any, forbidden: Any, standardize: Any, beta: Any
) -> tuple[np.ndarray, ...]:
    """The gaps, the nodes' scales and means, the deviations, and the ends of each permitted pair.

    The means and the deviations are those of the readings over the scales.
    """
    values, nodes = read_rows(signals)
    require_variation(len(values), *extremes(values), nodes)
    pairs, missing = (
        ends_of(permitted_keys(nodes, allowed, forbidden), len(nodes)),
        np.isnan(values),
    )
    centred = np.nan_to_num(values - np.nanmean(values, axis=0))
    scales = node_scales(centred, np.sum(~missing, axis=0), standardize, beta)
    means = node_means(values / scales)
    return missing, scales, means, deviations_from(means, values / scales), *pairs


def _sorted_distances(deviations: np.ndarray) -> np.ndarray:
    """Each node's squared distances to the others, in rising order."""
    gram = deviations.T @ deviations
    return np.sort(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram)[:, 1:]


def _distances(deviations: Any, source: np.ndarray, target: np.ndarray) -> Any:
    """Each pair's squared distance. The row means cancel in it, and would only cost digits."""
    contrasts = deviations - deviations.mean(axis=1, keepdims=True)
    gram = contrasts.T @ contrasts
    return gram[source, source] + gram[target, target] - 2 * gram[source, target]


def _degrees(weights: Any, source: np.ndarray, target: np.ndarray, size: int) -> Any:
    return jnp.zeros(size).at[source].add(weights).at[target].add(weights)
