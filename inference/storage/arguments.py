"""A model's arguments, as one entry for each array or setting among them."""

from collections.abc import Callable, Mapping
from typing import Any

from scipy import sparse

from ppl_models.frames import is_xarray
from ppl_models.sparse import SparseDesign

from ..model.arguments import Argument, cleaned
from ..model.batches import Batches
from ..model.call import Call
from ..model.containers import Attribute, Coordinate, Key, label, opened, path
from ..model.named_axes import Axes
from .values import tagged

_NO_ARRAYS_CHECKSUM = (-1, -1)
_NEEDED = ("steps", "containers", "value")  # labels and attributes may be absent; these may not


def arguments_content(batches: Batches) -> dict[str, Any]:
    call = batches.first
    entries = [_entry(key, a, key in batches.row_keys) for key, a in call.arguments.items()]
    return {"parameters": list(call.names), "positional": call.positional, "entries": entries}


def _entry(key: Key, argument: Argument, per_row: bool) -> dict[str, Any]:
    name, *steps = path(key)
    entry = {
        "parameter": name,
        "steps": list(map(_step_content, steps)),
        "containers": list(argument.within),
        "value": argument.value,
        "per_row": per_row,
        "columns": argument.columns,
        "index": argument.index,
        "jax": argument.in_jax,
        "changed_since_fit": not argument.unchanged(),
    }
    if axes := argument.axes:
        entry["axes"] = {"dims": axes.dims, "labels": axes.labels, "name": axes.name}
        entry["axes"] |= {"attrs": axes.attrs, "model_reads_xarray": axes.kept}
    return entry


def _step_content(step: Any) -> dict[str, Any]:
    if type(step) is Attribute:
        return {"field": step.name}
    return {"coordinate": step.name} if type(step) is Coordinate else {"key": step}


def batches_from(content: Mapping[str, Any], model: Callable[..., Any]) -> Batches:
    arguments = {_key(entry): _argument(entry) for entry in content["entries"]}
    call = Call(model, tuple(content["parameters"]), content["positional"], arguments)
    return Batches(call, tuple(_key(entry) for entry in content["entries"] if entry["per_row"]))


def _key(entry: Mapping[str, Any]) -> Key:
    steps = tuple(map(_step, entry["steps"]))
    return (entry["parameter"], *steps) if steps else entry["parameter"]


def _step(content: Mapping[str, Any]) -> Any:
    if "field" in content:
        return Attribute(content["field"])
    return Coordinate(content["coordinate"]) if "coordinate" in content else content["key"]


def _argument(entry: Mapping[str, Any]) -> Argument:
    value, axes = entry["value"], entry.get("axes")
    if axes:
        kept = axes["model_reads_xarray"]
        axes = Axes(axes["dims"], axes["labels"], axes["name"], axes["attrs"], kept)
    return Argument(
        SparseDesign(value) if sparse.issparse(value) else value,
        entry["columns"],
        entry["index"],
        entry["jax"],
        _NO_ARRAYS_CHECKSUM if entry["changed_since_fit"] else None,
        tuple(entry["containers"]),
        axes,
    )


def parameters_with(metadata: Mapping[str, Any], *tags: str) -> list[str]:
    """The parameters whose arguments were stored with one of these tags in them."""
    entries = [e for e in metadata["entries"] if any(tagged([e[k] for k in _NEEDED], *tags))]
    return list(dict.fromkeys(entry["parameter"] for entry in entries))


def supply(content: dict[str, Any], metadata: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Put into `content` the user's own classes and objects, from the arguments given again.

    The stored arrays stay, so the arguments may come with any rows.
    """
    for entry, node in zip(content["entries"], metadata["entries"], strict=True):
        if entry["parameter"] not in given:
            continue
        value, steps, containers = given[entry["parameter"]], entry["steps"], entry["containers"]
        needs_value = any(tagged(node["value"], "absent", "record"))
        for depth, step in enumerate(map(_step, steps)):
            if is_xarray(value):  # all inside it is stored
                break
            container, inside = opened(value) or (None, {})
            # A key that the file cannot hold is known by how it prints.
            matches = [step] if step in inside else [s for s in inside if repr(s) == repr(step)]
            if not matches:
                raise ValueError(
                    f"arguments= lacks {label(_key(entry))}. Pass {entry['parameter']} in the "
                    "form that it had in the fit."
                )
            steps[depth], value = _step_content(matches[0]), inside[matches[0]]
            if depth < len(containers):
                containers[depth] = container
        if needs_value:
            key = _key(entry)
            entry["value"] = cleaned(key, value, keep_labels=True)[key].value
