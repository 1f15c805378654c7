"""NumPyro's own log density of a model, run by JAX in float64, and its Gaussian integrals.

Nothing here uses the package. A quadratic is fixed by its values, so the Hessian comes from
differences, which are exact, and which trust no derivative rule.
"""

from functools import cached_property
from itertools import combinations
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import potential_energy

# Each program runs a few hundred times, so compiling it well would cost more than it saves.
QUICK_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
FAR = (3.0, 200.0)  # the spreads of the points that test a quadratic; one passes a clip at 50
ROUNDING = 1e-8  # relative to the terms of a quadratic; its differences keep about 11 digits
CONDITION_LIMIT = 1e-7  # of the Hessian, past which those digits no longer settle an answer


class NotQuadratic(Exception):
    """The density is not Gaussian in the sites that were to be integrated out."""


class Undetermined(Exception):
    """NumPyro's density is improper, or too nearly so to tell."""


class Integral(NamedTuple):
    log_value: float
    mean: dict  # by site, flat; only of the sites that are affine in the integrated ones
    cov: dict
    used: dict  # the entries that the density reads; `obs_mask` leaves some without any


class Density:
    """On the unconstrained space that NumPyro's samplers use. Use it with float64 enabled."""

    def __init__(self, model, arguments):
        self._model, self._arguments = model, arguments
        self.shapes, self.deterministic, self.features = {}, [], []
        jax.eval_shape(self._discover)
        ends = np.cumsum([prod(shape) for shape in self.shapes.values()])
        self.size = int(ends[-1])
        self._places = dict(
            zip(self.shapes, np.split(np.arange(self.size), ends[:-1]), strict=True)
        )

    def _discover(self):
        def feasible(site):
            if site["type"] == "sample" and not site["is_observed"]:
                shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
                return site["fn"].support.feasible_like(jnp.zeros(shape))

        model = handlers.substitute(handlers.seed(self._model, 0), substitute_fn=feasible)
        with handlers.trace() as trace:
            self.features = model(*self._arguments)
        for name, site in trace.items():
            if site["type"] == "deterministic":
                self.deterministic.append(name)
            elif site["type"] == "sample" and not site["is_observed"]:
                self.shapes[name] = biject_to(site["fn"].support).inverse_shape(site["value"].shape)

    def places(self, sites):
        return np.concatenate([np.zeros(0, int), *(self._places[site] for site in sites)])

    def by_site(self, point):
        return {name: point[at].reshape(self.shapes[name]) for name, at in self._places.items()}

    def _at(self, point):
        free, tracer = self.by_site(point), handlers.trace(self._model)
        energy = potential_energy(tracer, self._arguments, {}, free)
        return -energy, {n: tracer.trace[n]["value"] for n in [*free, *self.deterministic]}

    @cached_property
    def _compiled(self):
        return jax.jit(self._at, compiler_options=QUICK_COMPILE)

    def __call__(self, point):
        """The log density, and the values of the latent and deterministic sites."""
        log, values = self._compiled(point)
        return float(log), {name: np.asarray(value) for name, value in values.items()}

    def integral(self, block, point):
        """Over the sites of `block`, with the others held at `point`."""
        at = self.places(block)
        unit = np.eye(len(at))

        def moved(z):
            whole = np.array(point)
            whole[at] = z
            return whole

        def log(z):
            return float(self._compiled(moved(z))[0])

        centre, origin = self(moved(0.0))
        if not np.isfinite(centre):
            return Integral(-np.inf, {}, {}, {})
        up, stepped = zip(*(self(moved(e)) for e in unit), strict=True) if len(at) else ((), ())
        up, down = np.array(up), np.array([log(-e) for e in unit])
        slope, hessian = (up - down) / 2, np.diag(2 * centre - up - down)
        for i, j in combinations(range(len(at)), 2):
            hessian[i, j] = hessian[j, i] = up[i] + up[j] - centre - log(unit[i] + unit[j])
        maps = {
            name: np.array([(s[name] * 1.0 - x).ravel() for s in stepped])
            .reshape(len(at), x.size)
            .T
            for name, x in origin.items()
        }
        for spread in FAR:
            z = np.random.default_rng(0).normal(size=len(at)) * spread
            found, values = self(moved(z))
            terms = 1 + abs(centre) + abs(slope) @ abs(z) + abs(z) @ abs(hessian) @ abs(z)
            if not abs(centre + slope @ z - z @ hessian @ z / 2 - found) <= ROUNDING * terms:
                raise NotQuadratic(block)
            maps = {
                name: m
                for name, m in maps.items()
                if np.allclose(origin[name].ravel() + m @ z, values[name].ravel(), 1e-9, 1e-9)
            }

        optional = self.places(name for name in block if name.endswith("_unobserved"))
        kept = ~(np.isin(at, optional) & (abs(np.diag(hessian)) < ROUNDING))
        slope, hessian = slope[kept], hessian[np.ix_(kept, kept)]
        spectrum = np.linalg.eigvalsh(hessian)
        if (spectrum < CONDITION_LIMIT * max(spectrum.max(initial=1), abs(centre))).any():
            raise Undetermined("the Hessian is too ill-conditioned to judge by")
        cov = np.linalg.inv(hessian)
        mode = cov @ slope
        return Integral(
            centre + slope @ mode / 2 - np.log(spectrum / (2 * np.pi)).sum() / 2,
            {name: origin[name].ravel() + m[:, kept] @ mode for name, m in maps.items()},
            {name: m[:, kept] @ cov @ m[:, kept].T for name, m in maps.items()},
            {name: ~m[:, ~kept].any(1) for name, m in maps.items()},
        )
