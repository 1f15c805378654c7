"""Each Gaussian family as independent standard residuals. These functions run under a JAX trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints
from scipy import sparse

from ppl_models import GraphNormal
from ppl_models.regression import ReferenceVariance
from ppl_models.sparse import SparseDesign

from ..linalg.basis import zero_sum_basis
from .missing import unwrap

BASIS_LIMIT = 2000  # nodes; on a larger graph a basis of the support would fill the factor in


class Residuals(NamedTuple):
    """A site's log density, as a sum over rows of

        power · (−½ (residual / scale)² − share · log(scale √(2π)))

    plus, over its events, power · extra. The rows of one event lie along the last axis.
    """

    residual: Any
    scale: Any
    share: Any = 1.0
    extra: Any = 0.0
    power: Any = 1.0  # masks and `handlers.scale`


def is_flat(base: dist.Distribution) -> bool:
    if type(base) is not dist.ImproperUniform:
        return False
    support = base.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def is_improper(base: dist.Distribution, mask: Any) -> bool:
    masked = isinstance(mask, bool | np.ndarray) and not np.all(mask)
    return masked or type(base) in (dist.ImproperUniform, ReferenceVariance)


def is_gaussian(site: dict[str, Any]) -> bool:
    """By exact type: a subclass may have another density."""
    base = unwrap(site["fn"])[0]
    if type(base) is dist.LogNormal:
        return site["is_observed"]
    if type(base) is dist.ZeroSumNormal:
        return not site["is_observed"] and coordinate_shape(base, base.shape()) is not None
    if type(base) is dist.CAR:
        return base.is_sparse or (
            isinstance(base.adj_matrix, np.ndarray)
            and base.adj_matrix.size == base.event_shape[0] ** 2
        )
    return type(base) in _RULES


def rows(site: dict[str, Any], coordinates: Any) -> Residuals:
    """The rows of a Gaussian site. `coordinates` are those that `embed` gave it, if any."""
    base, mask = unwrap(site["fn"])
    value = site["value"] if coordinates is None else coordinates
    if coordinates is None:
        value = jnp.broadcast_to(value, np.broadcast_shapes(jnp.shape(value), site["fn"].shape()))
    found = _RULES[type(base)](base, value if type(base) is dist.ZeroSumNormal else site["value"])
    batch = jnp.shape(value)[: jnp.ndim(value) - base.event_dim]
    shape = batch + found.residual.shape[-1:] if base.event_dim else batch
    power = mask
    if site["scale"] is not None:
        outer = site["fn"].event_dim - base.event_dim
        power = mask * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * outer)
    residual = jnp.broadcast_to(found.residual, shape)
    return found._replace(residual=residual, power=_summed_to(batch, power))


def _summed_to(batch: tuple[int, ...], power: Any) -> Any:
    """NumPyro broadcasts a log density against a larger weight, so each term gets their sum."""
    full = np.broadcast_shapes(batch, jnp.shape(power))
    if full == batch:
        return power
    added = len(full) - len(batch)
    axes = [axis for axis, size in enumerate(full) if axis < added or size != batch[axis - added]]
    return jnp.broadcast_to(jnp.asarray(power, float), full).sum(axes).reshape(batch)


def coordinate_shape(fn: dist.Distribution, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the free coordinates of a Gaussian site that lives on a subspace."""
    base = unwrap(fn)[0]
    if type(base) is dist.ZeroSumNormal and np.size(base.scale) == 1:
        batch = len(shape) - base.event_dim
        return shape[:batch] + tuple(size - 1 for size in shape[batch:])
    if type(base) is GraphNormal:
        large = base.graph.size > BASIS_LIMIT
        return shape if large else (*shape[:-1], len(base.graph.free))
    return None


def embed(fn: dist.Distribution, coordinates: Any) -> Any:
    """The value of such a site, through a sparse orthonormal basis."""
    base = unwrap(fn)[0]
    if type(base) is GraphNormal:
        if base.graph.size <= BASIS_LIMIT:
            coordinates = _along(zero_sum_basis(base.graph.component), coordinates, -1)
        return base.loc + coordinates
    for axis in range(-base.event_dim, 0):
        basis = zero_sum_basis(np.zeros(coordinates.shape[axis] + 1, int))
        coordinates = _along(basis, coordinates, axis)
    return coordinates


def zero_sum_groups(fn: dist.Distribution, shape: tuple[int, ...]) -> np.ndarray | None:
    """For a graph too large for a basis, the groups of coordinates that must sum to zero."""
    base = unwrap(fn)[0]
    if type(base) is not GraphNormal or base.graph.size <= BASIS_LIMIT:
        return None
    signal = np.arange(np.prod(shape[:-1], dtype=int))[:, None]
    return (signal * (base.graph.component.max() + 1) + base.graph.component).ravel()


def noise_prior(site: dict[str, Any]) -> tuple[float, Any] | None:
    """For a conjugate prior on a variance (1) or a precision (-1), that sign and (a, b, c).

    The density of the variance v is exp(c − (a + 1) log v − b / v).
    """
    base, mask = unwrap(site["fn"])
    signs = {dist.InverseGamma: 1.0, ReferenceVariance: 1.0, dist.Gamma: -1.0}
    if type(base) not in signs or mask is not True or site["scale"] is not None:
        return None
    sign, b = signs[type(base)], jnp.asarray(base.rate, float)
    a = jnp.asarray(base.concentration, float)
    c = 0.0 if type(base) is ReferenceVariance else a * jnp.log(b) - lax.lgamma(a)
    return sign, tuple(jnp.broadcast_to(x, jnp.shape(site["value"])) for x in (a, b, c))


def _along(matrix: Any, value: Any, axis: int) -> Any:
    return jnp.moveaxis(SparseDesign(matrix) @ jnp.moveaxis(value, axis, 0), 0, axis)


def _normal(fn: dist.Normal, value: Any) -> Residuals:
    return Residuals(jnp.subtract(fn.loc, value), fn.scale)


def _log_normal(fn: dist.LogNormal, value: Any) -> Residuals:
    return Residuals(fn.loc - jnp.log(value), fn.scale, extra=-jnp.log(value))


def _multivariate(fn: Any, value: Any) -> Residuals:
    """Whiten by a triangular matrix with a unit diagonal; the diagonal goes into the scale."""
    if "precision_matrix" in vars(fn):
        root = jnp.linalg.cholesky(fn.precision_matrix).mT
    else:
        lower = jnp.asarray(fn.scale_tril, float)
        identity = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
        root = solve_triangular(lower, identity, lower=True)
    diagonal = root[..., np.arange(root.shape[-1]), np.arange(root.shape[-1])]
    root, gap = root / diagonal[..., None], jnp.subtract(fn.loc, value)
    if root.size == root.shape[-1] ** 2:
        return Residuals(gap @ root.reshape(root.shape[-2:]).T, 1 / diagonal)
    return Residuals((root * gap[..., None, :]).sum(-1), 1 / diagonal)


def _random_walk(fn: dist.GaussianRandomWalk, value: Any) -> Residuals:
    steps = jnp.concatenate([value[..., :1], value[..., 1:] - value[..., :-1]], axis=-1)
    return Residuals(steps, jnp.expand_dims(fn.scale, -1))


def _zero_sum(fn: dist.ZeroSumNormal, coordinates: Any) -> Residuals:
    batch = coordinates.shape[: coordinates.ndim - fn.event_dim]
    return Residuals(coordinates.reshape(*batch, -1), jnp.reshape(fn.scale, ()))


def _graph(fn: GraphNormal, value: Any) -> Residuals:
    graph, gap = fn.graph, value - fn.loc
    residual = (gap[..., graph.source] - gap[..., graph.target]) * np.sqrt(graph.weight)
    share = len(graph.free) / max(len(graph.weight), 1)
    return Residuals(residual, fn.scale[..., None], share, graph.log_pdet / 2)


def _car(fn: dist.CAR, value: Any) -> Residuals:
    """xᵀ(D − αW)x = |α| Σ w_ij (x_i − sign(α) x_j)² + (1 − |α|) Σ d_i x_i², for a fixed W."""
    size, gap = fn.event_shape[0], value - fn.loc
    matrix = fn.adj_matrix if sparse.issparse(fn.adj_matrix) else fn.adj_matrix.reshape(size, size)
    edges = sparse.triu(sparse.coo_array(matrix, dtype=np.float64))
    weight = edges.data / np.where(edges.row == edges.col, 2, 1)
    degree = np.asarray(matrix.sum(-1), np.float64).ravel()
    alpha, precision = (jnp.expand_dims(x, -1) for x in (fn.correlation, fn.conditional_precision))
    across = (gap[..., edges.row] - jnp.sign(alpha) * gap[..., edges.col]) * np.sqrt(weight)
    residual = jnp.concatenate(
        [across, jnp.broadcast_to(gap * np.sqrt(degree), (*across.shape[:-1], size))], -1
    )
    scales = (precision * jnp.concatenate([jnp.abs(alpha), 1 - jnp.abs(alpha)], -1)) ** -0.5
    normalised = sparse.csr_array(matrix) * degree**-0.5 * degree[:, None] ** -0.5
    spectrum = _eigenvalues(normalised.toarray().tobytes(), size)
    extra = jnp.log(precision * degree * (1 - alpha * spectrum) / (2 * np.pi)).sum(-1) / 2
    return Residuals(residual, scales[..., np.repeat([0, 1], [len(weight), size])], 0.0, extra)


@lru_cache(maxsize=1)
def _eigenvalues(matrix: bytes, size: int) -> np.ndarray:
    return np.linalg.eigvalsh(np.frombuffer(matrix).reshape(size, size))


_RULES: dict[type, Callable[[Any, Any], Residuals]] = {
    dist.Normal: _normal,
    dist.LogNormal: _log_normal,
    dist.MultivariateNormal: _multivariate,
    dist.LowRankMultivariateNormal: _multivariate,
    dist.GaussianRandomWalk: _random_walk,
    dist.ZeroSumNormal: _zero_sum,
    dist.CAR: _car,
    GraphNormal: _graph,
}
