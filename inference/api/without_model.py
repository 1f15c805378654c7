"""What `load` returns for a user's model that it was not given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..posteriors.prediction import BySite
from ..storage.archive import Stored
from ..storage.outline import MissingModel
from .posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorWithoutModel(Posterior):
    """Its moments, summary and draws can be read. All else asks for the model."""

    source: Stored = field(kw_only=True)

    @cached_property
    def mean(self) -> Mapping[str, np.ndarray]:
        return _Recorded(self, self.solution.mean)

    @cached_property
    def std(self) -> Mapping[str, np.ndarray]:
        return _Recorded(self, self.solution.std)

    def cov(self, site: str) -> np.ndarray:
        self.require_recorded(site)
        return super().cov(site)

    def summary(self, **options: Any) -> pd.DataFrame:
        sites = options.get("sites") or ()
        for site in [sites] if isinstance(sites, str) else sites:
            self.require_recorded(site)
        return super().summary(**options)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("predict")

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("update")

    def forget(self, factor: float) -> NoReturn:
        self._refuse("forget")

    def fitted_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("this")

    @property
    def call(self) -> NoReturn:
        self._refuse("this")

    def stored(self, *, for_pickle: bool) -> Stored:
        """All that it was read from, so that the model can still be given to a later `load`."""
        return self.source

    def require_recorded(self, site: str) -> None:
        if site in self.source.metadata["outline"]["derived_sites"] and site not in self.mean:
            self._refuse(f"the deterministic site {site!r}")

    def _refuse(self, what: str) -> NoReturn:
        raise MissingModel(self.source.metadata["model"]["name"]).error(what)


class _Recorded(BySite):
    def __init__(self, post: PosteriorWithoutModel, compute: Any) -> None:
        super().__init__((*post.solution.latent, *post.solution.deterministic), compute)
        self._post = post

    def __getitem__(self, site: str) -> np.ndarray:
        self._post.require_recorded(site)
        return super().__getitem__(site)
