"""Choose the form and the edges of `graph_factor_analysis`, and fit its mode on them."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr

from ppl_models.graph_factor import Form, has_own_noise, typical_unit

from .alternation import Learned
from .factor.curvature import ONE_BLOCK
from .factor.descent import descend
from .factor.edges import EdgeSearch
from .factor.forms import best_form
from .factor.objective import Point
from .field import Field
from .summary import Centred

# The log density that may be left to gain at the mode: next to nothing where steps are cheap, and
# elsewhere enough to put every parameter within a two-hundredth of its standard error.
EXACT, CLOSE = 1e-14, 1e-5
STEPS = 2000  # after which the fit is reported as not converged


@dataclass(frozen=True)
class FactorFit:
    """The mode of `graph_factor_analysis`, given its form, its edges and its scale."""

    graph: Learned
    field: Field
    scale: float
    sites: dict[str, np.ndarray]  # the model's latent sites, except `strength`, which is the graph
    form: Form | None  # None in a graph that was stored before the model had forms


def learn_factors(
    data: Centred,
    permitted: np.ndarray,
    noise_scale: float | None,
    scale: float | None,
    degree: float | None,
) -> FactorFit:
    """`permitted` is a symmetric mask of the pairs that may be edges."""
    data, search = data.about_own_means(), EdgeSearch(permitted, scale)
    point = best_form(data, search, noise_scale)
    if degree is not None:
        point = search.with_edges(point, round(degree * len(permitted) / 2))
    point, history, converged = descend(
        point, EXACT if point.is_latent.sum() <= ONE_BLOCK else CLOSE, STEPS
    )
    problem, unit = point.problem, typical_unit(point.problem.units)
    present, scales = point.values.weight > 0, problem.units * point.gains
    source, target, _ = point.pairs.select(present)
    graph = Learned(source, target, point.values.weight[present] / unit**2, history, converged)
    field = Field(
        data.means + problem.units * point.values.offset,
        point.precision / np.outer(scales, scales),
        np.diag(point.noise * scales**2),
    )
    loading, anchors = _anchored(point.values.loading)
    own_noise = has_own_noise(problem.own_scales, len(anchors))
    sites = point.values._asdict() | {
        "own_precision": point.values.own_precision[problem.alone],
        "noise": point.values.noise if own_noise else point.values.shared_noise.reshape(()),
        "loading": loading,
    }
    del sites["weight"], sites["shared_noise"]
    form = Form(
        units=problem.units,
        own_scales=problem.own_scales,
        groups=problem.groups,
        with_degrees=problem.with_degrees,
        tails=point.tails,
        negative=_negative_pairs(point),
        anchors=anchors,
    )
    return FactorFit(graph, field, unit * point.ridge**0.25, sites, form)


def _anchored(loading: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loadings rotated so that their rows at some nodes are a triangle, and those nodes."""
    rotation, _, order = qr(loading.T, mode="economic", pivoting=True)
    return loading @ rotation, order[: loading.shape[1]]


def _negative_pairs(point: Point) -> np.ndarray:
    """The keys of the negative edges, and of the other pairs that lean that way."""
    source, target, sign = point.pairs
    negative = np.triu(point.pull > 0, 1) & (not point.problem.is_grouped)
    negative[source, target] = sign < 0
    return np.flatnonzero(negative)
