"""Plots of how a model fits its data. A docstring says how to read one."""

import numpy as np
from scipy import special, stats

from ..posteriors.fitted import Fitted
from . import arviz_drawing
from .check import Check
from .criticism import REPLICATES, Criticism, influence_of
from .figures import BAND, BLUE, RED, TAILS, Figure, canvas, finish, short, styled

POINTS = 1200  # markers in a plot: more hide each other, and swell the page
EXTREMES = 30  # further markers, for the largest values
PIT_POINTS = 500  # the time to simulate ArviZ's band grows with their number
GROUPS = 30  # of rows with like predictions, which pool their simulated errors for a smooth band
LEVELS = np.linspace(0, 1, 21)  # of the quantiles that stand for a group's errors
INSIDE = 0.9  # the mass of the predictive band, whose ends are among those levels
FLAT = 0.2  # predictions that span less than this share of a typical error make no useful axis
THIN = 10  # predictions that span this many widths of the band make it too thin to see
BINS = (8, 40)  # the fewest that show a shape, and the most whose steps do not blur together
SHARES, SHARE_ROWS = 12, 20  # the most groups of yes-or-no rows, and the fewest rows in one
OFF_SCALE = 10  # times its limit, at which an influence is drawn if it is higher or infinite


@styled
def predictive(result: Fitted | Check | Criticism) -> Figure:
    """About nine observations in ten should lie in the band, evenly from left to right. Of many
    rows, a random share and the most extreme are shown."""
    fit = Criticism.of(result)
    rows, observed, fakes = fit.simulated
    mean = np.ravel(fit.prediction.mean[fit.site])[rows]
    by_mean = np.isfinite(mean).all() and np.ptp(mean) > FLAT * np.median(np.abs(fakes - mean))
    x = mean if by_mean else rows
    trend = mean if by_mean and not fit.call.sites[fit.site].discrete else np.zeros(len(rows))
    groups = np.array_split(np.argsort(x), min(len(x), GROUPS))
    pooled = [np.quantile(fakes[:, group] - trend[group], LEVELS) for group in groups]
    middles = [x[group].mean() for group in groups]
    errors = np.array([np.interp(x, middles, level) for level in np.transpose(pooled)])
    low, high = errors[1], errors[-2]
    excess = np.maximum(trend + low - observed, observed - trend - high)
    name = short(fit.site)
    measure = f"observed {name}"
    if np.ptp(trend) > THIN * np.median(high - low):
        observed, trend, measure = observed - trend, 0 * trend, "observed less predicted"

    shown = _spread_out(excess)
    size, outside = _marker_area(shown), shown[excess[shown] > 0]
    fig, ax = canvas()
    draws = trend[shown] + errors[:, shown]
    arviz_drawing.band(ax, x[shown], draws, observed[shown], INSIDE, size)
    ax.collections[0].set_label(f"{INSIDE:.0%} predictive band")
    ax.collections[1].set_label("inside")
    ax.scatter(x[outside], observed[outside], 1.5 * size, RED, lw=0, zorder=3, label="outside")
    ax.set(xlabel=f"predicted {name}" if by_mean else "row", ylabel=measure)
    return finish(fig, ax)


@styled
def reliability(result: Fitted | Check | Criticism) -> Figure:
    """Yes-or-no observations, grouped by the chance of a yes that the fit gives without them. The
    share of yes in about nine groups of ten should lie within its bar."""
    fit = Criticism.of(result)
    if not fit.is_binary:
        raise ValueError("reliability needs observations that are all 0 or 1; plot predictive")
    rows = fit.loo.site == fit.site
    yes = np.ravel(fit.call.observed[fit.site])[fit.loo.position[rows]]
    chances, fitted = (
        np.where(yes == 1, np.exp(x[rows]), -np.expm1(x[rows])) for x in (fit.loo.elpd, fit.loo.lpd)
    )
    # Among many rows with one fitted chance, the left-out ones would only sort the yes from the no.
    _, kind, counts = np.unique(fitted.round(9), return_inverse=True, return_counts=True)
    keys = np.where(counts[kind] >= SHARE_ROWS, fitted.round(9), chances)
    order = np.lexsort([_some(len(yes), len(yes)), keys])
    groups = np.array_split(order, int(np.clip(len(yes) // SHARE_ROWS, 1, SHARES)))
    sizes = np.array([len(group) for group in groups])
    expected, seen = (np.array([x[group].mean() for group in groups]) for x in (chances, yes))
    low, high = np.array(stats.binom.interval(INSIDE, sizes, expected.clip(0, 1))) / sizes
    outside = (seen < low) | (seen > high)
    fig, ax = canvas()
    ax.vlines(expected, low, high, BAND, lw=7, label=f"{INSIDE:.0%} range")
    ax.plot(expected[~outside], seen[~outside], "o", color=BLUE, ms=5, label="inside")
    ax.plot(expected[outside], seen[outside], "o", color=RED, ms=5, label="outside")
    ax.set(xlabel=f"predicted chance that {short(fit.site)} is 1", ylabel="observed share")
    return finish(fig, ax)


@styled
def replicates(result: Fitted | Check | Criticism) -> Figure:
    """The histogram of the observations should look like one more of those of the data sets that
    the fitted model makes."""
    fit = Criticism.of(result)
    observed, fakes = fit.simulated[1], fit.simulated[2][:REPLICATES]
    discrete = fit.call.sites[fit.site].discrete
    ends = np.concatenate([np.quantile(x, TAILS) for x in (fakes, observed)])
    edges = np.histogram_bin_edges(ends, int(np.clip(np.sqrt(observed.size), *BINS)))
    if discrete:  # each bin holds as many whole numbers as the next
        step = np.ceil(edges[1] - edges[0])
        edges = np.arange(np.floor(ends.min()) - 0.5, ends.max() + step, step)
    fig, ax = canvas()
    arviz_drawing.replicates(ax, fakes, observed, edges)
    ax.lines[0].set_label(f"{len(fakes)} simulated data sets")
    ax.lines[-1].set_label("observed")
    ax.set(xlabel=short(fit.site), ylabel="density", ylim=(0, None))
    ax.locator_params("x", integer=discrete)
    return finish(fig, ax)


@styled
def calibration(result: Fitted | Check | Criticism) -> Figure:
    """Each observation's place in the prediction made without it (LOO-PIT). On the left, the
    places of up to 500 should be uniform, which keeps the line near zero. On the right, all are
    normal scores, and ends that bend away from the band are tails that the model lacks."""
    scores = Criticism.of(result).scores
    scores = np.sort(scores[np.isfinite(scores)])
    n = len(scores)
    if not n:
        raise ValueError("calibration needs observations of single numbers; plot replicates")
    fig, (left, right) = canvas(columns=2)
    arviz_drawing.uniformity(left, special.ndtr(scores[_some(n, PIT_POINTS)]))
    rule = f"red fails a {1 - arviz_drawing.ENVELOPE:.0%} test"
    left.set(xlabel="LOO-PIT", ylabel="share below, less a uniform share", title=rule)
    left.set_ylim(1.08 * np.array(left.get_ylim()))  # ArviZ ends the axis at the curve

    # Evenly spaced on the normal scale, which keeps every point of the tails.
    order = np.unique((special.ndtr(np.linspace(-6, 6, 600)) * n).astype(int).clip(0, n - 1))
    low, middle, high = special.ndtri(
        stats.beta.ppf([[5e-4], [0.5], [1 - 5e-4]], order + 1, n - order)
    )
    right.fill_between(middle, low, high, color=BAND)
    right.plot(middle, scores[order], ".", color=BLUE, ms=4)
    right.set(xlabel="expected score", ylabel="left-out score", title="99.9% band for a point")
    return fig


@styled
def influence(result: Fitted | Check | Criticism) -> Figure:
    """How much the fit leans on each observation. Look again at any above the dashed line."""
    fit = Criticism.of(result)
    name, values, limit = influence_of(fit.loo)
    values = np.minimum(values, OFF_SCALE * limit)
    shown = _spread_out(values)
    fig, ax = canvas()
    drawn = np.full(len(values), np.nan)
    drawn[shown] = values[shown]
    arviz_drawing.influence(ax, drawn, limit, _marker_area(shown))
    ax.collections[0].set_label("observations")
    ax.lines[0].set_label("influential above")
    top = values.argmax()
    side = "left" if top < len(values) / 2 else "right"
    ax.annotate(
        short(fit.row(top)), (top, values[top]), (0, 4), textcoords="offset points", ha=side
    )
    ax.set(xlabel="observation", ylabel=name)
    ax.margins(y=0.1)
    return finish(fig, ax)


def _marker_area(points: np.ndarray) -> float:
    """In square points; smaller where there are many."""
    return float(np.clip(1000 / len(points), 6, 25))


def _some(total: int, count: int) -> np.ndarray:
    """Up to `count` places among `total`, at random but the same each time."""
    return np.random.default_rng(0).permutation(total)[:count]


def _spread_out(size: np.ndarray) -> np.ndarray:
    """The places of the largest values, and of a random share of the others."""
    return np.union1d(_some(len(size), POINTS), np.argsort(-np.nan_to_num(size))[:EXTREMES])
