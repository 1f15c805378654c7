"""The result of `exact`, `fit` and `nuts`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from ..model.partitions import Partitions
from ..posteriors.fitted import Fitted
from ..posteriors.prediction import Prediction
from ..storage.archive import Stored
from ..storage.storable import Storable

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree


class Posterior(Fitted, Storable):
    """A fitted model. It is immutable: `update` and `forget` return a new one.

    The diagnostics and the storage are imported on use, since their libraries take long to load.
    """

    stored_as: ClassVar[str] = "posterior"

    def stored(self, *, for_pickle: bool) -> Stored:
        from ..storage.writing import stored_posterior

        return stored_posterior(self, self.stored_as, for_pickle=for_pickle)

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """The predictive distribution for new arguments, or with none, for the fitted ones.

        Settings that the fit was given need not be repeated, and the observations are left out.
        """
        self.doubt_the_model()
        if parts := Partitions.among(args, kwargs):
            from ..posteriors.lazy_prediction import ByPartition

            return Prediction(ByPartition(self, parts), self.doubt_the_model)
        return Prediction(self.predictive(args, kwargs), self.doubt_the_model)

    def summary(self, **options: Any) -> pd.DataFrame:
        """One row for each parameter, under ArviZ's column names."""
        from ..diagnostics.summary import summary

        self.doubt_the_model()
        return summary(self, **options)

    def loo(self, *args: Any, **kwargs: Any) -> Any:
        """Leave-one-out values, as ArviZ's `ELPDData`. After a stream, pass all its rows."""
        from ..diagnostics.loo import loo

        return loo(self, self.fitted_call(*args, **kwargs))

    def to_arviz(self, **options: Any) -> DataTree:
        """A labelled DataTree."""
        from ..diagnostics.datatree import to_arviz

        self.doubt_the_model()
        return to_arviz(self, **options)

    def __repr__(self) -> str:
        from ..diagnostics.summary import posterior_text

        return posterior_text(self)

    def _repr_html_(self) -> str:
        from ..diagnostics.summary import posterior_html

        return posterior_html(self)
