"""Give a fitted model new rows: match them to the first call, and check that they fit it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from . import batch_arguments, batch_checks
from .call import Call
from .containers import Key
from .row_pattern import RowPattern


class Batches(RowPattern):
    """All that a posterior does with a new batch of rows before it reads them."""

    def __init__(self, first: Call, keys: tuple[Key, ...] | None = None) -> None:
        super().__init__(first, keys)
        self.plans: dict[Any, Any] = {}  # for each kind of batch that recurs, its traced program

    def __reduce__(self) -> tuple:
        return Batches, (self.first, self.row_keys)

    @cached_property
    def reduced(self) -> Batches:
        """The same pattern, without most of the rows."""
        return self if self.short is self.first else Batches(self.short, self.row_keys)

    def bind(self, args: tuple, kwargs: Mapping[str, Any]) -> Call:
        """The model on new arguments, with the fit's settings for those that are left out."""
        return batch_arguments.bind(self, args, kwargs)

    def for_prediction(self, call: Call) -> Call:
        """A bound call, with NaN for observations that the model cannot do without."""
        return batch_arguments.for_prediction(self, call)

    def is_empty(self, call: Call) -> bool:
        """Whether a bound call has no rows."""
        shapes = [call.arguments[key].shape for key in self.row_keys if key in call.arguments]
        return bool(shapes) and all(shape[:1] == (0,) for shape in shapes)

    def check(self, call: Call, *, predicting: bool, at: Mapping[str, Any] | None = None) -> None:
        """Raise unless the latent sites of the fit mean the same for `call`."""
        batch_checks.check(self, call, predicting=predicting, at=at)

    def holds_for_other_rows(self, call: Call, *, predicting: bool) -> bool:
        """Whether later batches with the shapes of `call` need no test of their independence."""
        return batch_checks.holds_for_other_rows(self, call, predicting=predicting)

    def changed_prior(self, call: Call) -> str | None:
        """A latent site whose prior is another under `call`, if there is one."""
        return batch_checks.changed_prior(self, call)
