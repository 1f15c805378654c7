"""What differs between ArviZ 0.8 and 1.x. `arviz_legacy` serves `import arviz` before 1."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

BEFORE_1 = version("arviz-stats").startswith("0.")
LEGACY = version("arviz").startswith("0.")  # `import arviz` then wants the classes of old


def loo_class() -> type:
    """The dataclass that `arviz_stats.loo` returns."""
    from arviz_stats import utils

    return getattr(utils, "ELPDData" if BEFORE_1 else "ELPDDataLOO")


def loo_record(**fields: Any) -> Any:
    """An instance of `loo_class`."""
    return loo_class()(**({"kind": "loo"} if BEFORE_1 else {}), **fields)


def stacking_weights(results: dict[str, Any]) -> Any:
    """ArviZ's model weights by name, unrounded."""
    from arviz_stats import compare

    return compare(results, **({} if BEFORE_1 else {"round_to": "none"}))["weight"]


def rank_options(prob: float) -> dict[str, Any]:
    """What gives `plot_rank` a simultaneous band, on draws that are thinned already."""
    band = {"method": "envelope", "envelope_prob": prob, "thin": False}
    return {"ci_prob": prob} if BEFORE_1 else band
