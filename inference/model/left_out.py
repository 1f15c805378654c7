"""An observation's density given all the others, where discrete latent sites are summed out.

Holding a row's own label fixed would let the row vouch for itself. So each row may also be dropped,
at a tiny weight t in place of its density. The share of the sum in which it is dropped is about t
over its density given the rest, and one gradient gives that share for all rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from .call import Call
from .discrete import discrete_sites, summed_density
from .missing import unwrap
from .replay import Trace, log_likelihood

Statistic = Callable[[dict[str, Any]], Any]  # of an observed site, with an entry for each row

_TINY = 300.0  # log t lies so far below a row's own log density, well within the range of float64


def given_the_rest(
    call: Call, trace: Trace, name: str, statistic: Statistic = lambda _: 0.0
) -> tuple[Any, Any]:
    """At one draw: each row's log density, and the statistic's mean, without that row's say."""
    logs, own = log_likelihood(trace[name]), statistic(trace[name])
    if not (discrete := discrete_sites(call)):
        return logs, own
    values = {site: trace[site]["value"] for site in call.named("latent") if site not in discrete}

    def total(weights: Any, tilts: Any) -> Any:
        def dropped(site: dict[str, Any]) -> Any:
            return weights + tilts * jnp.nan_to_num(statistic(site))

        return summed_density(call, values, _MayDrop(name, dropped))

    weights = jnp.nan_to_num(logs, nan=0.0, neginf=0.0) - _TINY
    shares, tilted = jax.grad(total, (0, 1))(weights, jnp.zeros(weights.shape))
    logs = jnp.where(jnp.isnan(logs), np.nan, weights - jnp.log(shares))
    return logs, jnp.where(jnp.isnan(own), np.nan, tilted / shares)


class _MayDrop(Messenger):
    def __init__(self, name: str, dropped: Statistic) -> None:
        super().__init__()
        self.name, self.dropped = name, dropped

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self.name:
            site = dict(msg)
            base, mask = unwrap(site["fn"])
            logs = jnp.logaddexp(jnp.where(mask, log_likelihood(site), 0), self.dropped(site))
            joined = tuple(range(base.event_dim - site["fn"].event_dim, 0))  # by `to_event`
            msg["fn"], msg["scale"] = dist.Unit(logs.sum(joined)), None
            msg["value"] = jnp.empty(msg["fn"].shape())
