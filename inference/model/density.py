"""NumPyro's own log density of the untouched model, against which all else is checked."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..tracing.program import apply_numpy, trace
from ..tracing.rounding import nudging
from .call import TRACING, Call
from .missing import unwrap
from .outline import site_kind

Point = Mapping[str, np.ndarray]  # a value for each latent site

_NUDGE = 1e-13  # some hundred times the rounding error of one operation


class Density:
    """Each sample site's log densities, and each deterministic site's value, at a point.

    It departs from `numpyro.infer.util.log_density` only for missing values: a NaN observation
    counts for nothing, and the entries that `obs_mask` leaves unused have their own distribution.
    `priors` stands in for what the model would compute from all its rows.
    """

    def __init__(self, call: Call, like: Point, priors: Mapping[str, Any] | None = None) -> None:
        self.call, self.priors = call, priors
        self.kinds: dict[str, str] = {}
        with TRACING:
            self.program, self._outputs = trace(self.traced, _arrays(like))

    def traced(self, point: Point) -> dict[str, Any]:
        """The sites' log densities and values at a point, for JAX to trace."""
        sites, found = self.call.trace(point, masked=False, priors=self.priors), {}
        for name, site in sites.items():
            if kind := site_kind(site):
                self.kinds[name] = kind
                derived = kind == "deterministic"
                found[name] = jnp.asarray(site["value"]) if derived else self._terms(site, sites)
        return found

    def __call__(self, point: Point) -> dict[str, np.ndarray]:
        return self._evaluated(_arrays(point), apply_numpy)

    def nudged(self, point: Point, seed: int) -> dict[str, np.ndarray]:
        """The values with a tiny random error in each step, to show how much rounding matters."""
        rng = np.random.default_rng(seed)

        def nudge(x: Any) -> Any:
            if getattr(x.dtype, "kind", "key") != "f":
                return x
            size = max(_NUDGE, 2 * float(np.finfo(x.dtype).eps))
            return np.asarray(x * (1 + size * rng.uniform(-1, 1, x.shape)), x.dtype)

        point = {name: nudge(x) for name, x in _arrays(point).items()}
        return self._evaluated(point, nudging(nudge))

    def _evaluated(self, point: Point, apply: Any) -> dict[str, np.ndarray]:
        found = self.program(*(point[name] for name in sorted(point)), apply=apply)
        return dict(zip(self._outputs, found, strict=True))

    def _terms(self, site: dict[str, Any], sites: dict[str, dict[str, Any]]) -> Any:
        """The log density of a sample site, entry by entry."""
        name, fn, value = site["name"], site["fn"], site["value"]
        base, mask = unwrap(fn)
        joined = tuple(range(base.event_dim - fn.event_dim, 0))  # by `to_event`

        def only(chosen: Any) -> Any:
            chosen = jnp.asarray(chosen)
            filler = base.support.feasible_like(jnp.zeros(jnp.shape(value)))
            safe = jnp.where(chosen.reshape(chosen.shape + (1,) * base.event_dim), value, filler)
            return jnp.where(chosen, base.log_prob(safe), 0.0).sum(joined)

        if site["is_observed"] and self.call.has_gaps(name, value):
            terms = only(mask & ~jnp.isnan(value).all(tuple(range(-base.event_dim, 0))))
        elif 0 in fn.batch_shape:  # NumPyro cannot sum over the events of an empty batch
            return jnp.zeros(())
        else:
            terms = _log_prob(fn, value) if type(base) is dist.Normal else fn.log_prob(value)
        terms = terms if site["scale"] is None else terms * site["scale"]
        if partner := self.call.observed_partner(name):
            return jnp.sum(terms) + jnp.sum(only(unwrap(sites[partner]["fn"])[1]))
        return jnp.asarray(terms)


@jax.jit
def _log_prob(fn: dist.Distribution, value: Any) -> Any:
    """Traced once for each shape. Not every distribution survives being an argument of `jit`."""
    return fn.log_prob(value)


def _arrays(point: Point) -> dict[str, np.ndarray]:
    return {name: np.array(value) for name, value in point.items()}
