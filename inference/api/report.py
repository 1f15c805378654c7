"""One self-contained HTML page about a result."""

from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

from ..diagnostics.check import Check
from ..diagnostics.pages import render
from ..diagnostics.report import comparison_sections, headline_of, posterior_sections
from ..graphs.node_values import aligned_coordinates, aligned_labels
from ..graphs.report import graph_sections
from ..model.replay import size_of
from .cross_check import cross_check
from .graph_fit import GraphFit
from .posterior import Posterior

# Up to these sizes a cross-check takes seconds, and the report runs it unasked.
SMALL_PARAMETERS, SMALL_DATA = 200, 200_000


def report(
    result: Posterior | GraphFit | Check | Mapping[str, Posterior],
    path: str | PathLike[str],
    *,
    title: str | None = None,
    check: bool | None = None,
    coordinates: Any = None,
    labels: Any = None,
) -> Path:
    """Write one HTML file that works offline, and return its path.

    A small posterior is cross-checked first; `check` forces or forbids that, for a graph too.
    `coordinates` places a graph's nodes: an (n, 2) array, or a dict or DataFrame by node.
    `labels` colours them by a category or a number: n values, or a dict or Series by node.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"path {str(path)!r} is a folder; name a file, such as report.html")
    subject = result.result if isinstance(result, Check) else result
    if coordinates is not None and not isinstance(subject, GraphFit):
        raise ValueError("coordinates places the nodes of a graph, and this result is not a graph")
    if labels is not None and not isinstance(subject, GraphFit):
        raise ValueError("labels colours the nodes of a graph, and this result is not a graph")
    if isinstance(subject, Mapping):
        name = "Model comparison"
        headline, sections = comparison_sections(subject, partial(_checked, wanted=check))
    elif isinstance(subject, GraphFit):
        places = None if coordinates is None else aligned_coordinates(subject.nodes, coordinates)
        labels = None if labels is None else aligned_labels(subject.nodes, labels)
        name = "Learned graph"
        sections = graph_sections(subject, _checked(result, check), places, labels)
        headline = headline_of(sections[0].answers)
    elif isinstance(subject, Posterior):
        model = getattr(subject.layout.model, "func", subject.layout.model)
        name = f"Posterior of {getattr(model, '__name__', 'a model')}"
        sections = posterior_sections(subject, _checked(result, check))
        headline = headline_of(sections[0].answers)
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
    """The check to report: the one given, or a new one if it is wanted or would be quick."""
    if isinstance(result, Check):
        return result
    if wanted is None and isinstance(result, Posterior) and result.has_rows:
        call = result.call
        data = sum(prod(argument.shape) for argument in call.arguments.values())
        data = max(data, size_of(call, call.named("observed")))
        wanted = size_of(call, result.solution.latent) <= SMALL_PARAMETERS and data <= SMALL_DATA
    return cross_check(result) if wanted else None
