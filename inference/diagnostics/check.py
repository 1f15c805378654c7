"""The outcome of a cross-check, and how it is shown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..model.batches import Batches
from ..model.call import Call
from ..model.discrete import summed_out
from ..posteriors.fitted import Fitted
from ..posteriors.sampled import Sampled
from ..samplers.chains import Chains
from .tables import as_text
from .verdict import MEAN_TOLERANCE, SD_TOLERANCE, Verdict

if TYPE_CHECKING:
    from xarray import DataTree

CARD_ROWS = 8  # of the table, in a notebook


@dataclass(frozen=True, repr=False, eq=False)
class Check:
    """The outcome of `cross_check`: a verdict, the reason for it, and a row for each quantity.

    xarray and Jinja are imported on use, so that a cross-check does not wait for them.
    """

    verdict: Verdict
    reason: str
    table: pd.DataFrame
    result: Any = None  # the Posterior or GraphFit that was checked
    chains: Chains | None = None  # the draws it was checked against
    call: Call | None = None  # the model and data that they come from

    def to_arviz(self, **options: Any) -> DataTree:
        """The chains of a posterior's check, with the options of `Posterior.to_arviz`."""
        from .datatree import to_arviz

        if self.chains is None or self.call is None:
            raise ValueError("only the check of a Posterior keeps its chains")
        call = summed_out(self.call)  # the chains hold no discrete site
        return to_arviz(Fitted(Sampled(call, self.chains), Batches(call), "nuts"), **options)

    def __repr__(self) -> str:
        return f"Check: {self.verdict}. {self.reason}"

    def _repr_html_(self) -> str:
        from .pages import card

        return card(f"Cross-check: {self.verdict}", check_table(self, CARD_ROWS), self.reason)


def worst_rows(check: Check, count: int) -> np.ndarray:
    """The rows of a check's table that come closest to their tolerance, worst first."""
    gap, ratio = (check.table[column].to_numpy(float) for column in ("mean_gap", "sd_ratio"))
    with np.errstate(divide="ignore"):
        share = np.fmax(np.abs(gap) / MEAN_TOLERANCE, np.abs(np.log(ratio)) / np.log(SD_TOLERANCE))
    return np.argsort(-np.nan_to_num(share, nan=-1), kind="stable")[:count]


def check_table(check: Check, count: int) -> pd.DataFrame:
    """The worst rows of a check's table, as text."""
    table = check.table
    if "mean_gap" in table:
        table = table.iloc[np.sort(worst_rows(check, count))]
    return as_text(
        table[:count].drop(columns=["result_ess", "sd_ratio_se", "mean_gap_se"], errors="ignore")
    )
