"""Read a model without fitting it."""

from collections.abc import Callable
from typing import Any

from ..model.prepare import prepare
from ..model.structure import Structure, read


def analyze(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Structure:
    """Say which sites of `model(*args, **kwargs)` have a closed form, without fitting it."""
    return read(prepare(model, args, kwargs)).structure
