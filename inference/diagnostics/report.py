"""One self-contained HTML page about a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csgraph

from ..results.graph_fit import GraphFit
from ..results.posterior import Posterior
from ..results.replay import present, size_of
from . import graph_plots, posterior_plots
from .compare import compare
from .criticism import (
    Criticism,
    Finding,
    cross_check_finding,
    fit_findings,
    graph_findings,
    sampler_findings,
)
from .cross_check import cross_check
from .figures import Figure, to_svg
from .labels import layout
from .pages import check_table, render
from .priors import unnormalised_sites
from .summary import as_text, evidence_text
from .verdict import Check

TABLE_ROWS = 60
# Up to these sizes a cross-check takes seconds, and the report runs it unasked.
SMALL_PARAMETERS, SMALL_DATA = 200, 200_000
SMALL_GRAPH = 30  # nodes, up to which it computes the edges' stability unasked

_COMPUTATION = {
    "ok": "computation right",
    "unknown": "computation not cross-checked",
    "caution": "computation in doubt",
    "fail": "computation wrong",
}
_FIT = {
    "ok": "no misfit found",
    "unknown": "model fit not tested",
    "caution": "model needs a second look",
    "fail": "model misfit",
}


class Answer(NamedTuple):
    question: str
    status: str
    words: str
    findings: list[Finding]


class Plot(NamedTuple):
    title: str
    svg: str
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    plots: Sequence[Plot] = ()
    answers: Sequence[Answer] = ()


def report(
    result: Posterior | GraphFit | Check | Mapping[str, Posterior],
    path: str | PathLike[str],
    *,
    title: str | None = None,
    check: bool | None = None,
    coordinates: Any = None,
) -> Path:
    """Write one HTML file that works offline, and return its path.

    A small posterior is cross-checked first; `check` forces or forbids that, for a graph too.
    `coordinates` places a graph's nodes: an (n, 2) array, or a dict or DataFrame by node.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"path {str(path)!r} is a folder; name a file, such as report.html")
    subject = result.result if isinstance(result, Check) else result
    if coordinates is not None and not isinstance(subject, GraphFit):
        raise ValueError("coordinates places the nodes of a graph, and this result is not a graph")
    if isinstance(subject, Mapping):
        name, (headline, sections) = "Model comparison", _comparison(subject, check)
    elif isinstance(subject, GraphFit):
        places = None if coordinates is None else graph_plots.positions(subject, coordinates)
        name, sections = "Learned graph", _graph(subject, _checked(result, check), places)
        headline = _headline(sections[0].answers)
    elif isinstance(subject, Posterior):
        model = getattr(layout(subject).model, "func", layout(subject).model)
        name = f"Posterior of {getattr(model, '__name__', 'a model')}"
        sections = _posterior(subject, _checked(result, check))
        headline = _headline(sections[0].answers)
    else:
        raise TypeError(
            f"result is a {type(subject).__name__}; report takes a Posterior, a GraphFit, the "
            "Check of either, or a dict of Posteriors"
        )
    page = render(
        "report.html",
        title=name if title is None else title,
        headline=headline,
        sections=sections,
        version=version("numpyro-exact"),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def _checked(result: Any, wanted: bool | None) -> Check | None:
    if isinstance(result, Check):
        return result
    if wanted is None and isinstance(result, Posterior) and result._has_rows:
        call = result.call
        data = sum(prod(argument.shape) for argument in call.arguments.values())
        data = max(data, size_of(call, call.named("observed")))
        wanted = size_of(call, result.solution.latent) <= SMALL_PARAMETERS and data <= SMALL_DATA
    return cross_check(result) if wanted else None


def _answers(computation: Iterable[Finding], fit: Iterable[Finding]) -> list[Answer]:
    answers = []
    for question, words, found in [
        ("Was the computation right?", _COMPUTATION, list(computation)),
        ("Does the model fit the data?", _FIT, list(fit)),
    ]:
        status = max((finding.status for finding in found), key=list(words).index)
        answers.append(Answer(question, status, words[status], found))
    return answers


def _headline(answers: Sequence[Answer]) -> str:
    return ", ".join(answer.words for answer in answers).capitalize()


def _plot(title: str, draw: Callable[..., Figure], *args: Any) -> Plot:
    return Plot(title, to_svg(draw(*args)), " ".join((draw.__doc__ or "").split()))


def _judge(
    post: Posterior, check: Check | None, table: pd.DataFrame
) -> tuple[list[Answer], Criticism | None]:
    fit, why = None, "the posterior no longer holds its rows. Report a cross_check that has them"
    if post._has_rows or (check is not None and check.call is not None):
        fit, why = Criticism.of(check or post), "the model has no observations"
        if not any(present(fit.call, site).any() for site in fit.call.named("observed")):
            fit = None
    found = fit_findings(fit) if fit else [Finding("unknown", "Data", f"Not tested: {why}.")]
    return _answers([cross_check_finding(check), *sampler_findings(post, table)], found), fit


def _how(post: Posterior, site: str) -> str:
    """Whether a site was solved exactly or sampled, and why."""
    if post.structure is None:
        return "sampled"
    exact = site in post.structure.exact_sites
    if exact and post.method == "nuts":  # the site could have been integrated out, and was not
        return "sampled: NUTS ran on the whole model"
    how = "exact" if exact else "sampled"
    return f"{how}: {why}" if (why := post.structure.reasons.get(site)) else how


def _posterior(post: Posterior, check: Check | None) -> list[Section]:
    plots, table = posterior_plots, post.summary()
    answers, fit = _judge(post, check, table)
    method, sites = f"Method: {post.method}.", {}
    for site in post.solution.latent:
        sites[site] = size_of(layout(post), [site]), _how(post, site)
    how = pd.DataFrame.from_dict(sites, orient="index", columns=["entries", "how"])[:TABLE_ROWS]
    if post.log_evidence is not None and (flat := unnormalised_sites(post)):
        method += f" No evidence to compare, for want of a normalised prior: {', '.join(flat)}."
    elif post.log_evidence is not None:
        method += f" Log evidence: {evidence_text(post)}."
    shown = plots.notable(post, table, TABLE_ROWS).drop(columns="mcse_sd", errors="ignore")
    note = f"{len(shown)} of {len(table):,} rows: small sites, the worst mixed and the largest."
    overview = [_plot("Estimates", plots.estimates, post, table)]
    if post.solution.chains is not None:
        overview.append(_plot("Ranks of the result's chains", plots.ranks, post))
    if check is not None:
        overview.append(_plot("The result over the sampled density", plots.densities, check))
    sections = [
        Section("", answers=answers),
        Section("What was solved exactly, and what was sampled", method, how),
        Section("Estimates", note if len(shown) < len(table) else "", as_text(shown), overview),
    ]
    if check is not None:
        drawn = [
            _plot("Standardised discrepancies", plots.discrepancies, check),
            _plot("Ranks of the cross-check's chains", plots.ranks, check),
        ]
        text = "The result beside NUTS on the untouched model. mean_gap is in posterior sds."
        sections.append(Section("Cross-check", text, check_table(check, 20), drawn))
    if fit is not None:
        drawn = [
            _plot("Predictive band", plots.predictive, fit),
            _plot("Simulated against observed", plots.replicates, fit),
            _plot("Influence", plots.influence, fit),
        ]
        if pd.notna(fit.scores).any():
            drawn.insert(2, _plot("Calibration", plots.calibration, fit))
        text = (
            f"Leave-one-out elpd: {fit.loo.elpd.sum():,.1f} on {len(fit.loo.elpd):,} observations."
        )
        sections.append(Section("Fit to the data", text, plots=drawn))
    return sections


def _graph(fit: GraphFit, check: Check | None, places: Any) -> list[Section]:
    rows, nodes = fit.readings.shape
    if fit.stability is None and nodes <= SMALL_GRAPH and 16 <= rows <= SMALL_DATA / nodes:
        fit = fit.with_stability(splits=10) if isinstance(fit.readings, np.ndarray) else fit
    plots, edges, rounds = graph_plots, fit.edges, len(fit.objective)
    solver = Finding("ok", "Solver", f"Converged at round {rounds}.")
    if not fit.converged:
        solver = Finding("caution", "Solver", f"Stopped at round {rounds} without converging.")
    parts = csgraph.connected_components(fit.laplacian, directed=False)[0]
    settings = {"α": fit.alpha, "β": fit.beta, "noise sd": fit.noise_scale}
    given = "".join(f", {name} = {value:.4g}" for name, value in settings.items() if value)
    text = (
        f"{len(fit.nodes):,} nodes and {len(edges):,} edges in {parts:,} connected "
        f"part{'s' * (parts > 1)}, learned by {fit.origin.model.__name__}{given}. An edge "
        "says that two signals are alike, and not that one drives the other."
    )
    drawn = [
        _plot("Network", plots.network, fit, places),
        _plot("Weight matrix", plots.weights, fit),
        _plot("Edge uncertainty" if "stability" in edges else "Heaviest edges", plots.edges, fit),
        _plot("Objective by round", plots.objective, fit),
        _plot("Raw against denoised", plots.denoising, fit),
    ]
    if len(fit.nodes) <= plots.MAX_SPECTRUM:
        drawn.append(_plot("Spectrum", plots.spectrum, fit))
    heaviest = edges[:TABLE_ROWS].set_axis(range(1, min(len(edges), TABLE_ROWS) + 1))
    sections = [
        Section("", answers=_answers([cross_check_finding(check), solver], graph_findings(fit))),
        Section("The graph", text, plots=drawn),
        Section("Edges", f"The heaviest {len(heaviest)} of {len(edges):,}.", as_text(heaviest)),
    ]
    if check is not None:
        gaps = "mean_gap" in check.table
        drawn = (
            [_plot("Standardised discrepancies", posterior_plots.discrepancies, check)]
            if gaps
            else []
        )
        text = "What the check measured, against the NumPyro model's own density."
        sections.append(Section("Cross-check", text, check_table(check, 20), drawn))
    return sections


def _comparison(models: Mapping[str, Posterior], check: bool | None) -> tuple[str, list[Section]]:
    table = compare(models)
    best, second = table.index[:2]
    gap, error = -table["elpd_diff"].iloc[1], table["dse"].iloc[1]
    headline = (
        f"“{best}” predicts best"
        if gap > max(4, 2 * error)
        else f"“{best}” and “{second}” predict about equally well"
    )
    text = (
        "Models are ranked by elpd, the log density of each observation when it is left out. The "
        "evidence also depends on how wide the priors are, and is left out for a prior that is not "
        "normalised. The best of several can still misfit: see each model's verdicts below."
    )
    drawn = [_plot("Predictive accuracy", posterior_plots.comparison, table)]
    shown = table.round({"weight": 3}).drop(columns=["log_evidence_error", "log_bayes_factor"])
    sections = [Section("", text, as_text(shown), drawn)]
    for name in table.index:
        post = models[name]
        answers, _ = _judge(post, _checked(post, check), post.summary())
        sections.append(Section(f"{name}: {_headline(answers).lower()}", answers=answers))
    return headline, sections
