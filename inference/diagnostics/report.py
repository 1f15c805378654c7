"""One self-contained HTML page about a result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from ..model.replay import present, size_of
from ..posteriors.fitted import Fitted
from . import fit_plots, posterior_plots
from .check import Check, check_table
from .compare import compare
from .criticism import (
    Criticism,
    Finding,
    cross_check_finding,
    fit_findings,
    sampler_findings,
)
from .figures import Figure, to_svg
from .priors import unnormalised_sites
from .summary import evidence_text, summary
from .tables import as_text

TABLE_ROWS = 60  # about two screens
CHECK_ROWS = 20  # the worst of a cross-check
CLEAR_GAP = 4  # in elpd; the standard error of a smaller difference is not reliable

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


def answers_from(computation: Iterable[Finding], fit: Iterable[Finding]) -> list[Answer]:
    answers = []
    for question, words, found in [
        ("Was the computation right?", _COMPUTATION, list(computation)),
        ("Does the model fit the data?", _FIT, list(fit)),
    ]:
        status = max((finding.status for finding in found), key=list(words).index)
        answers.append(Answer(question, status, words[status], found))
    return answers


def headline_of(answers: Sequence[Answer]) -> str:
    return ", ".join(answer.words for answer in answers).capitalize()


def plot(title: str, draw: Callable[..., Figure], *args: Any) -> Plot:
    return Plot(title, to_svg(draw(*args)), " ".join((draw.__doc__ or "").split()))


def _judge(
    post: Fitted, check: Check | None, table: pd.DataFrame
) -> tuple[list[Answer], Criticism | None]:
    fit, why = None, "the posterior no longer holds its rows. Report a cross_check that has them"
    if post.has_rows or (check is not None and check.call is not None):
        fit, why = Criticism.of(check or post), "the model has no observations"
        if not any(present(fit.call, site).any() for site in fit.call.named("observed")):
            fit = None
    found = fit_findings(fit) if fit else [Finding("unknown", "Data", f"Not tested: {why}.")]
    return answers_from([cross_check_finding(check), *sampler_findings(post, table)], found), fit


def _how(post: Fitted, site: str) -> str:
    """Whether a site was solved exactly or sampled, and why."""
    if post.structure is None:
        return "sampled"
    how = "exact" if site in post.structure.exact_sites else "sampled"
    return f"{how}: {why}" if (why := post.structure.reasons.get(site)) else how


def posterior_sections(post: Fitted, check: Check | None) -> list[Section]:
    plots, table = posterior_plots, summary(post)
    answers, fit = _judge(post, check, table)
    method, sites = f"Method: {post.method}.", {}
    for site in post.solution.latent:
        sites[site] = size_of(post.layout, [site]), _how(post, site)
    how = pd.DataFrame.from_dict(sites, orient="index", columns=["entries", "how"])[:TABLE_ROWS]
    if post.log_evidence is not None and (flat := unnormalised_sites(post)):
        method += f" No evidence to compare, for want of a normalised prior: {', '.join(flat)}."
    elif post.log_evidence is not None:
        method += f" Log evidence: {evidence_text(post)}."
    shown = plots.notable(post, table, TABLE_ROWS).drop(columns="mcse_sd", errors="ignore")
    note = f"{len(shown)} of {len(table):,} rows: small sites, the worst mixed and the largest."
    overview = [plot("Estimates", plots.estimates, post, table)]
    if post.solution.chains is not None:
        overview.append(plot("Ranks of the result's chains", plots.ranks, post))
    if check is not None:
        overview.append(plot("The result over the sampled density", plots.densities, check))
    sections = [
        Section("", answers=answers),
        Section("What was solved exactly, and what was sampled", method, how),
        Section("Estimates", note if len(shown) < len(table) else "", as_text(shown), overview),
    ]
    if check is not None:
        drawn = [
            plot("Standardised discrepancies", plots.discrepancies, check),
            plot("Ranks of the cross-check's chains", plots.ranks, check),
        ]
        text = "The result beside NUTS on the untouched model. mean_gap is in posterior sds."
        sections.append(Section("Cross-check", text, check_table(check, CHECK_ROWS), drawn))
    if fit is not None:
        drawn = [
            plot("Predicted against observed shares", fit_plots.reliability, fit)
            if fit.is_binary
            else plot("Predictive band", fit_plots.predictive, fit),
            plot("Simulated against observed", fit_plots.replicates, fit),
            plot("Influence", fit_plots.influence, fit),
        ]
        if pd.notna(fit.scores).any():
            drawn.insert(2, plot("Calibration", fit_plots.calibration, fit))
        text = (
            f"Leave-one-out elpd: {fit.loo.elpd.sum():,.1f} on {len(fit.loo.elpd):,} observations."
        )
        sections.append(Section("Fit to the data", text, plots=drawn))
    return sections


def comparison_sections(
    models: Mapping[str, Fitted], check: Callable[[Fitted], Check | None]
) -> tuple[str, list[Section]]:
    table = compare(models)
    best, second = table.index[:2]
    gap, error = -table["elpd_diff"].iloc[1], table["dse"].iloc[1]
    headline = (
        f"“{best}” predicts best"
        if gap > max(CLEAR_GAP, 2 * error)
        else f"“{best}” and “{second}” predict about equally well"
    )
    text = (
        "Models are ranked by elpd, the log density of each observation when it is left out. The "
        "evidence also depends on how wide the priors are, and is left out for a prior that is not "
        "normalised. The best of several can still misfit: see each model's verdicts below."
    )
    drawn = [plot("Predictive accuracy", posterior_plots.comparison, table)]
    shown = table.round({"weight": 3}).drop(columns=["log_evidence_error", "log_bayes_factor"])
    sections = [Section("", text, as_text(shown), drawn)]
    for name in table.index:
        post = models[name]
        answers, _ = _judge(post, check(post), summary(post))
        sections.append(Section(f"{name}: {headline_of(answers).lower()}", answers=answers))
    return headline, sections
