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


@self_contained
def smooth_signals(
    signals: Any,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    degree: float | None = None,
    allowed: Any = None,
    forbidden: Any = None,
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
    """
    values, means, deviations, source, target = _read(signals, allowed, forbidden)
    size, spread = len(means), spread_of(deviations)
    check_settings(size, alpha, beta, degree)
    alpha = alpha or ALPHA
    if beta is None:
        beta = alpha / 4 / steepness(_sorted_distances(deviations), degree or DEGREE, False)

    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(len(source))).mask(False))
    weights = numpyro.deterministic("weights", shares * size / 2)
    scale = spread * np.where(np.isnan(values), GAP_PULL**-0.5, alpha**0.5)
    denoised = numpyro.sample("denoised", dist.Normal(means + deviations, scale).to_event(2))
    roughness = weights @ _distances(denoised - means, source, target)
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
) -> None:
    """The log-degree model (Kalofolias, 2016), which leaves no node isolated, as a density.

    With Z the squared distances between the centred nodes, the log density is a constant minus

        (‖W ∘ Z‖₁ − α Σ log degree + β‖W‖²/2) / 4s²,

    where s² is the typical node's variance. The latent sites are `weights` and, if readings are
    missing, `gaps`. The arguments are those of `smooth_signals`, except that `alpha` scales the
    weights up. Its default, 2β, makes them free of units.
    """
    values, means, deviations, source, target = _read(signals, allowed, forbidden)
    size, spread = len(means), spread_of(deviations)
    check_settings(size, alpha, beta, degree)
    if beta is None:
        slope = steepness(_sorted_distances(deviations), degree or DEGREE, True)
        beta = 1 / slope if alpha is None else 2 / (alpha * slope**2)
    alpha = alpha or 2 * beta

    ridge = dist.HalfNormal(spread * (2 / beta) ** 0.5, validate_args=False)  # zero is a weight
    weights = numpyro.sample("weights", ridge.expand([len(source)]).to_event(1))
    rows, columns = np.nonzero(np.isnan(values))
    filled = jnp.asarray(deviations)
    if len(rows):
        guess = dist.Normal(means[columns] + deviations[rows, columns], spread * GAP_PULL**-0.5)
        gaps = numpyro.sample("gaps", guess.to_event(1))
        filled = filled.at[rows, columns].set(gaps - means[columns])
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


def _read(signals: Any, allowed: Any, forbidden: Any) -> tuple[np.ndarray, ...]:
    """The readings, the node means, their difference, and the two ends of each permitted pair."""
    values, nodes = read_rows(signals)
    require_variation(len(values), *extremes(values), nodes)
    pairs = ends_of(permitted_keys(nodes, allowed, forbidden), len(nodes))
    means = node_means(values)
    return values, means, deviations_from(means, values), *pairs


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
