"""Missing observations: NaN values, and the sites that `obs_mask` makes."""

from collections.abc import Callable, Mapping
from math import prod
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


def obs_mask_pairs(sites: Mapping[str, dict[str, Any]]) -> dict[str, str]:
    """For each latent site that `obs_mask` has made in a trace, the name of its observed one."""
    pairs = {}
    for name, site in sites.items():
        observed, latent = (sites.get(f"{name}_{end}") for end in ("observed", "unobserved"))
        if site["type"] != "deterministic" or not (observed and latent):
            continue
        if observed.get("is_observed") and latent.get("is_observed") is False:
            # `scan` rebuilds the distributions, so there the names have to do.
            same = unwrap(observed["fn"])[0] is unwrap(latent["fn"])[0]
            if same or latent.get("_control_flow_done"):
                pairs[latent["name"]] = observed["name"]
    return pairs


class MaskMissing(Messenger):
    """Mask NaN observations, and check that no observation is counted twice by broadcasting.

    `obs_mask` leaves the unused entries of its latent site with no density at all. They get their
    distribution back, unscaled, which makes the posterior proper and changes nothing else.
    """

    def __init__(
        self,
        has_gaps: Callable[[str, Any], bool],
        partner: Callable[[str], str | None],
        enumerating: bool,
    ) -> None:
        super().__init__()
        self.enumerating = enumerating  # then each discrete site adds an axis to the distributions
        self.has_gaps = has_gaps  # by a site's name and value
        self.partner = partner  # of a latent site that `obs_mask` made
        self.observed: dict[str, dist.Distribution] = {}
        self.with_nan: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        name, fn = msg["name"], msg["fn"]
        if type(unwrap(fn)[0]) is dist.Unit:
            # A sampler adds a constrained site's Jacobian as a factor, under the site's own mask.
            site = name.removeprefix("_").removesuffix("_log_det")
            if name == f"_{site}_log_det" and (partner := self.partner(site)):
                unused = _masked_in(self.observed[partner])
                msg["fn"] = unwrap(fn)[0].mask(unwrap(fn)[1] | unused)
                _unscale(msg, unused)
        elif msg["is_observed"]:
            self.observed[name] = fn
            self._mask_nan(msg)
        elif partner := self.partner(name):
            msg["fn"] = _remask(fn, fn.shape(), unwrap(fn)[1] | unwrap(self.observed[partner])[1])
            _unscale(msg, _masked_in(self.observed[partner]))

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        """The handlers outside have seen a filler for each NaN. The model gets the NaN back."""
        if msg["type"] == "sample" and msg["name"] in self.with_nan:
            msg["value"] = self.with_nan.pop(msg["name"])

    def _mask_nan(self, msg: dict[str, Any]) -> None:
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        traced = isinstance(value, jax.core.Tracer)
        if not self.enumerating:
            _require_counted_once(name, value.shape, fn.shape())
        if not self.has_gaps(name, value):
            return
        base, mask = unwrap(fn)
        xp: Any = jnp if traced else np
        shape = np.broadcast_shapes(value.shape, fn.shape())
        gaps = xp.broadcast_to(xp.isnan(value), np.broadcast_shapes(value.shape, base.event_shape))
        event = tuple(range(-base.event_dim, 0))
        missing = gaps.all(event, keepdims=True)
        if not traced and (gaps != missing).any():
            raise ValueError(
                f"site {name!r} has a NaN in part of one {type(base).__name__} observation. "
                "Make the value a latent site, and observe its entries through a Normal."
            )
        self.with_nan[name] = value
        msg["fn"] = _remask(fn, shape, mask & ~missing.squeeze(event))
        msg["value"] = jnp.where(missing, base.support.feasible_like(value), value)


def _masked_in(fn: dist.Distribution) -> Any:
    """For each entry of the batch, whether its mask lets any of it count."""
    base, mask = unwrap(fn)
    mask = jnp.broadcast_to(mask, fn.shape()[: len(fn.shape()) - base.event_dim])
    return mask.any(tuple(range(base.event_dim - fn.event_dim, 0)))


def _unscale(msg: dict[str, Any], entries: Any) -> None:
    """Make these entries of a site count once."""
    if msg["scale"] is not None:
        # A scale that is larger than the site counts each entry several times.
        shape = np.broadcast_shapes(entries.shape, jnp.shape(msg["scale"]))
        msg["scale"] = jnp.where(entries, entries.size / max(prod(shape), 1), msg["scale"])


def _require_counted_once(name: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Raise if broadcasting would repeat a site's observations."""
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
