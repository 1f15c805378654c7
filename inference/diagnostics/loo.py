"""Leave-one-out cross-validation in ArviZ's form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from arviz_stats.utils import ELPDDataLOO
from xarray import DataArray

from ..model.call import Call
from ..model.replay import present
from ..posteriors.sampled import loo_draws
from ..samplers.psis import MAX_K

if TYPE_CHECKING:
    from ..posteriors.fitted import Fitted


def loo(post: Fitted, call: Call) -> Any:
    """ArviZ's `ELPDData`, with two more pointwise fields: `pit` and, if exact, `leverage`."""
    solution = post.solution
    values = solution.leave_one_out(call)
    coords = {"site": ("observation", values.site), "position": ("observation", values.position)}

    def labelled(x: np.ndarray | None) -> Any:
        return None if x is None else DataArray(x, coords, "observation")

    count, draws = len(values.elpd), np.inf
    if solution.chains is not None:
        chains, length = solution.draws()[solution.latent[0]].shape[:2]
        draws = len(loo_draws(chains * length, count))
    good_k = min(1 - 1 / np.log10(draws), MAX_K)
    observed = [
        call.observed[site].reshape(present(call, site).size, -1)[
            values.position[values.site == site]
        ]
        for site in dict.fromkeys(values.site)
    ]
    result: Any = ELPDDataLOO(
        elpd=float(values.elpd.sum()),
        se=standard_error(values.elpd),
        p=float((values.lpd - values.elpd).sum()),
        n_samples=draws,  # type: ignore[arg-type]  # infinite for a closed form
        n_data_points=count,
        scale="log",
        warning=values.pareto_k is not None and bool(np.any(values.pareto_k > good_k)),
        good_k=good_k,
        elpd_i=labelled(values.elpd),
        pareto_k=labelled(values.pareto_k),
        observed=DataArray(np.concatenate(observed, axis=None)),
    )
    result.pit, result.leverage = labelled(values.pit), labelled(values.leverage)
    return result


def standard_error(terms: np.ndarray) -> float:
    """Of a sum over observations."""
    return float(np.sqrt(len(terms) * terms.var(ddof=1))) if len(terms) > 1 else np.nan
