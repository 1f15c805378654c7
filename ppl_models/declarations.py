"""What a model or a distribution can declare about itself, for the backends to rely on.

The backends know no model by name. A declaration binds only the very function or class that makes
it: a subclass may have another density, and a wrapper may do more than the model inside it.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeGuard
from weakref import WeakSet

import numpy as np
from numpyro.primitives import Messenger

# The code here is a library's even in an editable install, so it holds none of a user's settings.
LIBRARY_FOLDER = str(Path(__file__).parent)

# Not an attribute of the model, because `functools.wraps` would copy that to a wrapper.
_SELF_CONTAINED: WeakSet[Callable[..., Any]] = WeakSet()


def self_contained[Model: Callable[..., Any]](model: Model) -> Model:
    """Declare three things of a model function, which spare the backends some checks.

    It reads nothing but its arguments. It reads each table as one array of numbers. It uses none
    of its data as an index.
    """
    _SELF_CONTAINED.add(model)
    return model


def is_self_contained(model: Any) -> bool:
    """Whether this very function was declared `self_contained`."""
    return any(model is declared for declared in _SELF_CONTAINED)


def takes_arrays(model: Any) -> bool:
    """Whether the arguments go straight to a `self_contained` model.

    `functools.partial` and NumPyro's handlers pass their arguments on unchanged.
    """
    if type(model) is partial:
        return takes_arrays(model.func)
    if isinstance(model, Messenger) and type(model).__call__ is Messenger.__call__:
        return takes_arrays(model.fn)
    return is_self_contained(model)


class DeclaredGaussian(Protocol):
    """A distribution whose class declares that it is Gaussian, by defining these members."""

    loc: Any

    @property
    def zero_sum_components(self) -> np.ndarray | None:
        """The component of each entry of an event, or None if the support is the whole space.

        Components are numbered from 0, and `value − loc` sums to zero on each.
        """

    def gaussian_residuals(self, value: Any) -> tuple[Any, Any, Any, Any]:
        """The arrays (residual, scale, share, extra), of which the residual is affine in `value`.

        The log density is extra − Σ ½ (residual / scale)² − Σ share · log(scale √(2π)), with sums
        over the last axis.
        """


class DeclaredVariancePrior(Protocol):
    """An improper prior on a variance v, with the density v^(−concentration − 1) exp(−rate / v)."""

    concentration: Any
    rate: Any

    def why_not_conjugate(self) -> str:
        """The reason and the remedy to give the user if the site gets no closed form."""


def is_declared_gaussian(distribution: Any) -> TypeGuard[DeclaredGaussian]:
    """Whether the distribution's own class, and not one that it inherits from, says so."""
    return "gaussian_residuals" in vars(type(distribution))


def is_declared_variance_prior(distribution: Any) -> TypeGuard[DeclaredVariancePrior]:
    """Whether the distribution's own class, and not one that it inherits from, says so."""
    return "why_not_conjugate" in vars(type(distribution))
