"""The distributions that have a closed form, and each Gaussian one as independent residuals.

To add a Gaussian family, write its residuals and give it an entry in `FAMILIES`, at the end of this
file; docs/architecture.md has the steps. A distribution of `ppl_models` declares its residuals
itself: see `DeclaredGaussian`.

These functions run under a JAX trace. A `site` is NumPyro's message for a sample site.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints
from scipy import sparse

from ppl_models.declarations import (
    DeclaredGaussian,
    is_declared_gaussian,
    is_declared_variance_prior,
)
from ppl_models.sparse import SparseDesign

from ..linalg.basis import zero_sum_basis
from .missing import unwrap

Shape = tuple[int, ...]

BASIS_LIMIT = 2000  # entries of an event; past it, a basis of the support would fill the factor in


class Residuals(NamedTuple):
    """A site's log density, as a sum over rows of

        power · (−½ (residual / scale)² − share · log(scale √(2π)))

    plus, over its events, power · extra.

    Attributes:
        residual: of shape (*batch, rows) for a multivariate event, so an event of several axes is
            flattened. It may use the linear operations of docs/models.md on the value and the mean.
        scale: it broadcasts to the residual. A factor that scales the whole distribution belongs
            here and not in the residual, or else an unknown noise is not seen to be conjugate.
        share: one Python number: the rank of an event over its number of rows.
        extra: the rest of the log normalising constant, which broadcasts to the batch.
        power: the weight from masks and `handlers.scale`, which `residuals_of` fills in.
    """

    residual: Any
    scale: Any
    share: Any = 1.0
    extra: Any = 0.0
    power: Any = 1.0


class Subspace(NamedTuple):
    """How a latent site that lives on a subspace is given by free coordinates.

    Attributes:
        shape: from the distribution and the site's shape to the coordinates' shape, or to None
            if this distribution needs none.
        embed: from the distribution and the coordinates to the site's value.
        constraints: from the distribution and the coordinates' shape to the group of each
            coordinate, if the solver must hold each group's sum at zero. Otherwise to None.
        residuals_of_coordinates: whether the residuals take the coordinates, and not the value.
    """

    shape: Callable[[Any, Shape], Shape | None]
    embed: Callable[[Any, Any], Any]
    constraints: Callable[[Any, Shape], np.ndarray | None] = lambda fn, shape: None
    residuals_of_coordinates: bool = False


class Family(NamedTuple):
    """All that the backends know of one class of Gaussian distributions.

    Attributes:
        residuals: from the distribution and a value to its `Residuals`. The value may have more or
            fewer batch axes than the distribution.
        objection: from the distribution, and whether the site is observed, to the reason why the
            residuals do not hold, or to None if they do.
        subspace: its coordinates, if the support is not the whole space.
        moments: from the distribution to the mean and the sd of each entry. Give it only if each
            entry is marginally normal. The self-check does not cover it, so test it against
            draws. Without it, predictions of the site are made from draws.
    """

    residuals: Callable[[Any, Any], Residuals]
    objection: Callable[[Any, bool], str | None] = lambda fn, observed: None
    subspace: Subspace | None = None
    moments: Callable[[Any], tuple[Any, Any]] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScalePrior:
    """A conjugate prior, which gives a variance v the density exp(c − (a + 1) log v − b / v)."""

    parameters: tuple[Any, ...]  # a, b and c
    sign: float = field(metadata={"static": True})  # 1 if the site is v, and -1 if it is 1 / v


def family_of(base: dist.Distribution) -> Family | None:
    """The family of a distribution's exact type, since a subclass may have another density."""
    return _DECLARED if is_declared_gaussian(base) else FAMILIES.get(type(base))


def is_flat(base: dist.Distribution) -> bool:
    """Whether the density is constant on the whole space."""
    return type(base) is dist.ImproperUniform and is_on_the_reals(base)


def is_on_the_reals(base: dist.Distribution) -> bool:
    """Whether the support is the whole space."""
    support = base.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def is_improper(base: dist.Distribution, mask: Any) -> bool:
    """Whether a prior with this mask has no finite integral."""
    masked = isinstance(mask, bool | np.ndarray) and not np.all(mask)
    return masked or type(base) is dist.ImproperUniform or is_declared_variance_prior(base)


def objection(site: dict[str, Any]) -> str | None:
    """Why `residuals_of` cannot give a site's density, or None if it can."""
    base = unwrap(site["fn"])[0]
    if (family := family_of(base)) is None:
        return f"its {type(base).__name__} prior is not among the Gaussian families that are solved"
    return family.objection(base, site["is_observed"])


def residuals_of(site: dict[str, Any], coordinates: Any) -> Residuals:
    """The residuals of a Gaussian site. `coordinates` are those that `embed` was given, if any."""
    base, mask = unwrap(site["fn"])
    family = family_of(base)
    assert family is not None
    value = site["value"] if coordinates is None else coordinates
    if coordinates is None:
        value = jnp.broadcast_to(value, np.broadcast_shapes(jnp.shape(value), site["fn"].shape()))
    of_coordinates = family.subspace is not None and family.subspace.residuals_of_coordinates
    found = family.residuals(base, value if of_coordinates else site["value"])
    batch = jnp.shape(value)[: jnp.ndim(value) - base.event_dim]
    shape = batch + found.residual.shape[-1:] if base.event_dim else batch
    power = mask
    if site["scale"] is not None:
        outer = site["fn"].event_dim - base.event_dim
        power = mask * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * outer)
    if jnp.ndim(found.residual) > len(shape):
        raise TypeError(
            f"the residuals of {type(base).__name__} at site {site['name']!r} have shape "
            f"{found.residual.shape}. Flatten each event, to give them the shape (*batch, rows)."
        )
    residual = jnp.broadcast_to(found.residual, shape)
    return found._replace(residual=residual, power=_summed_to(batch, power))


def _summed_to(batch: Shape, power: Any) -> Any:
    """NumPyro broadcasts a log density against a larger weight, so each term gets their sum."""
    full = np.broadcast_shapes(batch, jnp.shape(power))
    if full == batch:
        return power
    added = len(full) - len(batch)
    axes = [axis for axis, size in enumerate(full) if axis < added or size != batch[axis - added]]
    return jnp.broadcast_to(jnp.asarray(power, float), full).sum(axes).reshape(batch)


def mean_and_sd(fn: dist.Distribution) -> tuple[Any, Any] | None:
    """The mean and the sd of each entry, if the distribution's family gives them."""
    base = unwrap(fn)[0]
    family = family_of(base)
    return family.moments(base) if family and family.moments else None


def coordinate_shape(fn: dist.Distribution, shape: Shape) -> Shape | None:
    """The shape of a latent site's free coordinates, or None if it does not live on a subspace."""
    base = unwrap(fn)[0]
    family = family_of(base)
    if family is None or family.subspace is None or family.objection(base, False):
        return None
    return family.subspace.shape(base, shape)


def embed(fn: dist.Distribution, coordinates: Any) -> Any:
    """The value of a site that lives on a subspace, from its coordinates."""
    base = unwrap(fn)[0]
    return _subspace(base).embed(base, coordinates)


def sum_constraints(base: dist.Distribution, shape: Shape) -> np.ndarray | None:
    """For a site on a subspace, the groups of its coordinates that must sum to zero, if any."""
    return _subspace(base).constraints(base, shape)


def _subspace(base: dist.Distribution) -> Subspace:
    family = family_of(base)
    assert family is not None and family.subspace is not None
    return family.subspace


def scale_prior(site: dict[str, Any]) -> ScalePrior | None:
    """A site's prior, if it is conjugate for a variance or a precision."""
    base, mask = unwrap(site["fn"])
    improper = is_declared_variance_prior(base)
    sign = 1.0 if improper else {dist.InverseGamma: 1.0, dist.Gamma: -1.0}.get(type(base))
    if sign is None or mask is not True or site["scale"] is not None:
        return None
    a, b = jnp.asarray(base.concentration, float), jnp.asarray(base.rate, float)
    c = 0.0 if improper else a * jnp.log(b) - lax.lgamma(a)
    return ScalePrior(tuple(jnp.broadcast_to(x, jnp.shape(site["value"])) for x in (a, b, c)), sign)


def _along(matrix: Any, value: Any, axis: int) -> Any:
    return jnp.moveaxis(SparseDesign(matrix) @ jnp.moveaxis(value, axis, 0), 0, axis)


def _normal(fn: dist.Normal, value: Any) -> Residuals:
    return Residuals(jnp.subtract(fn.loc, value), fn.scale)


def _log_normal(fn: dist.LogNormal, value: Any) -> Residuals:
    return Residuals(fn.loc - jnp.log(value), fn.scale, extra=-jnp.log(value))


def _log_normal_objection(fn: dist.LogNormal, observed: bool) -> str | None:
    return None if observed else "its LogNormal prior is Gaussian only in the logarithm"


def _multivariate(fn: Any, value: Any) -> Residuals:
    """Whiten by a triangular matrix with a unit diagonal, and put the diagonal into the scale."""
    if "precision_matrix" in vars(fn):  # it was given so, and inverting twice would lose digits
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


def _zero_sum_objection(fn: dist.ZeroSumNormal, observed: bool) -> str | None:
    solved = not observed and np.size(fn.scale) == 1
    return None if solved else "a ZeroSumNormal is solved only as a prior with one scale"


def _zero_sum_shape(fn: dist.ZeroSumNormal, shape: Shape) -> Shape:
    batch = len(shape) - fn.event_dim
    return shape[:batch] + tuple(size - 1 for size in shape[batch:])


def _zero_sum_value(fn: dist.ZeroSumNormal, coordinates: Any) -> Any:
    for axis in range(-fn.event_dim, 0):
        basis = zero_sum_basis(np.zeros(coordinates.shape[axis] + 1, int))
        coordinates = _along(basis, coordinates, axis)
    return coordinates


def _declared_shape(fn: DeclaredGaussian, shape: Shape) -> Shape | None:
    """A small event gets a basis of its support. A large one keeps its entries, constrained."""
    if (components := fn.zero_sum_components) is None:
        return None
    rank = len(components) - int(components.max(initial=-1)) - 1
    return shape if len(components) > BASIS_LIMIT else (*shape[:-1], rank)


def _declared_value(fn: DeclaredGaussian, coordinates: Any) -> Any:
    components = fn.zero_sum_components
    if components is not None and len(components) <= BASIS_LIMIT:
        coordinates = _along(zero_sum_basis(components), coordinates, -1)
    return fn.loc + coordinates


def _declared_constraints(fn: DeclaredGaussian, shape: Shape) -> np.ndarray | None:
    components = fn.zero_sum_components
    if components is None or len(components) <= BASIS_LIMIT:
        return None
    event = np.arange(np.prod(shape[:-1], dtype=int))[:, None]
    return (event * (components.max() + 1) + components).ravel()


def _car_objection(fn: dist.CAR, observed: bool) -> str | None:
    matrix = fn.adj_matrix
    single = isinstance(matrix, np.ndarray) and matrix.size == fn.event_shape[0] ** 2
    return None if fn.is_sparse or single else "its CAR adjacency is not one NumPy or sparse array"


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


_MULTIVARIATE = Family(_multivariate, moments=lambda fn: (fn.loc, jnp.sqrt(fn.variance)))
_DECLARED = Family(
    lambda fn, value: Residuals(*fn.gaussian_residuals(value)),
    subspace=Subspace(_declared_shape, _declared_value, _declared_constraints),
)
FAMILIES: dict[type, Family] = {
    dist.Normal: Family(_normal, moments=lambda fn: (fn.loc, fn.scale)),
    dist.LogNormal: Family(_log_normal, objection=_log_normal_objection),
    dist.MultivariateNormal: _MULTIVARIATE,
    dist.LowRankMultivariateNormal: _MULTIVARIATE,
    dist.GaussianRandomWalk: Family(_random_walk),
    dist.ZeroSumNormal: Family(
        _zero_sum,
        objection=_zero_sum_objection,
        subspace=Subspace(_zero_sum_shape, _zero_sum_value, residuals_of_coordinates=True),
    ),
    dist.CAR: Family(_car, objection=_car_objection),
}
