"""Coordinates for NUTS in which a group's effect narrows with its scale, so that no funnel is left.

The model keeps its density. Only the map from the unconstrained space changes, and NumPyro accounts
for its Jacobian as for that of any support.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.primitives import Messenger

from ..model.call import Call, float64, messages
from ..model.missing import unwrap
from ..model.replay import Draws
from ..tracing.program import evaluate

_SCALED = dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic
_DRAWS = 200  # from which the powers are taken
_NARROWING = 0.1  # the sd of the log of an effect's sd, from which a funnel slows NUTS down


def without_funnels(call: Call, near: Draws) -> Callable[[], Any]:
    """The model, with each such site as mean + sd^power · coordinate. `near` holds rough draws.

    Given its prior's sd, an entry's posterior sd goes as that to the power of the ratio of their
    variances. So the power is 0 where data fix the entry, and 1 where they say nothing.
    """

    def spreads(point: Draws) -> dict[str, Any]:
        sites = call.trace(point)
        moments = {name: _moments(sites[name]) for name in point if _can_follow(sites[name])}
        return {name: (point[name] - mean, sd) for name, (mean, sd) in moments.items()}

    step = -(-len(next(iter(near.values()))) // _DRAWS)
    some = {name: np.array(near[name][::step]) for name in call.named("latent")}
    with float64(call):
        found = evaluate(jax.vmap(spreads), some)
    powers = {}
    with np.errstate(all="ignore"):
        for name, (gaps, sds) in found.items():
            power = np.minimum((gaps / sds).var(0), 1)
            if np.isfinite(power).all() and (power * np.log(sds).std(0) > _NARROWING).any():
                powers[name] = power
    return _Following(call.run, powers)


def non_centred(call: Call) -> Callable[[], Any]:
    """The model, with each site that can be as location + scale · coordinate."""
    sites = messages(call)
    names = [name for name in call.named("latent") if _can_follow(sites[name])]
    return _Following(call.run, dict.fromkeys(names, np.ones(())))


def _can_follow(site: dict[str, Any]) -> bool:
    """A mask or a weight would reach the Jacobian too, and a scan has its own transforms."""
    base, mask = unwrap(site["fn"])
    plain = mask is True and site["scale"] is None and not site.get("_control_flow_done")
    return plain and type(base) in (*_SCALED, dist.MultivariateNormal)


def _moments(site: dict[str, Any]) -> tuple[Any, Any]:
    base, shape = unwrap(site["fn"])[0], site["kwargs"]["sample_shape"] + site["fn"].shape()
    scale = base.scale if type(base) in _SCALED else jnp.sqrt(base.variance)
    return jnp.broadcast_to(base.loc, shape), jnp.broadcast_to(scale, shape)


class _Following(Messenger):
    def __init__(self, model: Callable[[], Any], powers: dict[str, np.ndarray]) -> None:
        super().__init__(model)
        self.powers = powers

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.powers:
            mean, sd = _moments(msg)
            fn = msg["fn"].expand_by(msg["kwargs"]["sample_shape"])
            msg["kwargs"] = {**msg["kwargs"], "sample_shape": ()}
            affine = transforms.AffineTransform(mean, sd ** self.powers[msg["name"]])
            msg["fn"] = _Mapped(fn, transforms.IndependentTransform(affine, fn.event_dim))


class _Image(constraints.Constraint):
    """All the reals, as the image of a transform."""

    def __init__(self, transform: transforms.Transform) -> None:
        self.transform = transform

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


class _Mapped(dist.Distribution):
    def __init__(self, base: dist.Distribution, transform: transforms.Transform) -> None:
        self.log_prob, self.sample, self._support = base.log_prob, base.sample, _Image(transform)
        super().__init__(base.batch_shape, base.event_shape)

    @property
    def support(self) -> _Image:
        return self._support


biject_to.register(_Image, lambda image: image.transform)
