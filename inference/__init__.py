"""Exact inference for NumPyro models, graph learning, and the checks on both."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.analyze import analyze
    from .api.cross_check import cross_check
    from .api.exact import exact
    from .api.fit import fit
    from .api.graph_fit import GraphFit
    from .api.learn_graph import learn_graph
    from .api.marginalize import marginalize, recover
    from .api.nuts import nuts
    from .api.posterior import Posterior
    from .api.report import report
    from .diagnostics.check import Check
    from .diagnostics.compare import compare
    from .errors import ImproperPosteriorError, NotConjugateError
    from .model.structure import Structure
    from .posteriors.prediction import Prediction

# Names load on first use, so that importing the package does not import pandas or ArviZ.
_MODULES = {
    "Check": "diagnostics.check",
    "GraphFit": "api.graph_fit",
    "ImproperPosteriorError": "errors",
    "NotConjugateError": "errors",
    "Posterior": "api.posterior",
    "Prediction": "posteriors.prediction",
    "Structure": "model.structure",
    "analyze": "api.analyze",
    "compare": "diagnostics.compare",
    "cross_check": "api.cross_check",
    "exact": "api.exact",
    "fit": "api.fit",
    "learn_graph": "api.learn_graph",
    "marginalize": "api.marginalize",
    "nuts": "api.nuts",
    "recover": "api.marginalize",
    "report": "api.report",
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
