"""What `fit` and `nuts` do with a model that has discrete latent sites."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..model.batches import Batches
from ..model.call import Call
from ..model.discrete import can_be_drawn, discrete_sites, summed_out, with_discrete_sites
from ..model.fingerprint import watch
from ..model.replay import size_of
from ..posteriors.sampled import Sampled
from ..samplers.nuts import require_run
from .posterior import Posterior


def around_discrete_sites(
    backend: Callable[[Call], Posterior], call: Call, run: Mapping[str, Any]
) -> Posterior:
    """The backend's posterior. It is given the model with any discrete sites summed out."""
    if not (names := discrete_sites(call)):
        return backend(call)
    continuous, drawn = summed_out(call), can_be_drawn(call)
    if drawn:
        require_run(run["draws"], run["chains"], size_of(call, call.named("latent")))
    post = backend(continuous)
    method = f"{post.method}, with {', '.join(map(repr, names))} summed out"
    if not drawn:
        return replace(post, method=method)
    found = post.solution
    assert isinstance(found, Sampled)
    draws = with_discrete_sites(call, found.draws(), run["seed"])
    watch(call, {site: x[0, -1] for site, x in draws.items()})
    solution = replace(found, call=call, chains=replace(found.chains, draws=draws))
    return Posterior(solution, Batches(call), method)
