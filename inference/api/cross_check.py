"""Check any result against its NumPyro model."""

from collections.abc import Mapping
from typing import Any

from ..diagnostics.check import Check
from ..diagnostics.cross_check import DRAWS, check_posterior
from ..graphs.check import check_graph
from .graph_fit import GraphFit
from .posterior import Posterior


def cross_check(
    result: Posterior | GraphFit,
    samples: Any = None,
    *,
    seed: int = 0,
    draws: int | None = None,
    chains: int = 4,
    progress: bool | None = None,
    args: tuple = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Check:
    """Test whether NUTS on the untouched model agrees with a result.

    `samples` is an `MCMC`, a DataTree or a dict of (chain, draw, ...) arrays to use in place of a
    new run. Without `draws`, chains have 1,000 draws, and more if that is inconclusive. Further
    chains start independently of the result, to look for a mode that it lacks. A streamed posterior
    needs all its rows again, as the model's `args` and `kwargs`.
    """
    if isinstance(result, GraphFit):
        draws = DRAWS if draws is None else draws
        return check_graph(
            result, samples, seed=seed, draws=draws, chains=chains, progress=progress
        )
    if not isinstance(result, Posterior):
        raise TypeError(
            f"result is a {type(result).__name__}; pass what exact, fit, nuts or learn_graph "
            "returned, and your own MCMC as the second argument"
        )
    return check_posterior(
        result,
        samples,
        seed=seed,
        draws=draws,
        chains=chains,
        progress=progress,
        args=args,
        kwargs=kwargs,
    )
