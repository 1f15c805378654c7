"""Open what the first release pickled, by converting it to the content of format 2.

Those pickles name that release's modules and classes. `OldNames` answers for them with plain
holders, so nothing else in the package has to keep a name or a field for their sake. The package
imports this file at once, and so it imports the rest only when an old pickle is opened.
"""

import pkgutil
from collections import namedtuple
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Content = dict[str, Any]

_RENAMED = {"prior_scale": "relative_prior_scale", "prior_precision": "relative_prior_precision"}


class _Fields:
    """Holds whatever attributes the pickle sets."""


class _Converted:
    """Turns into today's object when the pickle sets its attributes.

    A pickle keeps the object that it first made, so that object has to change its class.
    """

    convert: Any

    def __setstate__(self, state: Content) -> None:
        new = self.convert(state)
        vars(self).update(vars(new))
        self.__class__ = type(new)


def _converted_by(function: Any) -> type:
    return type("Converted", (_Converted,), {"convert": staticmethod(function)})


def _today(name: str) -> Any:
    """A name from the layer above, which builds the public results."""
    return pkgutil.resolve_name(f"ppl_inference{name}")


def _posterior(
    version: int,
    kind: str,
    solution: Any,
    batches: Any,
    method: str,
    structure: Any,
    has_rows: bool,
) -> Any:
    content = {
        "kind": kind,
        "method": method,
        "structure": structure and vars(structure),
        "fingerprint": None,
        "has_all_rows": has_rows,
        **_model_and_arguments(*batches),
    }
    if isinstance(solution, _Fields):
        content["sampled"] = _draws(**vars(solution))
    else:
        content["closed_form"] = _closed_form(solution)
    return _today(".api.load:from_content")(content)


def _draws(chains: Any, **rest: Any) -> Content:
    found = {"draws": chains.draws, "sample_stats": chains.stats, "pareto_k": chains.pareto_k}
    return found | {key: rest.get(key) for key in ("log_evidence", "log_evidence_error")}


def _closed_form(old: Any) -> Content:
    """The prior stays that of the first rows, as it did in that release."""
    noise = old.noise and {
        "site": old.noise.name,
        "shape": old.noise.shape,
        "is_precision": old.noise.sign < 0,
        "concentration": old.noise.a,
        "rate": old.noise.b,
        "log_norm": old.noise.c,
    }
    prior, data = (
        {"blocks": [p._asdict() for p in x.pieces], "log_norm": x.log_norm, "counts": x.counts}
        for x in (old.prior, old.data)
    )
    return {
        "coordinates": [{"site": name, "shape": shape} for name, shape in old.shapes.items()],
        "zero_sum_groups": old.zero_sum,
        "noise": noise,
        "prior": prior,
        "data": data,
        "data_sites": old.data_sites,
        "empirical_prior_sites": None,
        "takes_more_rows": True,
    }


def _model_and_arguments(call: Any, row_keys: Sequence[Any]) -> Content:
    from ppl_models.frames import is_xarray

    from ..model.arguments import Argument, by_name, cleaned
    from ..model.batches import Batches
    from ..model.call import Call
    from ..model.containers import DICT, path
    from .arguments import arguments_content
    from .models import model_content

    model, given = model_content(call.model), dict(call.arguments)
    if model["built_in"] and model["name"] == "linear_regression":
        bound = model["keywords"].get("noise_scale")
        if (given["noise_scale"].value if "noise_scale" in given else bound) is None:
            # With unknown noise, its prior counted in noise sds.
            model["keywords"], given = _renamed(model["keywords"]), _renamed(given)

    arguments: dict[Any, Argument] = {}
    keys = [key for key in row_keys if key in given]
    for key, old in given.items():
        # That release opened a dict by one level, and took every other container whole.
        name, *steps = path(key)
        inside = by_name((), (), {name: {steps[0]: old.value} if steps else old.value})
        if is_xarray(old.value):  # the model got it as it was
            arguments |= cleaned(key, old.value, (DICT,) * len(steps), keep_labels=True)
            continue
        if list(inside) == [key]:
            labels = old.columns, old.index, old.in_jax, old.checksum
            arguments[key] = Argument(old.value, *labels, within=(DICT,) * len(steps))
            continue
        for inner, (value, within) in inside.items():
            arguments |= cleaned(inner, value, within, keep_labels=True)
    whole = Call(call.model, call.names, call.positional, arguments)
    # Rows inside a container or in xarray were not listed, so then the model has to show them.
    listed = arguments.keys() == given.keys() and not any(a.axes for a in arguments.values())
    batches = Batches(whole, tuple(keys) if listed else None)
    return {"model": model, "arguments": arguments_content(batches)}


def _renamed(arguments: Content) -> Content:
    return {_RENAMED.get(key, key): value for key, value in arguments.items()}


def _graph(state: Content) -> Any:
    from .models import model_content

    origin, mode = state["origin"], None
    if (factors := origin.factors) is not None:
        mode = {"edges": vars(factors.graph), "readings": vars(factors.field)}
        mode |= {"scale": factors.scale, "sites": factors.sites}
    model = model_content(origin.model) | {"keywords": origin.settings}
    content = {"kind": "graph", "model": model, "centred_rows": vars(origin.data), "mode": mode}
    return _today(".api.load:from_content")(state | content)


def _structure(state: Content) -> Any:
    from .posterior import structure_from

    return structure_from(state)


def _check(state: Content) -> Any:
    chains = call = None
    if state["call"] is not None and state["chains"] is not None:
        solution = _Fields()
        vars(solution)["chains"] = state["chains"]
        draws = _posterior(1, "posterior", solution, (state["call"], ()), "nuts", None, True)
        chains, call = draws.solution.chains, draws.layout
    plain = {key: state[key] for key in ("verdict", "reason", "table", "result")}
    return _today(":Check")(**plain, chains=chains, call=call)


def _holder(fields: str) -> type:
    return namedtuple("Holder", fields)


_OLD_MODULES: dict[str, Content] = {
    "backends": {},
    "backends.graph_posterior": {"GraphPosterior": "graph posterior"},
    "reading": {},
    "reading.arguments": {"Argument": _Fields},
    "reading.batches": {"Batches": _holder("first row_keys")},
    "reading.call": {"Call": _holder("model names positional arguments")},
    "reading.design": {"Piece": _holder("matrix keys group")},
    "reading.linear": {"Stack": _holder("pieces log_norm counts rows")},
    "reading.structure": {"Structure": _converted_by(_structure)},
    "results": {},
    "results.conjugate": {
        "Conjugate": _holder("call shapes zero_sum noise prior data data_sites"),
        "NoisePrior": _holder("name shape sign a b c"),
    },
    "results.graph_fit": {"GraphFit": _converted_by(_graph), "Origin": _Fields},
    "results.posterior": {"Posterior": "posterior", "restore": _posterior},
    "results.sampled": {"Sampled": _Fields},
    "results.solution": {"Chains": _Fields, "LeaveOneOut": _Fields},
    # These modules still exist. While they have the name, their own class serves as the holder.
    "diagnostics.verdict": {"Check": _converted_by(_check)},
    "graphs.alternation": {"Learned": _Fields},
    "graphs.field": {"Field": _Fields},
    "graphs.selection": {"FactorFit": _Fields},
    "graphs.summary": {"Centred": _Fields},
}
_OLD_NAMES = {f"ppl_inference.{module}": names for module, names in _OLD_MODULES.items()}


class OldNames:
    """An import hook that answers for the modules above, and for no other."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _OLD_NAMES:
            return None
        found = PathFinder.find_spec(name, path)
        if found is None or found.origin is None:  # the latter is a folder that was left behind
            return ModuleSpec(name, _Loader(name, ""), is_package=True)
        if type(found.loader) is SourceFileLoader:
            found.loader = _Loader(name, found.origin)
        return found


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        for name, holder in _OLD_NAMES[self.name].items():
            vars(module).setdefault(name, holder)
