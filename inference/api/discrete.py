"""What `fit` and `nuts` do with a model that has discrete latent sites."""

from collections.abc import Callable
from dataclasses import replace

from ..model.batches import Batches
from ..model.call import Call
from ..model.discrete import can_be_drawn, discrete_sites, summed_out, with_discrete_sites
from ..model.fingerprint import watch
from ..posteriors.sampled import Sampled
from .posterior import Posterior


def around_discrete_sites(backend: Callable[[Call], Posterior], call: Call, seed: int) -> Posterior:
    """The backend's posterior. It is given the model with any discrete sites summed out."""
    post = backend(summed_out(call))
    if not (names := discrete_sites(call)):
        return post
    method = f"{post.method}, with {', '.join(map(repr, names))} summed out"
    if not can_be_drawn(call):
        return replace(post, method=method)
    found = post.solution
    assert isinstance(found, Sampled)
    draws = with_discrete_sites(call, found.draws(), seed)
    watch(call, {site: x[0, -1] for site, x in draws.items()})
    solution = replace(found, call=call, chains=replace(found.chains, draws=draws))
    return Posterior(solution, Batches(call), method)
