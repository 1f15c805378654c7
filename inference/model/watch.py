"""Keep a result tied to the model as it was when it was fitted."""

from collections.abc import Callable
from typing import Any, Protocol

from .bindings import Bindings


class Fingerprint(Protocol):
    """What `Watch` needs of the record of a fitted model."""

    def require_match(self, model: Callable[..., Any]) -> None:
        """Raise unless this model is the fitted one."""

    def require_same_density(self, model: Callable[..., Any]) -> None:
        """Raise unless this model says the same of the fitted rows."""


class Watch:
    """Notices that a fitted model has changed. It is shared by all calls made from the fitted one.

    Each use of a result calls `doubt`, which costs nothing. Only if the model is then run does
    `verify` compare it with its fingerprint.
    """

    def __init__(self) -> None:
        self.fingerprint: Any = None
        self._bindings: Bindings | None = None
        self._in_doubt = self._as_it_is_now = False

    def start(self, fingerprint: Fingerprint, fitted: Callable[..., Any] | None) -> None:
        """Begin to watch. `fitted` is the model if it is known to match, or None after a load."""
        self.fingerprint = fingerprint
        self._bindings = None if fitted is None else Bindings(fitted)
        self._in_doubt = fitted is None

    def doubt(self, *, as_it_is_now: bool = False) -> None:
        """Have the model verified before its next run.

        Args:
            as_it_is_now: whether it must also match with the present values of its global
                names, and not only with the values that they had in the fit.
        """
        self._in_doubt, self._as_it_is_now = self.fingerprint is not None, as_it_is_now

    def verify(self, model: Callable[..., Any]) -> None:
        """Raise `ModelChangedError` if the model is in doubt and no longer matches."""
        if self._in_doubt:
            self.fingerprint.require_match(fitted := self.as_fitted(model))
            if self._as_it_is_now and fitted is not model:
                self.fingerprint.require_same_density(model)
            self._bindings = self._bindings or Bindings(model)
            self._in_doubt = False

    def as_fitted(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model, with its global and enclosing names bound as they were in the fit."""
        return self._bindings.model() if self._bindings else model
