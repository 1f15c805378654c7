"""Rank models that were fitted to the same observations."""

from collections.abc import Mapping
from copy import copy

import arviz_stats
import numpy as np
import pandas as pd

from ..posteriors.fitted import Fitted
from .loo import loo, standard_error
from .priors import unnormalised_sites


def compare(posteriors: Mapping[str, Fitted]) -> pd.DataFrame:
    """One row a model, best first by leave-one-out log predictive density (`elpd`).

    `elpd_diff` is a model's `elpd` minus the best one's, so it is never positive, and `dse` is
    its standard error. `weight` is ArviZ's stacking weight. `log_bayes_factor` is the log evidence
    minus the highest; it is NaN after NUTS, and for a prior that is not normalised.
    `bad_k` counts the observations whose importance-sampling estimate is unreliable.
    """
    if not isinstance(posteriors, Mapping) or len(posteriors) < 2:
        raise ValueError("compare takes a dict of two or more posteriors: {'small': a, 'large': b}")
    for name, post in posteriors.items():
        if not isinstance(post, Fitted):
            raise TypeError(f"{name!r} is a {type(post).__name__}; compare takes Posteriors")
    _require_same_data(posteriors)
    results = {name: loo(post, post.call) for name, post in posteriors.items()}
    if len({result.n_data_points for result in results.values()}) > 1:
        counts = {name: result.n_data_points for name, result in results.items()}
        raise ValueError(
            f"the models split the data into different numbers of observations, {counts}. "
            "Give each one the same unit to leave out."
        )
    best = max(results.values(), key=lambda result: result.elpd)
    # Stacking exponentiates, so each observation's best value is taken out first.
    top = np.max([result.elpd_i.values for result in results.values()], axis=0)
    rows, shifted = [], {}
    for name, result in results.items():
        gaps, post = result.elpd_i.values - best.elpd_i.values, posteriors[name]
        known = post.log_evidence is not None and not unnormalised_sites(post)
        shifted[name] = copy(result)
        shifted[name].elpd_i, shifted[name].observed = result.elpd_i - top, None  # checked above
        rows.append(
            {
                "elpd": result.elpd,
                "se": result.se,
                "elpd_diff": gaps.sum(),
                "dse": standard_error(gaps),
                "p": result.p,
                "bad_k": int((result.pareto_k > result.good_k).sum()) if result.warning else 0,
                "log_evidence": post.log_evidence if known else np.nan,
                "log_evidence_error": post.log_evidence_error if known else np.nan,
            }
        )
    table = pd.DataFrame(rows, index=list(results)).sort_values("elpd", ascending=False)
    table.insert(0, "rank", range(len(table)))
    table.insert(6, "weight", arviz_stats.compare(shifted, round_to="none")["weight"].astype(float))
    table["log_bayes_factor"] = table["log_evidence"] - table["log_evidence"].max()
    return table


def _require_same_data(posteriors: Mapping[str, Fitted]) -> None:
    def observations(post: Fitted) -> np.ndarray:
        values = np.concatenate([np.ravel(x) for x in post.call.observed.values()] or [np.empty(0)])
        return values[~np.isnan(values)]

    (first, ours), *others = ((name, observations(post)) for name, post in posteriors.items())
    for name, theirs in others:
        if len(ours) != len(theirs):
            difference = f"{len(ours):,} observations and {len(theirs):,}"
        elif np.any(unequal := ~np.isclose(ours, theirs, rtol=2e-7, atol=0)):  # float32 is enough
            at = unequal.argmax()
            difference = f"observation {at} is {ours[at]:.8g} and {theirs[at]:.8g}"
        else:
            continue
        raise ValueError(
            f"{first!r} and {name!r} were fitted to different data ({difference}). Fit them to "
            "the same observations, in the same order and on the same scale."
        )
