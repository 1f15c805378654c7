"""Read a model without fitting it."""

from collections.abc import Callable
from typing import Any

from ..model.prepare import prepare
from ..model.structure import Structure, read
from ..samplers.approximate.scope import predicted


def analyze(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Structure:
    """Say which sites of `model(*args, **kwargs)` have a closed form, without fitting it."""
    analysis = read(prepare(model, args, kwargs))
    return (predicted(analysis) or analysis).structure
