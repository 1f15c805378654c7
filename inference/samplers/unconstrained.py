"""A whole model as a density of points, with every latent site in unconstrained coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.util import compute_log_probs, constrain_fn, potential_energy, unconstrain_fn

from ..model.replay import Draws
from ..tracing.program import evaluate
from .points import as_point, as_sites, site_sizes


class Unconstrained:
    """Of a model without arguments. A point joins the sites' values in the order of `shapes`."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = lambda: handlers.seed(model, 0)()
        with jax.enable_x64(True):
            self.shapes, self.values_in_a_draw = _free_shapes(model)
        self.size = int(site_sizes(self.shapes).sum())

    def unconstrain(self, values: Draws) -> np.ndarray:
        """The points of draws of shape (n, ...)."""

        def one(point: Draws) -> jax.Array:
            free = unconstrain_fn(self._model, (), {}, point)
            return as_point(free[site] for site in self.shapes)

        given = {site: np.array(values[site], dtype=np.float64) for site in self.shapes}
        return evaluate(jax.vmap(one), given)

    def constrain(self, point: jax.Array) -> dict[str, jax.Array]:
        """The sites' values at a point, for JAX to trace."""
        return constrain_fn(self._model, (), {}, as_sites(point, self.shapes))

    def log_density(self, point: jax.Array) -> jax.Array:
        """Of the model at a point, for JAX to trace."""
        return -potential_energy(self._model, (), {}, as_sites(point, self.shapes))

    def log_likelihood(self, point: jax.Array) -> Any:
        """The part of it that the observations and factors give."""
        logs, sites = compute_log_probs(self._model, (), {}, self.constrain(point))
        return sum((x for name, x in logs.items() if sites[name]["is_observed"]), jnp.zeros(()))


def _free_shapes(model: Callable[[], Any]) -> tuple[dict[str, tuple[int, ...]], int]:
    """The unconstrained shape of each latent site, and the number of values in one draw."""
    shapes, sizes = {}, []

    def start(site: dict[str, Any]) -> Any:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"the plate {site['name']!r} is subsampled, and NUTS needs all the data. "
                "Remove subsample_size."
            )
        return init_to_uniform(site)

    def visit() -> None:
        started = handlers.substitute(handlers.seed(model, 0), substitute_fn=start)
        for name, site in handlers.trace(started).get_trace().items():
            if site["type"] == "sample" and not site["is_observed"]:
                shapes[name] = biject_to(site["fn"].support).inverse_shape(site["value"].shape)
                sizes.append(site["value"].size)

    jax.eval_shape(visit)
    if not shapes:
        raise ValueError("the model has no latent site, so there is nothing to sample")
    return shapes, sum(sizes)
