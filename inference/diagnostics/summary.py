"""The summary table of a posterior, and its short forms for a terminal and a notebook."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from ..model.call import Call
from ..model.labels import entry_labels
from ..model.replay import replay, size_of
from ..posteriors.fitted import Fitted
from ..posteriors.solution import Solution
from ..samplers.convergence import by_parameter
from ..samplers.psis import MAX_K
from .pages import card
from .priors import declared_unnormalised
from .tables import as_text

LARGE_SITE = 5000  # entries, above which a deterministic site is left out unless it is named
BLOCK = 32  # parameters that a thread takes at a time
PROB = 0.89  # of an interval, and of the tails that `ess_tail` is about: ArviZ's default
PREVIEW = 12  # entries of a site in the short forms


def summary(
    post: Fitted, sites: str | Sequence[str] | None = None, prob: float = PROB
) -> pd.DataFrame:
    """One row an entry: mean, sd, central interval and, for draws, ArviZ's diagnostics."""
    if not 0 < prob < 1:
        raise ValueError(f"prob is {prob!r}; give a probability between 0 and 1, such as 0.9")
    sites = chosen_sites(post, sites)
    parts = [_rows(post, site, prob) for site in sites if size_of(post.layout, [site])]
    return pd.concat(parts).set_axis(entry_labels(post.layout, sites))


def chosen_sites(post: Fitted, sites: str | Sequence[str] | None) -> list[str]:
    """The named sites; by default all but the large deterministic ones."""
    known, latent = list(post.mean), post.solution.latent
    if sites is None:
        return [k for k in known if k in latent or size_of(post.layout, [k]) <= LARGE_SITE]
    sites = [sites] if isinstance(sites, str) else list(sites)
    if not sites or not set(sites) <= set(known):
        raise ValueError(f"sites is {sites}; choose one or more of {known}")
    return sites


def site_chains(solution: Solution, call: Call, site: str) -> np.ndarray:
    """A site's draws as (chain, draw, ...); for a closed form, independent ones."""
    if solution.chains is not None and site in solution.chains.draws:
        return solution.chains.draws[site]
    draws = solution.draws()
    if site in draws:
        return draws[site]
    values = replay(call, {name: np.concatenate(x) for name, x in draws.items()}, [site])[site]
    return values.reshape(*draws[solution.latent[0]].shape[:2], *values.shape[1:])


def diagnostics(x: np.ndarray, prob: float = PROB) -> dict[str, np.ndarray]:
    """The diagnostic columns of ArviZ's summary, for an array of (parameter, chain, draw)."""
    from arviz_stats.base import array_stats as arviz

    # ArviZ takes a range under 1e-15 for a constant. A unit that is a power of two rounds nothing.
    unit = np.ldexp(1.0, np.frexp(x.std((1, 2)))[1])
    x = x / unit[:, None, None]
    # ArviZ gives no R-hat for one chain, so that chain's halves stand in for two.
    half = x.shape[2] // 2
    several = x if x.shape[1] > 1 else x[..., : 2 * half].reshape(len(x), 2, half)
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant has no R-hat
        return {
            "ess_bulk": arviz.ess(x, method="bulk"),
            "ess_tail": arviz.ess(x, method="tail", prob=(1 - prob) / 2),
            "r_hat": arviz.rhat(several),
            "mcse_mean": unit * arviz.mcse(x),
            "mcse_sd": unit * arviz.mcse(x, method="sd"),
        }


def _rows(post: Fitted, site: str, prob: float, first: int | None = None) -> pd.DataFrame:
    """A site's part of the table, or the first rows of that."""
    solution, levels = post.solution, np.array([1 - prob, 1 + prob]) / 2
    names = ["mean", "sd", f"eti{100 * prob:g}_lb", f"eti{100 * prob:g}_ub"]
    marginal = solution.marginal(site)
    if marginal is not None:
        # SciPy has no quantiles for an entry of zero variance.
        ends = [np.where(post.std[site] == 0, post.mean[site], marginal.ppf(q)) for q in levels]
        columns = [np.ravel(x)[:first] for x in (post.mean[site], post.std[site], *ends)]
        return pd.DataFrame(dict(zip(names, columns, strict=True)))

    from arviz_stats.base import array_stats  # exact marginals do not wait for it to load

    values = site_chains(solution, post.layout, site)
    values = values.reshape(*values.shape[:2], -1)[..., :first]

    def block(start: int) -> pd.DataFrame:
        x = by_parameter(values[..., start : start + BLOCK])
        flat = x.reshape(len(x), -1)
        columns = [flat.mean(1), flat.std(1, ddof=1), *array_stats.eti(flat, prob).T]
        mixing = {} if solution.chains is None else diagnostics(x, prob)
        return pd.DataFrame(dict(zip(names, columns, strict=True)) | mixing)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        table = pd.concat(pool.map(block, range(0, values.shape[-1], BLOCK)))
    if solution.chains is None:
        table["mean"], table["sd"] = (np.ravel(x[site])[:first] for x in (post.mean, post.std))
    return table


def preview(post: Fitted) -> tuple[str, pd.DataFrame, str]:
    """A heading, the first rows of each latent site as text, and what they leave out."""
    call, chains = post.layout, post.solution.chains
    heading = f"Posterior by {post.method}"
    if post.log_evidence is not None and not declared_unnormalised(post):
        heading += f", log evidence {evidence_text(post)}"
    if chains is not None and chains.pareto_k is not None:
        heading += f", k̂ {chains.pareto_k:.2f}"
        heading += " (harmless: no draw holds much weight)" * int(chains.pareto_k >= MAX_K)
    if chains is not None and np.any(chains.stats.get("diverging", False)):
        heading += f", {chains.stats['diverging'].sum()} divergences"
    parts = []
    for site in post.solution.latent[:PREVIEW]:
        if 0 < size_of(call, [site]) <= LARGE_SITE:  # a large site's sds can take long
            labels = entry_labels(call, [site])[:PREVIEW]
            parts.append(_rows(post, site, PROB, PREVIEW).set_axis(labels))
    table = pd.concat(parts) if parts else pd.DataFrame()
    left = size_of(call, post.solution.latent) - len(table)
    table = table.drop(columns=["ess_tail", "mcse_mean", "mcse_sd"], errors="ignore")
    return heading, as_text(table), f"and {left:,} more entries in .summary()" if left else ""


def evidence_text(post: Fitted) -> str:
    """The log evidence, with its error if it has one."""
    error = f" ± {post.log_evidence_error:.2g}" if post.log_evidence_error else ""
    return f"{post.log_evidence:,.2f}{error}"


def posterior_text(post: Fitted) -> str:
    heading, table, rest = preview(post)
    body = table.to_string() if len(table) else ""
    return "\n".join(filter(None, [heading, body, rest]))


def posterior_html(post: Fitted) -> str:
    return card(*preview(post))
