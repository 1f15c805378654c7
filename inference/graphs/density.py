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
WARMUP = 200  # steps, few because every run starts among draws that are near its target
# A restart need only tell one mode from another, but must not stop on a slow stretch.
CLIMB = {"maxiter": 300, "ftol": 1e-12}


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
            self.units[sites.signal_site.name] = fit.origin.data.spread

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

    def sample(
        self, free: Mapping[str, np.ndarray | None], temperature: float, near: Draws, **run: Any
    ) -> Chains:
        """NUTS on the density to the power 1 / `temperature`, started among the draws `near`.

        `free[site]` holds the flat positions that move, or None if the whole site does. All else
        stays at the fit.
        """

        def tempered() -> None:
            values: dict[str, Any] = dict(self.point)
            for site, entries in free.items():
                support = self.sites.supports.get(site, constraints.real)
                flat = dist.ImproperUniform(support, (), near[site].shape[1:], validate_args=False)
                value = numpyro.sample(site, flat)
                if entries is not None:
                    whole = jnp.ravel(values[site]).at[entries].set(value, unique_indices=True)
                    value = whole.reshape(values[site].shape)
                values[site] = value
            numpyro.factor("density", self.log_density(values) / temperature)

        with float64(self.call):
            sampler = Sampler(tempered, warmup=WARMUP, near=near)
        return sampler.run(**run)

    def climb(self, start: Draws) -> float:
        """The log density that L-BFGS reaches from a value of every site."""
        sizes = [x.size for x in start.values()]
        units = np.repeat([self.units[site] for site in start], sizes)
        lower = np.repeat([NEARLY_ZERO if self.is_positive(k) else -np.inf for k in start], sizes)

        def flat(values: Draws) -> np.ndarray:
            return np.concatenate([np.ravel(values[site]) for site in start])

        def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
            parts = np.split(position * units, np.cumsum(sizes)[:-1])
            values = {k: x.reshape(start[k].shape) for k, x in zip(start, parts, strict=True)}
            value, gradient = self.value_and_gradient(values)
            return float(np.nan_to_num(-value, nan=np.inf)), -np.nan_to_num(flat(gradient)) * units

        bounds = optimize.Bounds(lower, np.inf)
        found = optimize.minimize(loss, flat(start) / units, jac=True, bounds=bounds, options=CLIMB)
        return -found.fun
