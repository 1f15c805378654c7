"""HTML from templates that escape every value: the report, and the cards that notebooks show."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from .summary import as_text

if TYPE_CHECKING:
    from .verdict import Check

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def card(heading: str, table: pd.DataFrame, note: str) -> str:
    return render("card.html", heading=heading, table=table, note=note)


def check_card(check: Check) -> str:
    return card(f"Cross-check: {check.verdict}", check_table(check, 8), check.reason)


def worst_rows(check: Check, count: int) -> np.ndarray:
    """The rows of a check's table that come closest to their tolerance, worst first."""
    with np.errstate(divide="ignore"):
        gap, ratio = (check.table[column].to_numpy(float) for column in ("mean_gap", "sd_ratio"))
        share = np.fmax(np.abs(gap) / 0.2, np.abs(np.log(ratio)) / np.log(1.15))
    return np.argsort(-np.nan_to_num(share, nan=-1), kind="stable")[:count]


def check_table(check: Check, count: int) -> pd.DataFrame:
    """The worst rows of a check's table, as text."""
    table = check.table
    if "mean_gap" in table:
        table = table.iloc[np.sort(worst_rows(check, count))]
    return as_text(
        table[:count].drop(columns=["result_ess", "sd_ratio_se", "mean_gap_se"], errors="ignore")
    )
