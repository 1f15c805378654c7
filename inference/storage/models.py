"""How a result names its model, and whether a model given to `load` is that one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import ppl_models
from ppl_models.default_prior import Parameters

from ..errors import ModelChangedError
from ..model.call import Call
from ..model.fingerprint import reopen, watch
from ..model.watch import Watch
from ..posteriors.fitted import Fitted
from .values import encode

Model = Callable[..., Any]

# The names are part of the format. A model that is renamed keeps its old name here.
BUILT_IN: dict[str, Model] = {
    "linear_regression": ppl_models.linear_regression,
    "graph_factor_analysis": ppl_models.graph_factor_analysis,
    "smooth_signals": ppl_models.smooth_signals,
    "log_degree": ppl_models.log_degree,
}


def model_content(model: Model) -> dict[str, Any]:
    """A built-in model by its name and bound arguments. Any other is an object, for a pickle."""
    bound = model if type(model) is partial else None
    function = bound.func if bound else model
    for name, known in BUILT_IN.items():
        if function is known:
            args, keywords = (list(bound.args), dict(bound.keywords)) if bound else ([], {})
            return {"name": name, "built_in": True, "args": args, "keywords": keywords}
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return {"name": name, "built_in": False, "function": model}


def model_from(content: Mapping[str, Any]) -> Model:
    if not content["built_in"]:
        return content["function"]
    function, args, keywords = BUILT_IN[content["name"]], content["args"], content["keywords"]
    return partial(function, *args, **keywords) if args or keywords else function


def require_built_in(given: Model, stored: Mapping[str, Any], *, all_bound: bool) -> None:
    """Refuse another function, or other bound arguments.

    Without `all_bound`, the stored keywords are all the settings, which `given` need not repeat.
    """
    own, name = model_content(given), stored["name"]
    problem = None
    if not own["built_in"] or own["name"] != name:
        problem = f"{own['name']} is another function"
    elif all_bound and not _same(own["args"], stored["args"]):
        problem = "its bound positional arguments differ"
    else:
        keys = own["keywords"].keys() | (stored["keywords"].keys() if all_bound else ())
        for key in sorted(keys):
            if not _same(own["keywords"].get(key), stored["keywords"].get(key)):
                problem = f"its {key} differs"
    if problem:
        raise ModelChangedError(
            f"model= is not the {name} that was fitted: {problem}. Leave model= out, since a "
            "built-in model is stored with its settings."
        )


def _same(first: Any, second: Any) -> bool:
    one, other = (encode({"value": value}, for_pickle=False) for value in (first, second))
    return one.metadata == other.metadata and all(
        np.array_equal(array, other.arrays[name], equal_nan=array.dtype.kind == "f")
        for name, array in one.arrays.items()
    )


def fingerprint_content(post: Fitted, *, required: bool) -> dict[str, Any] | None:
    """What the model computed when it was fitted. Format 1 had none, so one may be made now."""
    call = post.layout
    if call.watch.fingerprint is None and required:
        call = replace(
            call, model=partial(call.model), watch=Watch()
        )  # a partial is always watched
        watch(call, {site: draws[0] for site, draws in post.solution.sample(1, 0).items()})
    if (found := call.watch.fingerprint) is None:
        return None
    # Named tuples of the package's own become plain fields, so that no pickle names their class.
    priors = found.priors and {name: x._asdict() for name, x in found.priors.items()}
    return {
        "point": dict(found.point),
        "empirical_priors": priors,
        "sites": dict(found.digests),
        "settings": dict(found.settings),
    }


def hold_to_fingerprint(call: Call, content: Mapping[str, Any]) -> None:
    """Have the model compared with the fitted one before it is next run."""
    priors = content["empirical_priors"]
    priors = priors and {name: Parameters(**fields) for name, fields in priors.items()}
    stored = {"point": content["point"], "digests": content["sites"], "priors": priors}
    reopen(call, stored | {"settings": content["settings"]})
