"""Missing observations: NaN values, and the sites that `obs_mask` makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger


def unwrap(fn: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """The distribution inside plates, masks and `to_event`, and the mask on its batch shape."""
    if type(fn) not in (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution):
        return fn, True
    base, mask = unwrap(fn.base_dist)
    if type(fn) is dist.MaskedDistribution:
        own = fn._mask
        if not isinstance(own, bool):
            own = own.reshape(own.shape + (1,) * (fn.event_dim - base.event_dim))
        mask = own if mask is True else mask & own
    return base, mask


def _remask(fn: dist.Distribution, shape: tuple[int, ...], mask: Any) -> dist.Distribution:
    base, _ = unwrap(fn)
    batch = shape[: len(shape) - base.event_dim]
    return base.expand(batch).mask(mask).to_event(fn.event_dim - base.event_dim)


class MaskMissing(Messenger):
    """Mask NaN observations, and check that no observation is counted twice by broadcasting.

    `obs_mask` leaves the unused entries of its `_unobserved` site with no density at all. They
    get their distribution back, which makes the posterior proper and changes nothing else.
    """

    def __init__(self, has_gaps: Callable[[str, int], bool]) -> None:
        super().__init__()
        self.has_gaps = has_gaps  # for a traced value, by the site's name and the value's size
        self.observed_masks: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or type(unwrap(msg["fn"])[0]) is dist.Unit:
            return
        name, fn = msg["name"], msg["fn"]
        if msg["is_observed"]:
            self.observed_masks[name] = unwrap(fn)[1]
            self._mask_nan(msg)
        elif name.endswith("_unobserved"):
            partner = self.observed_masks.get(name.removesuffix("unobserved") + "observed")
            if partner is not None:
                msg["fn"] = _remask(fn, fn.shape(), unwrap(fn)[1] | partner)

    def _mask_nan(self, msg: dict[str, Any]) -> None:
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        traced = isinstance(value, jax.core.Tracer)
        if not traced:
            msg["value"] = value = np.asarray(value)
        shape = _observed_shape(name, value.shape, fn.shape())
        if value.dtype.kind != "f":
            return
        if not (self.has_gaps(name, value.size) if traced else np.isnan(value).any()):
            return
        base, mask = unwrap(fn)
        xp: Any = jnp if traced else np
        gaps = xp.broadcast_to(xp.isnan(value), shape)
        event = tuple(range(-base.event_dim, 0))
        missing = gaps.all(event, keepdims=True)
        if not traced and (gaps != missing).any():
            raise ValueError(
                f"site {name!r} has a NaN in part of one {type(base).__name__} observation. "
                "Make the vector a latent site, and observe its entries through a Normal."
            )
        msg["fn"] = _remask(fn, shape, mask & ~missing.squeeze(event))
        msg["value"] = jnp.where(missing, base.support.feasible_like(value), value)


def _observed_shape(name: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[int, ...]:
    problem = f"site {name!r} observes values of shape {given}, but its distribution has {wanted}"
    try:
        shape = np.broadcast_shapes(given, wanted)
    except ValueError:
        raise ValueError(f"{problem}. Give every argument the same number of rows.") from None
    if np.prod(shape) > np.prod(given) and given != ():
        raise ValueError(
            f"{problem}, so each value would be counted {np.prod(shape) // np.prod(given)} times. "
            "Give the observations, their mean and their scale one shape, such as with ravel()."
        )
    return shape
