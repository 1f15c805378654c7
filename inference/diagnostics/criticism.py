"""Two separate questions in plain words: was the computation right, and does the model fit?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special, stats

from ..model import replay
from ..model.call import Call
from ..model.families import is_improper
from ..model.labels import entry_label
from ..model.missing import unwrap
from ..posteriors.fitted import Fitted
from ..posteriors.prediction import Prediction
from ..posteriors.sampled import Sampled
from ..posteriors.solution import LeaveOneOut
from ..samplers.chains import Chains
from ..samplers.convergence import MAX_R_HAT, MIN_ESS
from ..samplers.nuts import MAX_DIVERGED, UNMIXED_R_HAT
from ..samplers.psis import MAX_K
from .check import Check
from .priors import declared_unnormalised

LEVEL = 0.001  # of each test of fit; a flagged departure must also be large enough to matter
FEWEST_ROWS = 20  # below which SciPy's test of kurtosis is not valid
FAILED_ESS = 40  # effective draws, with which a mean is known only to a sixth of its sd
PICTURE_DRAWS = 500  # a picture needs fewer draws than an estimate
REPLICATES = 20  # simulated data sets that a plot overlays; no fewer are made
SIMULATED_VALUES = 200_000  # in all those data sets, which is plenty for a smooth band

# The smallest departures of the normal scores that matter. Many rows make any trifle significant.
MIN_SHIFT = 0.1  # of their mean
MIN_STRETCH = 0.1  # of their root mean square, from 1
MIN_KURTOSIS = 0.3  # that of a Student-t with 24 degrees of freedom
MIN_SKEW = 0.2  # that of a gamma distribution of shape 100
MIN_DISTANCE = 0.02  # between their distribution function and the normal one
MIN_CORRELATION = 0.1  # with a pattern, which then explains 1% of their variance

# An influential row stands out from the mean by a factor, and is also high in itself.
LEVERAGE_TIMES, HIGH_LEVERAGE = 3, 0.5  # the row then outweighs all others in its own prediction
FULL_LEVERAGE = 0.99  # the row is fitted by itself alone, which counts even if all rows are
P_LOO_TIMES, HIGH_P_LOO = 10, 1.0  # the row then uses up a whole parameter

PIT_EDGE = 1e-16  # nearer to 1 than this, float64 cannot tell a PIT from 1
CLIPPED_SIZE = 2.5  # a root mean square at which scores hit that edge, which spoils their shape
CONSTANT = 1e-6  # an sd of standardised values that is only rounding
MAX_UNRELIABLE = 0.1  # the share of rows with a high k̂ that would itself distort the scores
PRIOR_SDS = 4  # from its mean, where a normal prior has under 1/10,000 of its mass
PRIOR_TEST_DRAWS = 50  # which place a posterior mean to within a seventh of its sd
NAMED_ROWS = 3  # in the text of a finding


class Finding(NamedTuple):
    status: Literal["ok", "unknown", "caution", "fail"]
    topic: str
    text: str


@dataclass(frozen=True)
class Criticism:
    """A posterior with its data, and what the findings and the plots both read."""

    post: Fitted
    call: Call

    @classmethod
    def of(cls, result: Fitted | Check | Criticism) -> Criticism:
        if isinstance(result, Check):
            return cls(result.result, result.call or result.result.call)
        return result if isinstance(result, Criticism) else cls(result, result.call)

    @cached_property
    def loo(self) -> LeaveOneOut:
        return self.post.solution.leave_one_out(self.call)

    @cached_property
    def prediction(self) -> Prediction:
        solution = self.post.solution
        if solution.chains is not None:
            few = {site: x[None] for site, x in solution.sample(PICTURE_DRAWS, 0).items()}
            solution = Sampled(self.call, Chains(few))
        return Prediction(solution.predict(self.call))

    @cached_property
    def simulated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places and values of the main site's observations, and data sets like them."""
        observed = np.ravel(self.call.observed[self.site])
        rows = np.flatnonzero(~np.isnan(observed))
        count = int(np.clip(SIMULATED_VALUES // len(rows), REPLICATES, PICTURE_DRAWS))
        fakes = self.prediction.sample(count)[self.site].reshape(count, -1)
        return rows, observed[rows], fakes[:, rows]

    @cached_property
    def site(self) -> str:
        """The observed site with the most observations."""
        return max(self.call.named("observed"), key=lambda k: replay.present(self.call, k).sum())

    @cached_property
    def is_binary(self) -> bool:
        """Whether that site holds single whole numbers, all of them 0 or 1."""
        site, values = self.call.sites[self.site], self.call.observed[self.site]
        single = site.discrete and not site.event_dim
        return single and bool(np.isin(values[~np.isnan(values)], (0, 1)).all())

    @cached_property
    def scores(self) -> np.ndarray:
        """LOO-PIT as normal scores, which are standard normal if the model is right."""
        return special.ndtri(np.clip(self.loo.pit, PIT_EDGE, 1 - PIT_EDGE))

    def row(self, at: Any) -> str:
        return entry_label(self.call, str(self.loo.site[at]), self.loo.position[at])


def cross_check_finding(check: Check | None) -> Finding:
    if check is None:
        return Finding("unknown", "Cross-check", "Not run. To add it, report cross_check(result).")
    status: Any = {"agree": "ok", "inconclusive": "caution", "disagree": "fail"}[check.verdict]
    return Finding(status, "Cross-check", f"{check.verdict.capitalize()}. {check.reason}")


def sampler_findings(post: Fitted, table: pd.DataFrame) -> Iterator[Finding]:
    """R-hat, effective size, divergences and k̂ of the posterior's own draws."""
    chains = post.solution.chains
    if chains is None:
        yield Finding("ok", "Sampling", "None: the posterior is a closed form.")
        return
    r_hat = table["r_hat"][table["sd"] > 0].fillna(np.inf)
    if len(r_hat):
        text = f"At most {r_hat.max():.3f}, for {r_hat.idxmax()}; up to {MAX_R_HAT} is good."
        yield Finding(_grade(r_hat.max(), MAX_R_HAT, UNMIXED_R_HAT), "R-hat", text)
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0)
    text = f"At least {ess.min():,.0f}, for {ess.idxmin()}; {MIN_ESS} or more is good."
    yield Finding(_grade(-ess.min(), -MIN_ESS, -FAILED_ESS), "Effective draws", text)
    if "diverging" in chains.stats:
        diverging = chains.stats["diverging"]
        text = f"{diverging.sum():,} in {diverging.size:,} transitions."
        yield Finding(_grade(diverging.mean(), 0, MAX_DIVERGED), "Divergences", text)
    if chains.pareto_k is not None:
        verdict = f"up to {MAX_K} is good"
        if chains.pareto_k >= MAX_K:  # `fit` keeps such a proposal only if its weights are bounded
            verdict = f"that is over {MAX_K}, but harmless, since no draw holds much weight"
        yield Finding("ok", "Pareto k̂", f"{chains.pareto_k:.2f} for the proposal; {verdict}.")


def fit_findings(fit: Criticism) -> Iterator[Finding]:
    """Calibration, patterns in the residuals, influential rows, and conflict with the prior."""
    known = np.isfinite(fit.scores)
    if known.sum() < FEWEST_ROWS:
        text = f"Not tested: that takes {FEWEST_ROWS} observations of single numbers."
        yield Finding("unknown", "Calibration (LOO-PIT)", text)
    elif fit.loo.pareto_k is not None and np.mean(fit.loo.pareto_k > MAX_K) > MAX_UNRELIABLE:
        text = f"Not tested: importance sampling fails on over {MAX_UNRELIABLE:.0%} of the rows."
        yield Finding("unknown", "Calibration (LOO-PIT)", text)
    else:
        yield calibration_finding(fit.scores[known])
        yield _outliers(fit, int(known.sum()))
        yield from _patterns(fit)
    yield _influence(fit)
    yield _prior_conflict(fit)


def _grade(value: float, good: float, bad: float) -> Any:
    return "ok" if value <= good else "caution" if value <= bad else "fail"


def calibration_finding(z: np.ndarray, topic: str = "Calibration (LOO-PIT)") -> Finding:
    n, faults = len(z), []
    if abs(z.mean()) > max(MIN_SHIFT, -special.ndtri(LEVEL / 2) / np.sqrt(n)):
        faults.append(f"the predictions are too {'low' if z.mean() > 0 else 'high'}")
    spread, size = stats.chi2.cdf(z @ z, n), np.sqrt(z @ z / n)
    if min(spread, 1 - spread) < LEVEL / 2 and abs(size - 1) >= MIN_STRETCH:
        faults.append(
            f"the errors are {'larger' if size > 1 else 'smaller'} than the model expects"
        )
    if z.std() > CONSTANT and size < CLIPPED_SIZE:
        if stats.kurtosistest(z).pvalue < LEVEL and abs(excess := stats.kurtosis(z)) > MIN_KURTOSIS:
            weight = "heavier" if excess > 0 else "lighter"
            faults.append(f"the tails are {weight} than the model allows")
        elif stats.skewtest(z).pvalue < LEVEL and abs(stats.skew(z)) > MIN_SKEW:
            faults.append("the errors are skewed")
    distance = stats.kstest(z, "norm", method="asymp")
    if not faults and distance.pvalue < LEVEL and distance.statistic > MIN_DISTANCE:
        faults.append("the errors do not have the model's distribution")
    inside = np.mean(np.abs(z) < special.ndtri(0.95))
    text = f"{inside:.0%} of left-out observations fall in their 90% interval"
    text += (
        f". But {', and '.join(faults[-2:])}." if faults else ", and their spread and shape fit."
    )
    return Finding("fail" if faults else "ok", topic, text)


def _outliers(fit: Criticism, n: int) -> Finding:
    sizes = np.nan_to_num(np.abs(fit.scores))
    far = np.flatnonzero(sizes > -special.ndtri(LEVEL / 2 / n))
    if not len(far):
        return Finding("ok", "Outliers", "No observation is further out than chance allows.")
    text = f"Too far from the prediction to be chance: {_some_rows(fit, far, sizes)}."
    return Finding("fail", "Outliers", text)


def _patterns(fit: Criticism) -> Iterator[Finding]:
    """Whether the errors bend or fan out with the prediction."""
    rows = (fit.loo.site == fit.site) & np.isfinite(fit.scores)
    z, mean = fit.scores[rows], np.ravel(fit.prediction.mean[fit.site])[fit.loo.position[rows]]
    if len(z) < FEWEST_ROWS or not np.isfinite(mean).all():
        return  # a Cauchy or a categorical observation has no mean to plot against
    faults, (low, high) = [], np.array_split(z[np.argsort(mean)], 2)
    if min(low.std(), high.std()) > CONSTANT and len(np.unique(mean)) > 1:
        x = (mean - mean.mean()) / mean.std()
        # Shrinkage tilts the errors along the predictions, so the straight part is taken out.
        bend = x**2 - x * np.mean(x**3)
        fan = stats.spearmanr(x, np.abs(z))
        if fan.pvalue < LEVEL and abs(fan.statistic) > MIN_CORRELATION:
            ratio = high.std() / low.std()
            faults.append(f"are {ratio:.2g} times as large at high predictions as at low ones")
        if bend.std() > CONSTANT:
            curve = stats.pearsonr(bend, z)
            if curve.pvalue < LEVEL and abs(curve.statistic) > MIN_CORRELATION:
                faults.append("follow a curve along the predictions, so a term may be missing")
    text = " and ".join(faults) or "show no trend in size or sign along the predictions"
    yield Finding("fail" if faults else "ok", "Predictive check", f"The errors {text}.")


def influence_of(loo: LeaveOneOut) -> tuple[str, np.ndarray, float]:
    """The name of the measure of influence, its values, and the level that is too high."""
    if loo.pareto_k is not None:
        return "Pareto k̂", loo.pareto_k, MAX_K
    if loo.leverage is None:
        p_loo = loo.lpd - loo.elpd
        return "p_loo", p_loo, max(HIGH_P_LOO, P_LOO_TIMES * p_loo.mean())
    limit = np.clip(LEVERAGE_TIMES * loo.leverage.mean(), HIGH_LEVERAGE, FULL_LEVERAGE)
    return "leverage", loo.leverage, float(limit)


def _influence(fit: Criticism) -> Finding:
    name, values, limit = influence_of(fit.loo)
    high = np.flatnonzero(values > limit)
    if not len(high):
        return Finding("ok", "Influential rows", f"None: {name} is at most {values.max():.2g}.")
    text = f"The fit leans on {_some_rows(fit, high, values)} ({name} above {limit:.2g})."
    return Finding("caution", "Influential rows", text)


def _some_rows(fit: Criticism, rows: np.ndarray, size: np.ndarray) -> str:
    names = ", ".join(fit.row(at) for at in rows[np.argsort(-size[rows])[:NAMED_ROWS]])
    return names + (f" and {len(rows) - NAMED_ROWS:,} more" if len(rows) > NAMED_ROWS else "")


def _prior_conflict(fit: Criticism) -> Finding:
    """How many prior sds each entry lies from its prior mean, given the entry's parents."""
    call, sites = fit.call, fit.post.solution.latent
    flat = declared_unnormalised(fit.post)

    def distances(trace: replay.Trace, key: Any) -> dict[str, Any]:
        found = {}
        for site in sites:
            mean, variance = replay.moments(trace[site], key)
            base, mask = unwrap(trace[site]["fn"])  # a masked prior is flat
            if mask is True and (site in flat or is_improper(base, mask)):
                mask = False  # the moments are not those of the density that was used
            mask = jnp.reshape(mask, np.shape(mask) + (1,) * base.event_dim)
            found[site] = mask * (trace[site]["value"] - mean) / variance**0.5
        return found

    found = replay.Replayer(call, fit.post.solution.sample(PRIOR_TEST_DRAWS, 0), distances).gather(
        0
    )
    sizes = {
        k: np.nan_to_num(np.abs(x.mean(0)), posinf=0).ravel() for k, x in found.items() if x.size
    }
    site = max(sizes, key=lambda k: sizes[k].max())
    limit = max(PRIOR_SDS, -special.ndtri(LEVEL / 2 / replay.size_of(call, sites)))
    if sizes[site].max() <= limit:
        return Finding("ok", "Prior and data", "No estimate lies far out in its prior.")
    name = entry_label(call, site, sizes[site].argmax())
    text = f"They conflict: {name} lies {sizes[site].max():,.0f} prior sds from its prior mean."
    return Finding("fail", "Prior and data", text)
