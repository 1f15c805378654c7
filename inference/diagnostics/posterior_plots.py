"""Plots of a posterior, its cross-check and a comparison. A docstring says how to read one."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from ..model.labels import entry_label
from ..model.replay import size_of
from ..posteriors.fitted import Fitted
from ..samplers.chains import Chains
from ..samplers.convergence import by_parameter, ess
from . import arviz_drawing
from .check import Check, worst_rows
from .compare import compare
from .figures import (
    BAND,
    BLUE,
    GREY,
    ORANGE,
    TAILS,
    Figure,
    canvas,
    finish,
    label_rows,
    panels,
    styled,
)
from .summary import PROB, summary
from .tables import as_text
from .verdict import MARGIN, MEAN_TOLERANCE, SD_TOLERANCE

ROWS = 16  # named rows in a plot
PANELS = 4  # parameters that get a panel each
BINS = 36  # about a hundred draws to a bin
ALIKE = 4  # the largest ratio of sds at which the narrowest interval shows on a shared scale
RANKED_DRAWS = (50, 250)  # of a chain: fewer show nothing, and more make the test slow to compute
LARGEST_GAP = 1e6  # stands for an infinite discrepancy, which an axis cannot show


def notable(post: Fitted, table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Some rows of a summary: the worst mixed, those of small sites, and the clearest effects.

    An eighth of the rows go to the worst mixed. A site is small if it fills at most a quarter.
    """
    latent = [size_of(post.layout, [site]) for site in post.solution.latent]
    sizes = np.append(np.repeat(latent, latent), np.full(len(table) - sum(latent), np.inf))
    strength = np.nan_to_num((table["mean"] / table["sd"]).abs().to_numpy(), posinf=0)
    poor = np.zeros(len(table), bool)
    if "ess_bulk" in table:
        poor[np.argsort(table["ess_bulk"].to_numpy())[: count // 8]] = True
    order = np.lexsort([-strength, np.isinf(sizes), sizes > count / 4, ~poor])
    return table.iloc[np.sort(order[:count])]


@styled
def estimates(post: Fitted, table: pd.DataFrame | None = None) -> Figure:
    """Entries of one site with like sds share a scale, and other rows each have their own. Of
    many parameters, those furthest from zero in sds and the worst mixed are shown."""
    table = notable(post, summary(post) if table is None else table, ROWS)
    mean, low, high = (table.iloc[:, column].to_numpy() for column in (0, 2, 3))
    reach = np.maximum(np.abs(low), np.abs(high))
    sites = table.assign(reach=reach).groupby([name.partition("[")[0] for name in table.index])
    alike = sites["sd"].transform("max") < ALIKE * sites["sd"].transform("min")
    reach = np.where(alike, sites["reach"].transform("max"), reach)
    reach, rows = np.where(reach > 0, reach, 1), np.arange(len(table))
    fig, ax = canvas(0.9 + 0.21 * len(table))
    arviz_drawing.forest(ax, mean / reach, low / reach, high / reach)
    ax.lines[0].set_label(f"{PROB:.0%} interval")
    ax.collections[0].set_label("mean")
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    ax.set(xlim=(-1.1, 1.1), xticks=[0])
    label_rows(ax, list(table.index))
    text = as_text(table)
    values = ax.secondary_yaxis("right")
    values.set_yticks(rows, text["mean"] + " ± " + text["sd"], color=GREY, size=8)
    values.tick_params(length=0)
    values.spines["right"].set_visible(False)
    return finish(fig, ax)


def _entry(chains: Chains, sites: tuple[str, ...], at: int) -> tuple[str, int, np.ndarray]:
    """The site, the flat position in it and the (chain, draw) values of one latent entry."""
    ends = np.cumsum([chains.draws[site][0, 0].size for site in sites])
    which = int(np.searchsorted(ends, at, side="right"))
    values = chains.draws[sites[which]]
    position = at - ends[which] + values[0, 0].size
    return sites[which], position, values.reshape(*values.shape[:2], -1)[..., position]


def _sites_in(chains: Chains, post: Fitted) -> tuple[str, ...]:
    """The latent sites, but for the discrete ones if these are the chains of a check."""
    return tuple(site for site in post.solution.latent if site in chains.draws)


def _chains_of(check: Check) -> Chains:
    if check.chains is None or not isinstance(check.result, Fitted):
        raise ValueError("this plot takes the Check that cross_check gives for a Posterior")
    return check.chains


@styled
def densities(check: Check) -> Figure:
    """The line should trace the histogram of the independent chains. The parameters that differ
    most come first."""
    chains, solution, worst = _chains_of(check), check.result.solution, worst_rows(check, PANELS)
    fig, axes = panels(list(check.table.index[worst]))
    marginals, sites = cache(solution.marginal), _sites_in(chains, check.result)
    for ax, at in zip(axes, worst, strict=True):
        site, position, draws = _entry(chains, sites, at)
        if solution.chains is None:
            marginal = marginals(site)
            own = np.array([np.ravel(marginal.ppf(level))[position] for level in TAILS])
        else:
            own = _entry(solution.chains, sites, at)[2]
        ends = np.concatenate([np.quantile(x, TAILS) for x in (draws, own)])
        edges = np.histogram_bin_edges(ends[np.isfinite(ends)], BINS)
        face = {"color": ORANGE, "alpha": 0.5, "linewidth": 0, "label": "MCMC"}
        arviz_drawing.histogram(ax, draws, edges, face=face)
        if solution.chains is not None:
            arviz_drawing.histogram(ax, own, edges, dist={"color": BLUE, "label": "result"})
        else:
            grid = np.linspace(edges[0], edges[-1], 120)
            curve = marginal.pdf(grid.reshape(-1, *[1] * check.result.mean[site].ndim))
            ax.plot(grid, curve.reshape(len(grid), -1)[:, position], color=BLUE, label="exact")
        ax.set_ylim(bottom=0)
        ax.yaxis.set_visible(False)
        ax.spines["left"].set_visible(False)
        ax.xaxis.set_major_locator(MaxNLocator(3))
    return finish(fig, axes[0])


@styled
def discrepancies(check: Check) -> Figure:
    """The chains against the result, worst first. For agreement every bar must lie inside the
    band; a bar that misses the centre line by a little is normal among many."""
    table = check.table.iloc[worst_rows(check, ROWS)].dropna(subset="mean_gap")
    fig, axes = canvas(1.2 + 0.2 * len(table), 1, 2, sharey=True)
    sides = [
        ("mean_gap", 0, (-MEAN_TOLERANCE, MEAN_TOLERANCE), "mean, gap in sds"),
        ("sd_ratio", 1, (1 / SD_TOLERANCE, SD_TOLERANCE), "sd, ratio"),
    ]
    for ax, (column, centre, band, title) in zip(axes, sides, strict=True):
        ax.axvspan(*band, color=BAND, label="tolerance")
        ax.axvline(centre, color=GREY, linewidth=0.8)
        values, error = (
            table[column].clip(-LARGEST_GAP, LARGEST_GAP),
            MARGIN * table[f"{column}_se"].fillna(0),
        )
        label = f"± {MARGIN} standard errors"
        ax.errorbar(values, range(len(table)), xerr=error, fmt="o", ms=3, color=BLUE, label=label)
        ax.set_xlabel(title)
        ax.xaxis.set_major_locator(MaxNLocator(3))
        label_rows(ax, list(table.index))
    return finish(fig, axes[0])


@styled
def ranks(result: Fitted | Check) -> Figure:
    """Each line is one chain's share of the pooled ranks, less an even share. Chains that mix
    have no red points. The parameters with the fewest effective draws are shown."""
    post = result.result if isinstance(result, Check) else result
    chains = _chains_of(result) if isinstance(result, Check) else post.solution.chains
    if chains is None:
        raise ValueError("a closed form has no chains; plot cross_check(posterior) instead")
    sites = _sites_in(chains, post)
    if isinstance(result, Check):
        sizes = result.table["ess"].to_numpy()
    else:
        draws = (by_parameter(chains.draws[site]) for site in sites)
        sizes = np.concatenate([np.where(np.ptp(x, (1, 2)) > 0, ess(x), np.inf) for x in draws])
    # A constant, such as a zero of a Cholesky factor, has an infinite size and no ranks to show.
    shown = np.clip(np.sum(~np.isinf(sizes)), 1, PANELS)
    order = np.argsort(np.nan_to_num(sizes))[:shown]
    entries = [_entry(chains, sites, at) for at in order]
    fig, axes = panels([entry_label(post.layout, site, at) for site, at, _ in entries])
    # The test holds for independent draws, so the chains are thinned.
    values, single = [draws for *_, draws in entries], len(entries[0][2]) == 1
    if single:  # alone, a chain's ranks are even whatever it does
        values = [x[:, : x.shape[1] // 2 * 2].reshape(2, -1) for x in values]
    count, length = values[0].shape
    step = max(1, length // int(np.clip(np.nan_to_num(sizes.min()) / count, *RANKED_DRAWS)))
    arviz_drawing.ranks(axes, [draws[:, ::step] for draws in values])
    fig.supxlabel("fractional rank", size=9)
    for chain, line in enumerate(axes[0].lines[:4]):
        line.set_label(f"half {chain + 1}" if single else f"chain {chain}")
    axes[0].collections[0].set_label(f"fails a {1 - arviz_drawing.ENVELOPE:.0%} test")
    return finish(fig, axes[0], 3)


@styled
def comparison(models: Mapping[str, Fitted] | pd.DataFrame) -> Figure:
    """How much worse each model predicts left-out observations than the best one. A bar that
    reaches zero, or a gap under about 4, does not separate two models."""
    table = (models if isinstance(models, pd.DataFrame) else compare(models))[:ROWS]
    fig, ax = canvas(1.2 + 0.3 * len(table))
    gap, reach = table["elpd_diff"].to_numpy(), 2 * table["dse"].to_numpy()
    arviz_drawing.forest(ax, gap, gap - reach, gap + reach)
    ax.lines[0].set_label("± 2 standard errors")
    ax.collections[0].set_label("difference")
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    ax.set_xlabel("elpd less the best model's")
    label_rows(ax, list(table.index))
    return finish(fig, ax)
