"""How a result names its model, and whether a model given to `load` is that one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import ppl_models
from ppl_models.default_prior import Parameters

from ..errors import ImproperPosteriorError, ModelChangedError
from ..model.call import Call
from ..model.density import Point
from ..model.fingerprint import reopen, watch
from ..model.replay import size_of
from ..model.watch import Watch
from ..posteriors.fitted import Fitted
from .common_mode_model import common_mode_graph
from .values import encode

Model = Callable[..., Any]

# The further points are the most extreme on each side among some draws, about 1% into each tail.
_CANDIDATES, _EACH_SIDE = 200, 2
_DRAWN_VALUES = 10**6  # in all those draws, so that a large model is saved as quickly

# The names are part of the format. A model that is renamed keeps its old name here.
BUILT_IN: dict[str, Model] = {
    "linear_regression": ppl_models.linear_regression,
    "graph_factor_analysis": ppl_models.graph_factor_analysis,
    "smooth_signals": ppl_models.smooth_signals,
    "log_degree": ppl_models.log_degree,
    "common_mode_graph": common_mode_graph,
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


def fingerprint_content(post: Fitted, *, for_file: bool) -> dict[str, Any] | None:
    """What the model computed when it was fitted.

    A file may be loaded with any model, so it is also held to further points, and gets a
    fingerprint even if it came from format 1, which had none.
    """
    call = post.layout
    if call.watch.fingerprint is None and for_file:
        # A partial is watched even if the model inside it need not be.
        call = replace(call, model=partial(call.model), watch=Watch())
        watch(call, {site: draws[0] for site, draws in post.solution.sample(1, 0).items()})
    if (found := call.watch.fingerprint) is None:
        return None
    further = []
    if for_file:
        call.watch.verify(call.model)
        further = found.at(_outlying_draws(post), call.watch.as_fitted(call.model))
    # Named tuples of the package's own become plain fields, so that no pickle names their class.
    priors = found.priors and {name: x._asdict() for name, x in found.priors.items()}
    return {
        "point": dict(found.point),
        "empirical_priors": priors,
        "sites": dict(found.digests),
        "settings": dict(found.settings),
        "further": [{"point": dict(f.point), "sites": dict(f.digests)} for f in further],
    }


def _outlying_draws(post: Fitted) -> list[Point]:
    """Draws far out in the posterior, where a model that agrees at its centre may still differ."""
    size = size_of(post.layout, post.solution.latent)
    count = int(np.clip(_DRAWN_VALUES // max(size, 1), 1, _CANDIDATES))
    try:
        draws = post.solution.sample(count, 0)
    except ImproperPosteriorError:  # the start of a stream has no draws
        return []
    flat = np.hstack([x.reshape(count, -1) for x in draws.values()])
    with np.errstate(all="ignore"):
        scores = np.nan_to_num((flat - flat.mean(0)) / flat.std(0))
    ends = np.argsort(scores.min(1))[:_EACH_SIDE], np.argsort(-scores.max(1))[:_EACH_SIDE]
    return [{site: x[n] for site, x in draws.items()} for n in np.union1d(*ends)]


def require_fitted_model(call: Call, content: Mapping[str, Any]) -> None:
    """Raise `ModelChangedError` unless the call's model passes every point of a file's check."""
    call.watch.verify(call.model)
    for other in content["further"]:
        elsewhere = replace(call.watch.fingerprint, point=other["point"], digests=other["sites"])
        elsewhere.require_same_density(call.model)


def hold_to_fingerprint(call: Call, content: Mapping[str, Any]) -> None:
    """Have the model compared with the fitted one before it is next run."""
    priors = content["empirical_priors"]
    priors = priors and {name: Parameters(**fields) for name, fields in priors.items()}
    stored = {"point": content["point"], "digests": content["sites"], "priors": priors}
    reopen(call, stored | {"settings": content["settings"]})
