"""All that differs between ArviZ 0.8 and 1.x."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

_BEFORE_1 = version("arviz-stats").startswith("0.")


def loo_result(**fields: Any) -> Any:
    """The record that ArviZ's own `loo` returns."""
    from arviz_stats import utils

    record = getattr(utils, "ELPDData" if _BEFORE_1 else "ELPDDataLOO")
    return record(kind="loo", **fields) if _BEFORE_1 else record(**fields)


def stacking_weights(results: dict[str, Any]) -> Any:
    """ArviZ's model weights by name, unrounded."""
    from arviz_stats import compare

    return compare(results, **({} if _BEFORE_1 else {"round_to": "none"}))["weight"]


def plot_rank(tree: Any, **options: Any) -> None:
    """ArviZ's rank plot with a 99% envelope, on draws that are thinned already."""
    import arviz_plots

    band = {"method": "envelope", "envelope_prob": 0.99, "thin": False}
    arviz_plots.plot_rank(tree, **({"ci_prob": 0.99} if _BEFORE_1 else band), **options)
