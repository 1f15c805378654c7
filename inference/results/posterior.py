"""The result of `exact`, `fit` and `nuts`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from ..reading.call import Call
from .prediction import BySite, Prediction
from .solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree

    from ..reading.structure import Structure


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted model. It is immutable: `update` and `forget` return a new one."""

    solution: Solution
    _call: Call
    method: str
    structure: Structure | None = None

    @cached_property
    def mean(self) -> Mapping[str, np.ndarray]:
        return BySite(self.solution.latent + self.solution.deterministic, self.solution.mean)

    @cached_property
    def std(self) -> Mapping[str, np.ndarray]:
        return BySite(self.mean, self.solution.std)

    @property
    def log_evidence(self) -> float | None:
        return self.solution.log_evidence

    @property
    def log_evidence_error(self) -> float | None:
        return self.solution.log_evidence_error

    @property
    def call(self) -> Call:
        return self._call

    def fitted_call(self, *args: Any, **kwargs: Any) -> Call:
        return self.call

    @property
    def dims(self) -> dict[str, list[str]]:
        return self._call.dims

    @property
    def coords(self) -> dict[str, Any]:
        return self._call.coords

    def cov(self, site: str) -> np.ndarray:
        return self.solution.cov([site])

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        from .replay import replay

        draws = self.solution.sample(n, seed)
        return draws | (replay(self._call, draws) if self.solution.deterministic else {})

    def predict(self) -> Prediction:
        return self.solution.predict(self.call)

    def summary(self, **options: Any) -> pd.DataFrame:
        from ..diagnostics.summary import summary

        return summary(self, **options)

    def loo(self, *args: Any, **kwargs: Any) -> Any:
        from ..diagnostics.loo import loo

        return loo(self, self.fitted_call(*args, **kwargs))

    def to_arviz(self, **options: Any) -> DataTree:
        from ..diagnostics.datatree import to_arviz

        return to_arviz(self, **options)
