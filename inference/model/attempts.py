"""Try a model on made-up data, which it is free to refuse."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..errors import ModelChangedError

T = TypeVar("T")

# How a model, NumPy, JAX or a frame library complains of data that do not suit it.
MODEL_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    AssertionError,
    ArithmeticError,
    RuntimeError,
)


def attempt(probe: Callable[[], T]) -> T | None:
    """The result of a run on made-up data, or None if the model does not take such data."""
    try:
        with np.errstate(all="ignore"):
            return probe()
    except ModelChangedError:
        raise
    except MODEL_ERRORS + _polars_errors():
        return None


def _polars_errors() -> tuple[type[Exception], ...]:
    """Those of Polars derive from no built-in kind. A model that can raise one has imported it."""
    errors = sys.modules.get("polars.exceptions")
    return (errors.PolarsError,) if errors else ()
