"""Tables of numbers as text, for a terminal, a notebook and the report."""

import numpy as np
import pandas as pd


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Numbers as text. Locations get as many digits as their sd supports."""
    spread = table["sd"].to_numpy() if "sd" in table else np.full(len(table), np.nan)

    def cell(column: str, value: object, sd: float) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        if np.isnan(value):
            return "–"
        if column == "r_hat":
            return f"{value:.3f}"
        if "ess" in column.split("_"):
            return f"{value:,.0f}"
        if "elpd" in column or column in ("se", "dse", "p", "log_evidence", "log_bayes_factor"):
            return f"{value:,.1f}"
        digits = 3
        if column.endswith(("mean", "_lb", "_ub")) and "mcse" not in column and 0 < sd < abs(value):
            digits += int(min(np.floor(np.log10(abs(value))) - np.floor(np.log10(sd)), 12))
        whole = 10 ** (digits - 1) - 0.5 <= abs(value) < 1e9
        return f"{value:,.0f}" if whole else "0" if value == 0 else f"{value:#.{digits}g}"

    cells = {
        column: [cell(str(column), *pair) for pair in zip(table[column], spread, strict=True)]
        for column in table
    }
    return pd.DataFrame(cells, index=table.index)
