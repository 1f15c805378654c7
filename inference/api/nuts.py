"""The backend that samples the untouched model."""

from collections.abc import Callable
from typing import Any

from ..model.batches import Batches
from ..model.call import Call
from ..model.fingerprint import watch
from ..model.prepare import prepare
from ..posteriors.sampled import Sampled
from ..samplers.chains import Chains
from ..samplers.nuts import run_untouched, warn_if_unmixed
from .discrete import around_discrete_sites
from .posterior import Posterior


def nuts(
    model: Callable[..., Any],
    /,
    *args: Any,
    seed: int = 0,
    draws: int = 1000,
    chains: int = 4,
    progress: bool | None = None,
    **kwargs: Any,
) -> Posterior:
    """Sample the untouched model with NUTS, in float64, and warn if the chains did not mix.

    `draws` counts each chain's draws after 1,000 of warm-up. By default a progress bar appears
    once the run has taken five seconds.
    """
    run: dict[str, Any] = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}

    def backend(call: Call) -> Posterior:
        return posterior_of(call, run_untouched(call, **run)[1], "nuts")

    return around_discrete_sites(backend, prepare(model, args, kwargs), run)


def posterior_of(call: Call, found: Chains, method: str) -> Posterior:
    """The result of NUTS on a whole model, with a warning if the chains did not mix."""
    warn_if_unmixed(found)
    watch(call, {site: x[0, -1] for site, x in found.draws.items()})
    return Posterior(Sampled(call, found), Batches(call), method)
