"""The NumPyro model's own density around a learned graph: its gradient, its draws and its modes."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.util import log_density
from scipy import optimize

from ppl_models.signals import mask_of

from ..model.call import float64
from ..model.prepare import prepare
from ..model.replay import Draws
from ..samplers.chains import Chains
from ..samplers.nuts import Sampler
from ..tracing.compiled import compile_with_data
from .fit import LearnedGraph
from .learners.base import SiteValues

NUDGE = 1e-3  # in a site's unit: small enough for the gradient to change linearly
FLAT = 1e-9  # in the inverse of that unit: a change of gradient that may be only rounding
NEARLY_ZERO = 1e-10  # the optimiser's bound on a positive site, as the density may be −∞ at zero
# A restart need only tell one mode from another, but must not stop on a slow stretch.
CLIMB = {"maxiter": 300, "ftol": 1e-12}

# For each site that moves, the flat positions that do, or None for all. The rest stay at the fit.
Free = Mapping[str, np.ndarray | None]


class Density:
    """The density of a fit's model, with none of the learner's mathematics.

    Attributes:
        point: the fit, as the value of each latent site.
        units: the typical size of each site's entries.
    """

    def __init__(self, fit: LearnedGraph, sites: SiteValues) -> None:
        self.fit, self.sites = fit, sites
        allowed = mask_of(sites.keys, len(fit.nodes))
        model = partial(fit.origin.model, allowed=allowed, **sites.settings)
        self.call = prepare(model, (fit.readings,), {})
        self.point = {site: np.array(sites.values[site]) for site in self.call.named("latent")}
        self.units = dict.fromkeys(self.point, 1.0)
        self.units[sites.weight_site] = self.point[sites.weight_site].max() or 1.0
        if sites.signal_site:
            self.units[sites.signal_site.name] = np.median(sites.signal_site.units)

    def log_density(self, values: Mapping[str, Any]) -> jax.Array:
        with handlers.block():
            return log_density(self.call.run, (), {}, values)[0]

    @cached_property
    def value_and_gradient(self) -> Any:
        """The compiled function. It normalises a simplex, which then need only be positive."""

        def normalised(values: dict[str, Any]) -> jax.Array:
            shares = {k: x / x.sum() for k, x in values.items() if self.is_simplex(k)}
            return self.log_density(values | shares)

        with float64(self.call):
            return compile_with_data(jax.value_and_grad(normalised), self.point)

    def is_simplex(self, site: str) -> bool:
        return self.sites.supports.get(site) is constraints.simplex

    def is_positive(self, site: str) -> bool:
        return site in self.sites.supports

    def gradient_errors(self, seed: int) -> dict[str, float]:
        """For each site, the relative error in its value that would explain its gradient.

        At a mode the gradient is zero, or negative at an entry that is held at zero (the KKT
        conditions). What is left is compared with the change that a small nudge makes.
        """
        rng, errors = np.random.default_rng(seed), {}
        gradients = self.value_and_gradient(self.point)[1]
        for site, value in self.point.items():
            gradient = np.asarray(gradients[site])
            at_zero = self.is_positive(site) & (value == 0)
            nudge = NUDGE * self.units[site] * rng.random(value.shape)
            if site == self.sites.weight_site:  # the nudge adds no edges
                nudge *= ~at_zero
            moved = np.asarray(self.value_and_gradient(self.point | {site: value + nudge})[1][site])
            residual = np.abs(np.where(at_zero, np.maximum(gradient, 0), gradient)).max()
            error = NUDGE * residual / (np.abs(moved - gradient).max() + FLAT / self.units[site])
            errors[site] = float(np.nan_to_num(error, nan=np.inf))
        return errors

    def with_entries(self, free: Free, moved: Mapping[str, Any]) -> dict[str, Any]:
        """The fit with the `free` entries moved. Those of a simplex are shares of their sum."""
        values: dict[str, Any] = dict(self.point)
        for site, entries in free.items():
            whole, value = values[site], moved[site]
            if entries is not None:
                value = value * whole[entries].sum() if self.is_simplex(site) else value
                value = jnp.ravel(whole).at[entries].set(value, unique_indices=True)
            values[site] = jnp.reshape(value, whole.shape)
        return values

    def entries_of(self, free: Free, draws: Draws) -> dict[str, np.ndarray]:
        """The `free` entries of whole sites of shape (draw, ...), as `with_entries` takes them."""
        found = {}
        for site, entries in free.items():
            found[site] = x = draws[site]
            if entries is not None:
                x = x.reshape(len(x), -1)[:, entries]
                found[site] = x / x.sum(axis=1, keepdims=True) if self.is_simplex(site) else x
        return found

    def nearby(self, site: str, entries: np.ndarray | None, count: int, seed: int) -> np.ndarray:
        """Rough draws of some entries of a site, from the model's slope and curvature in each."""
        value, rng = self.point[site], np.random.default_rng([seed, *site.encode()])
        step, slopes = NUDGE * self.units[site], self.value_and_gradient(self.point)[1][site]
        moving = np.arange(value.size) if entries is None else entries
        draws = np.empty((count, len(moving)))
        for column, entry in enumerate(moving):
            moved = value.copy()
            moved.flat[entry] += step
            change = self.value_and_gradient(self.point | {site: moved})[1][site] - slopes
            spread = 1 / (np.sqrt(abs(change.flat[entry]) / step) + abs(slopes.flat[entry]))
            draws[:, column] = value.flat[entry] + spread * rng.standard_normal(count)
        draws = draws.reshape(count, *value.shape) if entries is None else draws
        draws = np.abs(draws) if self.is_positive(site) else draws
        return draws / draws.sum(axis=1, keepdims=True) if self.is_simplex(site) else draws

    def sample(
        self, free: Free, temperature: float, near: Draws, warmup: int, **run: Any
    ) -> Chains:
        """NUTS on the density to the power 1 / `temperature`, started among the draws `near`."""
        heat = np.array([temperature])  # an array is data, so each temperature is one program

        def tempered() -> None:
            moved = {}
            for site in free:
                support = self.sites.supports.get(site, constraints.real)
                shape = near[site].shape[1:]
                flat = dist.ImproperUniform(support, (), shape, validate_args=False)
                moved[site] = numpyro.sample(site, flat)
            numpyro.factor("density", self.log_density(self.with_entries(free, moved)) / heat)

        with float64(self.call):
            sampler = Sampler(tempered, warmup=warmup, near=near)
        return sampler.run(**run)

    def climb(self, free: Free, start: Draws) -> float:
        """The log density that L-BFGS reaches from a value of the `free` entries."""
        with float64(self.call):
            values = {k: np.array(x) for k, x in self.with_entries(free, start).items()}
        places = {k: np.arange(values[k].size) if x is None else x for k, x in free.items()}
        sizes = [len(entries) for entries in places.values()]
        units = np.repeat([self.units[site] for site in free], sizes)
        lower = np.repeat([NEARLY_ZERO if self.is_positive(k) else -np.inf for k in free], sizes)

        def flat(sites: Draws) -> np.ndarray:
            return np.concatenate([np.ravel(sites[k])[entries] for k, entries in places.items()])

        def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
            parts = np.split(position * units, np.cumsum(sizes)[:-1])
            for (site, entries), part in zip(places.items(), parts, strict=True):
                values[site].flat[entries] = part
            value, gradient = self.value_and_gradient(values)
            return float(np.nan_to_num(-value, nan=np.inf)), -np.nan_to_num(flat(gradient)) * units

        bounds = optimize.Bounds(lower, np.inf)
        found = optimize.minimize(
            loss, flat(values) / units, jac=True, bounds=bounds, options=CLIMB
        )
        return -found.fun
