"""Try a model on made-up data, which it is free to refuse."""

import traceback
import warnings
from collections.abc import Callable

import numpy as np

from ..errors import ModelChangedError
from ..tracing.program import user_line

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


def attempt[T](probe: Callable[[], T]) -> T | None:
    """The result of a run on made-up data, or None if the model does not take such data."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return probe()
    except ModelChangedError:
        raise
    except Exception as error:
        if isinstance(error, MODEL_ERRORS) or _raised_by_the_users_code(error):
            return None
        raise


def _raised_by_the_users_code(error: Exception) -> bool:
    """A model, its type checker or its frame library may refuse with an exception of any class."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return not isinstance(error, MemoryError) and bool(user_line(lines))
