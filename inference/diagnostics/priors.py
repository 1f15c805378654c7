"""A model's prior: its density at draws, and whether it is a probability distribution."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from ..model import replay
from ..model.call import Call, float64
from ..model.families import is_improper
from ..model.missing import obs_mask_pairs, unwrap
from ..posteriors.fitted import Fitted
from ..tracing.program import evaluate


def log_prior(trace: replay.Trace, latent: Iterable[str]) -> dict[str, Any]:
    """Each entry's term in the log density of the latent sites. A masked entry has none.

    The missing observations that `obs_mask` makes latent are no part of the prior.
    """
    missing = obs_mask_pairs(trace)
    return {
        name: jnp.where(unwrap(trace[name]["fn"])[1], replay.log_likelihood(trace[name]), 0.0)
        for name in latent
        if name not in missing
    }


def unnormalised_sites(post: Fitted) -> tuple[str, ...]:
    """The sites that keep the prior from being a distribution that is fixed before the data.

    With any of them the evidence has an arbitrary constant, and running the model forwards does
    not draw from the prior. A `factor` counts, since nothing says whether it belongs to the prior
    or to the likelihood, or whether it is normalised.
    """
    return declared_unnormalised(post) or _reweighted_or_flat(post.layout)


def declared_unnormalised(post: Fitted) -> tuple[str, ...]:
    """Those of `unnormalised_sites` that are known without running the model."""
    call = post.layout
    flat = call.empirical_rules if post.structure is None else post.structure.flat_sites
    return (*flat, *call.named("factor"))


def _reweighted_or_flat(call: Call) -> tuple[str, ...]:
    """The latent sites that are improper, or are masked or scaled at any entry."""
    latent, computed = call.named("latent"), []

    def whole(values: dict[str, Any]) -> dict[str, Any]:
        trace, found = call.trace(values), {}
        for name in latent:
            (base, mask), scale = unwrap(trace[name]["fn"]), trace[name]["scale"]
            weight = mask * (1.0 if scale is None else scale)
            found[name] = jnp.all(weight == 1) & (not is_improper(base, mask))
            if isinstance(weight, jax.core.Tracer):
                computed.append(name)
        return found

    with float64(call):
        is_whole, parents = evaluate(lambda: whole({})), {}
        if computed:  # a weight that is 1 here may not be so at other values of the latent sites
            sites = [call.sites[name] for name in latent]
            zeros = {s.name: np.zeros(s.shape, int if s.discrete else float) for s in sites}
            parents = eval_provenance(lambda **values: whole(values), **zeros)
    return tuple(name for name in latent if not is_whole[name] or parents.get(name))
