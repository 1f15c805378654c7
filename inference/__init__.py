"""Exact inference for NumPyro models, graph learning, and the checks on both."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .storage.format_1 import OldNames

if TYPE_CHECKING:
    from .api.analyze import analyze
    from .api.cross_check import cross_check
    from .api.exact import exact
    from .api.fit import fit
    from .api.graph_fit import GraphFit
    from .api.learn_graph import learn_graph
    from .api.load import load
    from .api.marginalize import marginalize, recover
    from .api.nuts import nuts
    from .api.posterior import Posterior
    from .api.report import report
    from .diagnostics.check import Check
    from .diagnostics.compare import compare
    from .errors import ImproperPosteriorError, NotConjugateError
    from .model.structure import Structure
    from .posteriors.prediction import Prediction

sys.meta_path.insert(0, OldNames())  # for the modules that pickles of the first release name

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
    "load": "api.load",
    "marginalize": "api.marginalize",
    "nuts": "api.nuts",
    "recover": "api.marginalize",
    "report": "api.report",
    "restore": "api.load",  # not public, but pickles name it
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
    "load",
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
