"""Whether Markov chains have the distribution that a result claims, on plain arrays.

Every statistic is estimated on both sides with a standard error from batch means, and the
differences are t-tested in four families with Bonferroni's correction. Parameters are taken in
blocks, so that time grows linearly with their number.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..samplers.convergence import MIN_ESS, by_parameter, ess

Verdict = Literal["agree", "disagree", "inconclusive"]

# The differences that "agree" rules out. Chains of 4 × 1,000 draws can just resolve them.
MEAN_TOLERANCE = 0.2  # in posterior sds
SD_TOLERANCE = 1.15  # as a ratio, either way
CORRELATION_TOLERANCE = 0.2

FALSE_ALARMS = 0.005  # the chance that a right result reads "disagree"
BATCHES = 40  # enough for a steady standard error, and each far longer than the autocorrelation
BLOCK = 128  # parameters whose joint distribution is compared
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
MARGIN = 2.5  # standard errors by which an estimate must clear its tolerance
GROSS = 5.0  # tolerances by which a difference is too large to blame on divergences
CLIP = 4.0  # robust standard deviations at which heavy tails are cut, on both sides alike


class Judgement(NamedTuple):
    """A verdict, the reason for it, and a row for each parameter."""

    verdict: Verdict
    reason: str
    table: pd.DataFrame


class _Kind(NamedTuple):
    family: str
    tolerance: float  # the difference that "agree" must rule out
    phrase: str


# In the order in which a disagreement is best explained.
_KINDS = {
    "mean": _Kind("location", MEAN_TOLERANCE, "the mean of {0} differs by {gap:.2f} sd"),
    "sd": _Kind("spread", np.log(SD_TOLERANCE), "the sd of {0} is {ratio:.2f} times the result's"),
    "quantile": _Kind("shape", np.inf, "a tail probability of {0} differs by {gap:.3f}"),
    "pair": _Kind(
        "pairs",
        CORRELATION_TOLERANCE,
        "the whitened correlation of {0} and {1} differs by {gap:.2f}",
    ),
    "joint mean": _Kind(
        "location", MEAN_TOLERANCE, "the whitened mean of {0} differs by {gap:.2f} sd"
    ),
    "joint sd": _Kind(
        "spread", np.log(SD_TOLERANCE), "the whitened sd of {0} is {ratio:.2f} times the result's"
    ),
    "radius": _Kind("spread", np.inf, "the joint spread is {ratio:.3f} times the result's"),
}


class _Estimate(NamedTuple):
    value: np.ndarray
    error: np.ndarray


class _Gaps(NamedTuple):
    """Differences of one kind, chains minus reference, and the parameters that each involves."""

    gap: np.ndarray
    error: np.ndarray
    freedom: np.ndarray
    first: np.ndarray
    second: np.ndarray


def judge(
    draws: np.ndarray,
    reference: np.ndarray,
    labels: Sequence[str] | None = None,
    *,
    mean: np.ndarray | None = None,
    sd: np.ndarray | None = None,
    divergences: int = 0,
    implied: np.ndarray | None = None,
) -> Judgement:
    """Compare `draws` with draws of the result, both of shape (chain, draw, parameter).

    The reference may be Markov chains or independent draws, of any length from a few hundred.
    Where the result's `mean` and `sd` are exact, pass them: they are then tested themselves.
    `implied` marks parameters that are curved functions of others. They are only tested singly.
    """
    size = draws.shape[-1]
    labels = [f"x[{i}]" for i in range(size)] if labels is None else list(labels)
    rounding = float(np.finfo(np.result_type(draws.dtype, np.float32)).eps)
    exact = None if mean is None or sd is None else np.stack([np.ravel(mean), np.ravel(sd)])
    parts: dict[str, list[_Gaps]] = defaultdict(list)
    tables = []
    blocks = np.array_split(np.arange(size), -(-size // BLOCK))
    with np.errstate(divide="ignore", invalid="ignore"):
        for index in blocks:
            sides = [by_parameter(x[..., index[0] : index[-1] + 1]) for x in (draws, reference)]
            known = None if exact is None else exact[:, index]
            columns, found = _marginal_gaps(sides, index, known, rounding)
            tables.append(pd.DataFrame(columns))
            free = slice(None) if implied is None else ~implied[index]
            jointly = _joint_gaps([x[free] for x in sides], index[free], rounding)
            for kind, gaps in [*found.items(), *jointly]:
                parts[kind].append(gaps)
        if len(blocks) > 1:  # one more block ties the others together
            index = np.linspace(0, size - 1, BLOCK).astype(int)
            index = index if implied is None else index[~implied[index]]
            sides = [by_parameter(x[..., index]) for x in (draws, reference)]
            for kind, gaps in _joint_gaps(sides, index, rounding):
                parts[kind].append(gaps)
        table = pd.concat(tables).set_axis(labels)
        joined = {k: _Gaps(*map(np.concatenate, zip(*v, strict=True))) for k, v in parts.items()}
        obstacle = _obstacle(draws, reference, table)
        return Judgement(*_decide(joined, labels, table, obstacle, divergences), table)


def _decide(
    found: dict[str, _Gaps], labels: list[str], table: pd.DataFrame, obstacle: str, divergences: int
) -> tuple[Verdict, str]:
    def describe(kind: str, score: np.ndarray) -> str:
        gaps, at = found[kind], np.argmax(np.nan_to_num(score))
        names = labels[gaps.first[at]], labels[gaps.second[at]]
        phrase = _KINDS[kind].phrase.format(
            *names, gap=abs(gaps.gap[at]), ratio=np.exp(gaps.gap[at])
        )
        return f"{phrase} (standard error {gaps.error[at]:.2g})"

    kinds = [kind for kind in _KINDS if kind in found]
    shares = {kind: np.abs(found[kind].gap) / _KINDS[kind].tolerance for kind in kinds}
    peaks = {kind: np.nan_to_num(shares[kind]).max() for kind in kinds}
    # Whitening spreads one parameter's fault over others, so a marginal fault is named first.
    worst = max(
        [kind for kind in ("mean", "sd") if peaks[kind] > 1] or kinds, key=peaks.__getitem__
    )
    largest = f"Largest discrepancy: {describe(worst, shares[worst])}."
    if obstacle:
        return "inconclusive", f"{obstacle} {largest}"

    tests: dict[str, int] = defaultdict(int)
    for kind in kinds:
        tests[_KINDS[kind].family] += len(found[kind].gap)
    for kind in kinds:
        gaps = found[kind]
        t = np.abs(gaps.gap) / gaps.error
        large = t > 3  # no smaller t is rejected, and the t distribution is slow
        level = FALSE_ALARMS / len(tests) / tests[_KINDS[kind].family]
        if np.any(2 * special.stdtr(gaps.freedom[large], -t[large]) < level):
            finding = f"In the chains {describe(kind, t)}"
            if divergences and max(peaks.values()) < GROSS:
                doubt = f"but {divergences} transitions diverged, so the fault may be the sampler's"
                return "inconclusive", f"{finding}, {doubt}."
            return "disagree", f"{finding}, which is more than Monte Carlo error explains."

    for kind in kinds:
        reach = shares[kind] + MARGIN * found[kind].error / _KINDS[kind].tolerance
        if np.isfinite(_KINDS[kind].tolerance) and not np.all(reach < 1):
            return "inconclusive", (
                "No test fails, but Monte Carlo error is too large to rule out a difference: "
                f"{describe(kind, reach)}. Use more draws, also in a sampled fit."
            )
    despite = f", although {divergences:,} of their transitions diverged" if divergences else ""
    return "agree", (
        f"The means, sds and correlations of {len(table):,} parameter{'s' * (len(table) > 1)} "
        f"match the chains to within {MEAN_TOLERANCE} sd, {SD_TOLERANCE - 1:.0%} and "
        f"{CORRELATION_TOLERANCE}{despite}. {largest}"
    )


def _obstacle(draws: np.ndarray, reference: np.ndarray, table: pd.DataFrame) -> str:
    """Why the standard errors cannot be trusted, if they cannot."""
    for column, side in [("ess", "chains have"), ("result_ess", "result has")]:
        sizes = table[column].fillna(0).to_numpy()
        if sizes.min() < MIN_ESS:
            return (
                f"The {side} too few effective draws: {sizes.min():.0f} for "
                f"{table.index[sizes.argmin()]}, where {MIN_ESS} are needed."
            )
    varying = np.flatnonzero(table["sd"].to_numpy() > 0)[:8]
    ours, theirs = (_fingerprints(x[..., varying]) for x in (draws, reference))
    if len(np.setdiff1d(ours, theirs)) < 0.9 * len(ours):
        return "The chains are duplicates of each other or of the result's draws; vary the seed."
    return ""


def _fingerprints(draws: np.ndarray) -> np.ndarray:
    """One number for each run of four draws in which a chain moved."""
    x = draws @ np.sqrt(np.arange(2, 2 + draws.shape[-1]))
    return (x[:, :-3] + np.e * x[:, 1:-2] + np.pi * x[:, 2:-1] + np.euler_gamma * x[:, 3:])[
        x[:, :-3] != x[:, 1:-2]
    ]


def _marginal_gaps(
    sides: list[np.ndarray], index: np.ndarray, exact: np.ndarray | None, rounding: float
) -> tuple[dict[str, np.ndarray], dict[str, _Gaps]]:
    """The table's columns and the differences in each parameter's own distribution."""
    draws, reference = sides
    mean, sd = (reference.mean((1, 2)), reference.std((1, 2))) if exact is None else exact
    cuts = np.quantile(reference.reshape(len(index), -1), LEVELS, axis=1)
    fixed = _is_fixed(reference)
    squares = _standardise(reference, reference.mean((1, 2)), reference.std((1, 2))) ** 2
    # The sample variance of a heavy tail has no usable standard error, so such tails are cut.
    light = np.isfinite(sd) & ((squares**2).mean((1, 2)) < 4.5)
    centre = np.where(light, mean, cuts[2])
    scale = np.where(light, sd, _robust_scale(cuts, reference))
    limit = np.where(light, np.inf, CLIP)[:, None, None]
    scores = [np.clip(_standardise(x, centre, scale), -limit, limit) for x in sides]
    means, sds = zip(*map(_moments, scores), strict=True)
    if exact is not None:
        for estimate in means[1], sds[1]:
            estimate.value[light] = estimate.error[light] = 0
    unit = np.exp(sds[1].value)
    found = {
        "mean": _compare([_Estimate(m.value / unit, m.error / unit) for m in means], index),
        "sd": _compare(sds, index),
    }
    # A parameter that the result fixes, such as the zeros of a Cholesky factor, must stay put.
    moved = np.abs(draws - cuts[2, :, None, None]).max((1, 2)) > 100 * rounding * (1 + abs(cuts[2]))
    found["mean"].gap[fixed], found["sd"].gap[fixed] = np.where(moved[fixed], np.inf, 0), 0
    for gaps in found.values():
        gaps.error[fixed], gaps.freedom[fixed] = 0, BATCHES - 1
    if not fixed.all():
        floor = np.sqrt(LEVELS * (1 - LEVELS)).repeat(np.sum(~fixed))
        below = [
            (x[~fixed] <= cuts[:, ~fixed, None, None]).reshape(-1, *x.shape[1:]) for x in sides
        ]
        tails = [_average(x, floor) for x in below]
        found["quantile"] = _compare(tails, np.tile(index[~fixed], len(LEVELS)))
    mixing = [np.where(fixed, np.inf, _mixing(x)) for x in sides[: 2 if exact is None else 1]]
    columns = {
        "mean": mean,
        "mcmc_mean": draws.mean((1, 2)),
        "sd": np.where(fixed, 0, sd),
        "mcmc_sd": draws.std((1, 2)),
        "mean_gap": found["mean"].gap,
        "mean_gap_se": found["mean"].error,
        "sd_ratio": np.exp(found["sd"].gap),
        "sd_ratio_se": np.exp(found["sd"].gap) * found["sd"].error,
        "ess": mixing[0],
        "result_ess": mixing[1] if exact is None else np.full(len(index), np.inf),
    }
    return columns, found


def _joint_gaps(
    sides: list[np.ndarray], index: np.ndarray, rounding: float
) -> Iterator[tuple[str, _Gaps]]:
    """Differences after whitening, which brings out the directions that the data pin down."""
    varying = ~_is_fixed(sides[1])
    draws, reference, index = sides[0][varying], sides[1][varying], index[varying]
    if len(index) < 2 or reference.shape[-1] < 10:
        return
    # Draws look too round under a whitening made from themselves, so some are set aside for it.
    held = reference.shape[-1] // 5
    training, reference = reference[..., :held], reference[..., held:]
    points = training.reshape(len(index), -1)
    cuts = np.quantile(points, LEVELS, axis=1)
    scale = _robust_scale(cuts, reference)
    # Far draws get less weight, or a heavy tail would decide the whitening alone.
    weights = 1 / np.maximum(1, np.abs((points.T - cuts[2]) / scale).max(1) / CLIP) ** 2
    centre = np.average(points, 1, weights)
    flat = _standardise(training, centre, scale).reshape(len(index), -1)
    variances, axes = np.linalg.eigh(flat * weights @ flat.T / weights.sum())
    # A constraint, such as a sum of zero, holds only to the precision of the draws.
    noise = 1e-12 + (100 * rounding * np.max(1 + np.abs(centre) / scale)) ** 2
    whitening = (axes / np.sqrt(np.abs(variances) + noise)) @ axes.T
    white = whitening @ flat
    middle = np.median(white, axis=1)
    width = _robust_scale(np.quantile(white, LEVELS, axis=1), white[:, None])
    unit = np.clip((white.T - middle) / width, -CLIP, CLIP).std(0)[:, None, None]

    def whiten(x: np.ndarray) -> np.ndarray:
        turned = np.tensordot(whitening, _standardise(x, centre, scale), 1)
        return np.clip(_standardise(turned, middle, width), -CLIP, CLIP) / unit

    scores = [whiten(draws), whiten(reference)]
    means, sds = zip(*map(_moments, scores), strict=True)
    yield "joint mean", _compare(means, index)
    yield "joint sd", _compare(sds, index)
    yield "radius", _compare([_log_root((z**2).mean(0)[None], 0) for z in scores], index[:1])
    first, second = np.triu_indices(len(index), 1)
    pairs = []
    for z in scores:
        batches = _batches(z - z.mean((1, 2), keepdims=True)).transpose(1, 0, 2)
        products = (batches @ batches.transpose(0, 2, 1))[:, first, second] / batches.shape[-1]
        pairs.append(_spread(products.T, 1 / np.sqrt(z[0].size)))
    yield "pair", _compare(pairs, index[first], index[second])


def _is_fixed(x: np.ndarray) -> np.ndarray:
    return np.ptp(x, axis=(1, 2)) <= 1e-14 * np.abs(x[:, 0, 0])


def _robust_scale(cuts: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The sd of the normal distribution with the same central 90% interval."""
    return np.where(cuts[-1] > cuts[0], (cuts[-1] - cuts[0]) / 3.29, x.std((1, 2)))


def _standardise(x: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return (x - centre[:, None, None]) / scale[:, None, None]


def _mixing(x: np.ndarray) -> np.ndarray:
    """The smaller effective size of each parameter and its square; zero where it never moves."""
    z = np.clip(_standardise(x, x.mean((1, 2)), x.std((1, 2))), -CLIP, CLIP)
    return np.where(_is_fixed(x), 0, np.minimum(ess(z), ess(z**2)))


def _moments(z: np.ndarray) -> tuple[_Estimate, _Estimate]:
    """The mean and the log sd."""
    squares = (z - z.mean((1, 2), keepdims=True)) ** 2
    return _average(z, np.sqrt(squares.mean((1, 2)))), _log_root(squares, 1.0)


def _log_root(squares: np.ndarray, floor: float) -> _Estimate:
    value, error = _average(squares, floor * squares.mean((1, 2)))
    return _Estimate(np.log(value) / 2, np.nan_to_num(error / value / 2))


def _average(x: np.ndarray, floor: np.ndarray) -> _Estimate:
    """The mean, with no smaller an error than independent draws of sd `floor` would have."""
    return _spread(_batches(x).mean(-1), floor / np.sqrt(x[0].size))


def _spread(batch_means: np.ndarray, least: np.ndarray) -> _Estimate:
    error = batch_means.std(-1) / np.sqrt(batch_means.shape[-1] - 1)
    return _Estimate(batch_means.mean(-1), np.maximum(error, least))


def _batches(x: np.ndarray) -> np.ndarray:
    """Cut (parameter, chain, draw) into (parameter, batch, draw)."""
    chains, n = x.shape[1:]
    count = min(-(-BATCHES // chains), n)
    return x[..., n % count :].reshape(len(x), chains * count, n // count)


def _compare(
    sides: Sequence[_Estimate], first: np.ndarray, second: np.ndarray | None = None
) -> _Gaps:
    """Welch's comparison of two estimates."""
    ours, theirs = sides
    variance = ours.error**2 + theirs.error**2
    freedom = (BATCHES - 1) * np.nan_to_num(variance**2 / (ours.error**4 + theirs.error**4), nan=1)
    gap = ours.value - theirs.value
    return _Gaps(gap, np.sqrt(variance), freedom, first, first if second is None else second)
