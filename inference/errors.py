"""The package's own exceptions, its one way to warn, and its check of a count."""

import inspect
import warnings
from numbers import Integral

# Decorators from the last two put their own frames between those of the package.
_NOT_THE_USER = {__name__.partition(".")[0], "functools", "contextlib"}


class NotConjugateError(ValueError):
    """The model has no closed-form posterior."""


class MisreadError(NotConjugateError):
    """What was read from a model is not NumPyro's density of it."""


class ModelChangedError(ValueError):
    """A result's model no longer computes what it did when it was fitted."""


class ImproperPosteriorError(ValueError):
    """Neither the prior nor the data determine some direction of the latent sites."""


def require_counts(**counts: int) -> None:
    """Refuse any of these arguments that is not a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} is {count!r}. Give a positive integer.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line: the first on the stack that lies outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
