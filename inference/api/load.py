"""Open a stored result, from a file or from a pickle."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import ModelChangedError
from ..storage import archive
from ..storage.archive import FilePath, Stored
from ..storage.arguments import parameters_with, supply
from ..storage.format_2 import upgraded
from ..storage.graph import graph_from
from ..storage.models import require_built_in, require_fitted_model
from ..storage.outline import recorded_posterior
from ..storage.posterior import Content, posterior_from
from ..storage.values import decode, tagged
from .graph_fit import GraphFit
from .graph_posterior import GraphPosterior
from .posterior import Posterior
from .without_model import PosteriorWithoutModel

_POSTERIORS = {kind.stored_as: kind for kind in (Posterior, GraphPosterior)}
_MASKS = ("allowed", "forbidden")
# How the readers fail on metadata that passed its checksum, and yet is not what `save` writes.
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


def load(
    path: FilePath,
    model: Callable[..., Any] | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
) -> Any:
    """The `Posterior` or `GraphFit` that `save` wrote. No code is run from the file.

    Args:
        model: the fitted model, unless it is built in. Without it, the posterior gives its means,
            summary and draws, and nothing that would run the model.
        arguments: by parameter name, those of the fit that hold a function or an object of your
            own class. Only these objects are taken from them, and the stored arrays stay.

    Raises:
        ValueError: if the file is damaged, foreign or newer, or the model is not the fitted one.
    """
    stored, given = archive.read(path), dict(arguments or {})
    metadata = stored.metadata
    if model is not None and not callable(model):
        raise TypeError(f"model= is a {type(model).__name__}. Give the model function itself.")
    has_model = not any(tagged(metadata.get("model"), "absent")) or metadata.get("kind") == "graph"
    if not has_model and model is None:
        if given:
            raise ValueError("arguments= is of use only with the model. Pass model= too.")
        return _read(path, lambda: _without_model(stored))

    content = _read(path, lambda: decode(metadata, stored))
    stand_ins = _read(path, lambda: _parameters_with(metadata, "record", "record type"))
    if absent := _read(path, lambda: _parameters_with(metadata, "absent")):
        _require_given(absent, given, path, has_model)
    if unwanted := given.keys() - {*absent, *stand_ins}:
        raise ValueError(f"{path} holds all of {min(unwanted)!r}. Leave it out of arguments=.")
    if given:
        supply(content["arguments"], metadata["arguments"], given)
    if has_model:
        if model is not None:
            _require_built_in(model, content)
        content["fingerprint"] = None  # `save` has checked what it stored of the model
        return _read(path, lambda: from_content(content))

    content["model"] = {"built_in": False, "function": model}
    post = _read(path, lambda: from_content(content))
    _require_match(post, content, path, [name for name in stand_ins if name not in given])
    return post


def restore(metadata: Content, arrays: Mapping[str, np.ndarray], objects: list[Any]) -> Any:
    """What a pickle calls, as `ppl_inference.restore`. That name is part of the format."""
    archive.require_known_format(metadata, "this pickle")
    stored = Stored(metadata, arrays, objects)
    if "outline" in metadata:  # it was loaded without its model, and then pickled
        return _without_model(stored)
    return from_content(decode(metadata, stored))


restore.__module__ = "ppl_inference"


def from_content(content: Content) -> Posterior | GraphFit:
    content = upgraded(content)
    if content["kind"] == "graph":
        return GraphFit(**graph_from(content))
    return _POSTERIORS[content["kind"]](**posterior_from(content))


def _without_model(stored: Stored) -> Posterior:
    # The arguments are left unread, so the libraries of their frames need not be installed.
    content = decode({k: x for k, x in stored.metadata.items() if k != "arguments"}, stored)
    return PosteriorWithoutModel(**recorded_posterior(content), source=stored)


def _read(path: FilePath, reader: Callable[[], Any]) -> Any:
    try:
        return reader()
    except _MALFORMED as error:
        raise archive.damaged(path, error) from error


def _parameters_with(metadata: Content, *tags: str) -> list[str]:
    return parameters_with(metadata["arguments"], *tags) if "arguments" in metadata else []


def _require_given(
    absent: list[str], given: Mapping[str, Any], path: FilePath, has_model: bool
) -> None:
    if missing := [name for name in absent if name not in given]:
        wanted = ", ".join(f"{name!r}: ..." for name in missing)
        raise ValueError(
            f"{path} could not hold all of {' and '.join(missing)}, since a file holds no function "
            f"and no object of your own class. Pass arguments={{{wanted}}} as in the fit"
            + ("." if has_model else ", or leave model= out to read the summary and the draws.")
        )


def _require_built_in(model: Callable[..., Any], content: Content) -> None:
    stored = content["model"]
    if content["kind"] == GraphPosterior.stored_as:
        # The fit merged these two into one mask by position, which is stored in their place.
        masks = {k: x for k, x in getattr(model, "keywords", {}).items() if k in _MASKS}
        stored = stored | {"keywords": stored["keywords"] | masks}
    require_built_in(model, stored, all_bound=content["kind"] == Posterior.stored_as)


def _require_match(post: Posterior, content: Content, path: FilePath, stand_ins: list[str]) -> None:
    call = post.layout
    call.require_unchanged()
    try:
        require_fitted_model(call, content["fingerprint"])
    except ModelChangedError as error:
        message = f"model= is not the model that {path} was fitted with: {error}"
        if stand_ins:
            wanted = ", ".join(f"{name!r}: ..." for name in stand_ins)
            message += (
                " Or else the model needs more of your own class than the fields that the file "
                f"holds: then pass arguments={{{wanted}}} as in the fit."
            )
        raise ModelChangedError(message) from error
