"""Exact inference for NumPyro models, graph learning, and the checks on both."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends.exact import exact
    from .backends.fit import fit
    from .backends.learn_graph import learn_graph
    from .backends.marginalize import marginalize, recover
    from .backends.nuts import nuts
    from .diagnostics.compare import compare
    from .diagnostics.cross_check import cross_check
    from .diagnostics.report import report
    from .diagnostics.verdict import Check
    from .errors import ImproperPosteriorError, NotConjugateError
    from .reading.structure import Structure, analyze
    from .results.graph_fit import GraphFit
    from .results.posterior import Posterior
    from .results.prediction import Prediction

# Names load on first use, so that importing the package does not import pandas or ArviZ.
_MODULES = {
    "Check": "diagnostics.verdict",
    "GraphFit": "results.graph_fit",
    "ImproperPosteriorError": "errors",
    "NotConjugateError": "errors",
    "Posterior": "results.posterior",
    "Prediction": "results.prediction",
    "Structure": "reading.structure",
    "analyze": "reading.structure",
    "compare": "diagnostics.compare",
    "cross_check": "diagnostics.cross_check",
    "exact": "backends.exact",
    "fit": "backends.fit",
    "learn_graph": "backends.learn_graph",
    "marginalize": "backends.marginalize",
    "nuts": "backends.nuts",
    "recover": "backends.marginalize",
    "report": "diagnostics.report",
}

__all__ = [
    "Check",
    "GraphFit",
    "ImproperPosteriorError",
    "NotConjugateError",
    "Posterior",
    "Prediction",
    "Structure",
    "analyze",
    "compare",
    "cross_check",
    "exact",
    "fit",
    "learn_graph",
    "marginalize",
    "nuts",
    "recover",
    "report",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
