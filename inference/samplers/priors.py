"""Points spread over a model's prior, in unconstrained coordinates, without compiling anything.

They are starting points and probes, and not exact draws: a family without a cheap quantile function
is replaced by one of the same mean and spread. The noise comes from NumPy, because JAX's generators
would have to be compiled.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import biject_to, constraints
from scipy import special

from ..model.call import Call, float64
from ..model.families import is_on_the_reals
from ..model.missing import unwrap
from ..tracing.batching import Batched
from .points import site_sizes

_VAGUE = 2.5  # the sd of a coordinate whose prior has no range: scales from about 0.01 to 100
_WIDEST = 5.0  # the largest sd of a log or a logit; wider points would overflow
_WITH_QUANTILES = (
    *(dist.Cauchy, dist.Exponential, dist.Gumbel, dist.HalfCauchy, dist.Laplace, dist.Logistic),
    *(dist.Uniform, dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution),
    dist.TwoSidedTruncatedDistribution,
)
_VECTORS = (dist.LowRankMultivariateNormal, dist.MultivariateStudentT)


class PriorPoints:
    """The prior's range for some latent sites, each given the sites before it in the model."""

    def __init__(self, call: Call, names: Sequence[str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # unconstrained, in the order of `names`
        self._real: set[str] = set()  # sites on the reals
        self._flat: set[str] = set()  # those whose prior has no range
        shapes = {name: call.sites[name].shape for name in names}
        # Few priors read the other latent sites, so one number does for all the entries of each.
        others = [n for n in call.named("latent") if n not in shapes and not call.sites[n].discrete]
        shapes |= dict.fromkeys(others, ())
        ends = np.cumsum([prod(shape) for shape in shapes.values()], dtype=int).tolist()
        starts, self._count = dict(zip(shapes, [0, *ends], strict=False)), max(ends, default=0)

        def take(noise: Any, name: str, shape: tuple[int, ...]) -> Any:
            return lax.slice(noise, [starts[name]], [starts[name] + prod(shape)]).reshape(shape)

        def point(normal: Any, uniform: Any) -> Any:
            def value(name: str, fn: Any) -> Any:
                shape = call.sites[name].shape
                found = None
                if name not in others or not unwrap(fn)[0].event_dim:
                    found = _spread(fn, *(take(x, name, shapes[name]) for x in (normal, uniform)))
                if found is not None or name in others:
                    return jnp.broadcast_to(0.0 if found is None else found, shape)
                vague.add(name)
                if _is_real(fn):
                    self._flat.add(name)
                transform = biject_to(fn.support)
                return transform(_VAGUE * take(normal, name, transform.inverse_shape(shape)))

            vague: set[str] = set()
            sites = call.trace({name: partial(value, name) for name in shapes})
            parts: list[Any] = [np.zeros(0)]
            for name in names:
                transform = biject_to(sites[name]["fn"].support)
                self.shapes[name] = transform.inverse_shape(shapes[name])
                if _is_real(sites[name]["fn"]):
                    self._real.add(name)
                if name in vague:
                    parts.append(_VAGUE * take(normal, name, (prod(self.shapes[name]),)))
                else:
                    parts.append(jnp.ravel(transform.inv(sites[name]["value"])))
            return jnp.concatenate(parts)

        with float64(call):
            self._point = Batched(point, np.zeros(self._count), np.zeros(self._count))

    def __call__(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """`n` finite points, from a Latin hypercube, so that each coordinate is covered evenly."""
        strata = rng.permuted(np.tile(np.arange(n), (self._count, 1)), axis=1).T
        uniform = (strata + rng.uniform(1e-9, 1 - 1e-9, strata.shape)) / n
        points = np.concatenate([x for (x,) in self._point(special.ndtri(uniform), uniform)])
        return np.where(np.isfinite(points), points, rng.normal(0, _VAGUE, points.shape))

    def far(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """The same, but with flat priors on the reals spread over magnitudes up to about 1,000."""
        points, flat = self(rng, n), self._among(self._flat)
        points[:, flat] = np.sinh(points[:, flat])
        return points

    @property
    def unbounded(self) -> np.ndarray:
        """Which coordinates belong to sites on the reals, and so are not scales or shares."""
        return self._among(self._real)

    def _among(self, names: set[str]) -> np.ndarray:
        sizes = site_sizes(self.shapes)
        return np.repeat([name in names for name in self.shapes], sizes)


def _is_real(fn: Any) -> bool:
    return is_on_the_reals(unwrap(fn)[0])


def _spread(fn: Any, normal: Any, uniform: Any) -> Any | None:
    """A value of the distribution from standard noise, or None if nothing gives its range."""
    base, mask = unwrap(fn)
    if isinstance(mask, bool | np.bool_ | np.ndarray) and not np.any(mask):
        return None
    if type(base) is dist.Normal:
        return base.loc + base.scale * normal
    if type(base) is dist.HalfNormal:
        return base.scale * jnp.abs(normal)
    if type(base) is dist.StudentT:
        return base.loc + base.scale * normal * (1 + normal**2 / 4)
    if type(base) is dist.MultivariateNormal:
        return base.loc + (base.scale_tril @ normal[..., None])[..., 0]
    if type(base) in _WITH_QUANTILES:
        if type(getattr(base, "base_dist", None)) is dist.StudentT:  # it has no quantile function
            return _spread(base.base_dist, normal, uniform)
        return base.icdf(uniform)
    if isinstance(base, dist.TransformedDistribution) and base.base_dist.shape() == base.shape():
        value = _spread(base.base_dist, normal, uniform)
        for transform in base.transforms if value is not None else ():
            value = transform(value)
        return value
    return _from_moments(base, normal)


def _from_moments(base: Any, normal: Any) -> Any | None:
    """A normal in the unconstrained coordinate, with about the distribution's mean and variance."""
    if base.event_dim and type(base) not in _VECTORS:
        return None
    try:
        mean, sd = base.mean, jnp.sqrt(base.variance)
    except NotImplementedError:
        return None
    if base.event_dim or base.support is constraints.real:
        return mean + sd * normal
    transform = biject_to(base.support)
    centre = transform.inv(mean)
    slope = jnp.exp(transform.log_abs_det_jacobian(centre, mean))
    return transform(centre + jnp.minimum(sd / slope, _WIDEST) * normal)
