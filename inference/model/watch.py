"""Keep a result tied to the model as it was when it was fitted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .bindings import Bindings


class Fingerprint(Protocol):
    def require_match(self, model: Callable[..., Any]) -> None:
        """Raise unless this model is the fitted one."""

    def require_same_density(self, model: Callable[..., Any]) -> None:
        """Raise unless this model says the same of the fitted rows."""


class Watch:
    """Shared by a fitted call and all the calls that are made from it.

    Each use of a result raises a doubt, which costs nothing. The doubt is settled against the
    fingerprint only if the model is then run.
    """

    def __init__(self) -> None:
        self.fingerprint: Any = None
        self._bindings: Bindings | None = None
        self._in_doubt = self._as_it_is_now = False

    def start(self, fingerprint: Fingerprint, fitted: Callable[..., Any] | None) -> None:
        """`fitted` is the model if it is known to match, and None for a reopened result."""
        self.fingerprint = fingerprint
        self._bindings = None if fitted is None else Bindings(fitted)
        self._in_doubt = fitted is None

    def doubt(self, *, as_it_is_now: bool = False) -> None:
        """With `as_it_is_now`, a name that was bound anew must not change the density either."""
        self._in_doubt, self._as_it_is_now = self.fingerprint is not None, as_it_is_now

    def verify(self, model: Callable[..., Any]) -> None:
        if self._in_doubt:
            self.fingerprint.require_match(fitted := self.as_fitted(model))
            if self._as_it_is_now and fitted is not model:
                self.fingerprint.require_same_density(model)
            self._bindings = self._bindings or Bindings(model)
            self._in_doubt = False

    def as_fitted(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return self._bindings.model() if self._bindings else model
