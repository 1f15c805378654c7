"""Plots of a posterior, of its cross-check and of its fit. A docstring says how to read one."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.ticker import MaxNLocator
from scipy import special, stats

from ..model.labels import entry_label
from ..model.replay import size_of
from ..posteriors.fitted import Fitted
from ..samplers.chains import Chains
from ..samplers.convergence import by_parameter, ess
from .arviz_versions import plot_rank
from .check import Check, worst_rows
from .compare import compare
from .criticism import Criticism, influence_of
from .figures import (
    BAND,
    BLUE,
    GREY,
    ORANGE,
    RED,
    Figure,
    canvas,
    finish,
    label_rows,
    panels,
    short,
    styled,
)
from .summary import summary
from .tables import as_text
from .verdict import MARGIN, MEAN_TOLERANCE, SD_TOLERANCE

ROWS = 16  # named rows in a plot
POINTS = 1200  # markers in a plot


def notable(post: Fitted, table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Some rows of a summary: the worst mixed, those of small sites, and the clearest effects."""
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
    alike = sites["sd"].transform("max") < 4 * sites["sd"].transform("min")
    reach = np.where(alike, sites["reach"].transform("max"), reach)
    reach, rows = np.where(reach > 0, reach, 1), np.arange(len(table))
    fig, ax = canvas(0.9 + 0.21 * len(table))
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(rows, low / reach, high / reach, color=BLUE, alpha=0.45, lw=4, label="89% interval")
    ax.plot(mean / reach, rows, "o", color=BLUE, markersize=4, label="mean")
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


def _chains_of(check: Check) -> Chains:
    if check.chains is None or not isinstance(check.result, Fitted):
        raise ValueError("this plot takes the Check that cross_check gives for a Posterior")
    return check.chains


@styled
def densities(check: Check) -> Figure:
    """The line should trace the histogram of the independent chains. The parameters that differ
    most come first."""
    chains, solution, worst = _chains_of(check), check.result.solution, worst_rows(check, 4)
    fig, axes = panels(list(check.table.index[worst]))
    marginals, tails = cache(solution.marginal), [0.002, 0.998]
    for ax, at in zip(axes, worst, strict=True):
        site, position, draws = _entry(chains, solution.latent, at)
        if solution.chains is None:
            marginal = marginals(site)
            own = np.array([np.ravel(marginal.ppf(level))[position] for level in tails])
        else:
            own = _entry(solution.chains, solution.latent, at)[2]
        ends = np.concatenate([np.quantile(x, tails) for x in (draws, own)])
        ends = ends[np.isfinite(ends)]
        edges = np.histogram_bin_edges(ends, 36)
        ax.stairs(_density(draws, edges), edges, fill=True, color=ORANGE, alpha=0.5, label="MCMC")
        if solution.chains is not None:
            ax.plot((edges[1:] + edges[:-1]) / 2, _density(own, edges), color=BLUE, label="result")
        else:
            grid = np.linspace(edges[0], edges[-1], 120)
            curve = marginal.pdf(grid.reshape(-1, *[1] * check.result.mean[site].ndim))
            ax.plot(grid, curve.reshape(len(grid), -1)[:, position], color=BLUE, label="exact")
        ax.yaxis.set_visible(False)
        ax.spines["left"].set_visible(False)
        ax.xaxis.set_major_locator(MaxNLocator(3))
    return finish(fig, axes[0])


def _density(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(values, edges)[0] / values.size / np.diff(edges)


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
        values, error = table[column].clip(-1e6, 1e6), MARGIN * table[f"{column}_se"].fillna(0)
        label = f"± {MARGIN} standard errors"
        ax.errorbar(values, range(len(table)), xerr=error, fmt="o", ms=3, color=BLUE, label=label)
        ax.set_xlabel(title)
        ax.xaxis.set_major_locator(MaxNLocator(3))
        label_rows(ax, list(table.index))
    return finish(fig, axes[0])


@styled
def ranks(result: Fitted | Check) -> Figure:
    """Each line is one chain's share of the pooled ranks, less an even share. Chains that mix
    stay in the band, or nearly. The parameters with the fewest effective draws are shown."""
    from arviz_plots import PlotCollection

    post = result.result if isinstance(result, Check) else result
    chains = _chains_of(result) if isinstance(result, Check) else post.solution.chains
    if chains is None:
        raise ValueError("a closed form has no chains; plot cross_check(posterior) instead")
    sites = post.solution.latent
    if isinstance(result, Check):
        sizes = result.table["ess"].to_numpy()
    else:
        sizes = np.concatenate([ess(by_parameter(chains.draws[site])) for site in sites])
    entries = [_entry(chains, sites, at) for at in np.argsort(sizes)[:4]]
    fig, axes = panels([entry_label(post.layout, site, at) for site, at, _ in entries])
    # The band holds for independent draws, so the chains are thinned.
    count, length = entries[0][2].shape
    step = max(1, length // int(np.clip(np.nan_to_num(sizes.min()) / count, 50, 250)))
    data = xr.Dataset(
        {f"x{i}": (["chain", "draw"], e[2][:, ::step]) for i, e in enumerate(entries)}
    )
    data = data.assign_coords({dim: range(size) for dim, size in data.sizes.items()})
    places = xr.Dataset({name: xr.DataArray(ax) for name, ax in zip(data, axes, strict=True)})
    visuals = xr.DataTree.from_dict(
        {"/": xr.Dataset({"figure": xr.DataArray(fig)}), "plot": places}
    )
    colours = [BLUE, ORANGE, "#2d9566", "#9254b8"]
    plot_rank(
        xr.DataTree.from_dict({"posterior": data}),
        plot_collection=PlotCollection(
            data, visuals, aes={"color": ["chain"]}, color=colours, backend="matplotlib"
        ),
        visuals={"title": False, "xlabel": False, "ecdf_lines": {"linewidth": 1}},
    )
    fig.supxlabel("fractional rank", size=9)
    for chain, line in enumerate(axes[0].lines[:4]):
        line.set_label(f"chain {chain}")
    axes[0].collections[0].set_label("99% band")
    return finish(fig, axes[0], 5)


def _marker(points: np.ndarray) -> float:
    return float(np.clip(50 / np.sqrt(len(points)), 3, 8))


def _spread_out(size: np.ndarray) -> np.ndarray:
    """The places of the largest values, and of a random share of the others."""
    chosen = np.random.default_rng(0).permutation(len(size))[:POINTS]
    return np.union1d(chosen, np.argsort(-np.nan_to_num(size))[: POINTS // 40])


@styled
def predictive(result: Fitted | Check | Criticism) -> Figure:
    """About nine observations in ten should lie in the band, evenly from left to right. Of many
    rows, a random share and the most extreme are shown."""
    fit = Criticism.of(result)
    rows, observed, fakes = fit.simulated
    mean = np.ravel(fit.prediction.mean[fit.site])[rows]
    by_mean = np.isfinite(mean).all() and np.ptp(mean) > 0.2 * np.median(np.abs(fakes - mean))
    x = mean if by_mean else rows
    # Rows with like predictions pool their simulated errors, which smooths the band.
    trend = mean if by_mean and not fit.call.sites[fit.site].discrete else np.zeros(len(rows))
    groups = np.array_split(np.argsort(x), min(len(x), 30))
    ends = [np.quantile(fakes[:, group] - trend[group], [0.05, 0.95]) for group in groups]
    middles = [x[group].mean() for group in groups]
    low, high = (trend + np.interp(x, middles, end) for end in np.transpose(ends))
    name = short(fit.site)
    measure = f"observed {name}"
    if np.ptp(trend) > 10 * np.median(high - low):  # the band would be too thin to see
        low, high, observed, measure = (
            low - trend,
            high - trend,
            observed - trend,
            "observed less predicted",
        )
    shown = _spread_out(np.maximum(low - observed, observed - high))
    shown = shown[np.argsort(x[shown])]
    x, low, high, observed = (values[shown] for values in (x, low, high, observed))
    fig, ax = canvas()
    ax.fill_between(x, low, high, color=BAND, label="90% predictive band")
    outside = (observed < low) | (observed > high)
    ax.plot(x[~outside], observed[~outside], ".", color=BLUE, ms=_marker(x), label="inside")
    ax.plot(x[outside], observed[outside], ".", color=RED, ms=_marker(x) + 1, label="outside")
    ax.set(xlabel=f"predicted {name}" if by_mean else "row", ylabel=measure)
    return finish(fig, ax)


@styled
def replicates(result: Fitted | Check | Criticism) -> Figure:
    """The observations should look like one more of the data sets that the fitted model makes."""
    fit = Criticism.of(result)
    observed, fakes = fit.simulated[1], fit.simulated[2][:20]
    ends = np.concatenate([np.quantile(x, [0.002, 0.998]) for x in (fakes, observed)])
    edges = np.histogram_bin_edges(ends, int(np.clip(np.sqrt(observed.size), 8, 60)))
    if fit.call.sites[fit.site].discrete:
        step = np.ceil(edges[1] - edges[0])
        edges = np.arange(np.floor(ends.min()) - 0.5, ends.max() + step + 0.5, step)
    middles = (edges[1:] + edges[:-1]) / 2
    fig, ax = canvas()
    lines = ax.plot(middles, np.transpose([_density(x, edges) for x in fakes]), color=BLUE, lw=0.7)
    for line in lines:
        line.set_alpha(0.3)
    lines[0].set_label("20 simulated data sets")
    ax.plot(middles, _density(observed, edges), color="black", lw=1.8, label="observed")
    ax.set(xlabel=short(fit.site), ylabel="density", ylim=(0, None))
    ax.locator_params("x", integer=fit.call.sites[fit.site].discrete)
    return finish(fig, ax)


@styled
def calibration(result: Fitted | Check | Criticism) -> Figure:
    """Each observation's place in the prediction made without it (LOO-PIT), as a normal score.
    The points should follow the band; ends that bend away are tails the model lacks."""
    scores = Criticism.of(result).scores
    scores = np.sort(scores[np.isfinite(scores)])
    n = len(scores)
    # Evenly spaced on the normal scale, which keeps every point of the tails.
    order = np.unique((special.ndtr(np.linspace(-6, 6, 600)) * n).astype(int).clip(0, n - 1))
    low, middle, high = special.ndtri(
        stats.beta.ppf([[5e-4], [0.5], [1 - 5e-4]], order + 1, n - order)
    )
    fig, ax = canvas()
    ax.fill_between(middle, low, high, color=BAND, label="99.9% pointwise band")
    ax.plot(middle, scores[order], ".", color=BLUE, ms=4, label="observations")
    ax.set(xlabel="expected score", ylabel="left-out score")
    return finish(fig, ax)


@styled
def influence(result: Fitted | Check | Criticism) -> Figure:
    """How much the fit leans on each observation. Look again at any above the dashed line."""
    fit = Criticism.of(result)
    name, values, limit = influence_of(fit.loo)
    values = np.minimum(values, 10 * limit)
    shown = _spread_out(values)
    fig, ax = canvas()
    ax.plot(shown, values[shown], ".", color=BLUE, ms=_marker(shown), label="observations")
    ax.axhline(limit, color=RED, linestyle="--", linewidth=1, label="influential above")
    top = values.argmax()
    side = "left" if top < len(values) / 2 else "right"
    ax.annotate(
        short(fit.row(top)), (top, values[top]), (0, 4), textcoords="offset points", ha=side
    )
    ax.set(xlabel="observation", ylabel=name)
    ax.margins(y=0.1)
    return finish(fig, ax)


@styled
def comparison(models: Mapping[str, Fitted] | pd.DataFrame) -> Figure:
    """How much worse each model predicts left-out observations than the best one. A bar that
    reaches zero, or a gap under about 4, does not separate two models."""
    table = (models if isinstance(models, pd.DataFrame) else compare(models))[:ROWS]
    fig, ax = canvas(1.2 + 0.3 * len(table))
    ax.axvline(0, color=GREY, linewidth=0.8)
    rows, label = range(len(table)), "difference ± 2 standard errors"
    ax.errorbar(table["elpd_diff"], rows, xerr=2 * table["dse"], fmt="o", color=BLUE, label=label)
    ax.set_xlabel("elpd less the best model's")
    label_rows(ax, list(table.index))
    return finish(fig, ax)
