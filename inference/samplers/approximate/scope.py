"""Which models are given to the approximation. It may still decline one once it has tried."""

from dataclasses import replace

from ...model.structure import Analysis, read
from ..importance import IMPORTANCE_LIMIT

_MOST_SAMPLED = 32  # values outside the block; with more, their proposals move too little


def predicted(analysis: Analysis) -> Analysis | None:
    """The model read with linear predictors, unless its exact block leaves few enough sites."""
    call = analysis.call
    if not analysis.structure.sampled_sites:
        return None
    if analysis.block and analysis.sampled_size <= IMPORTANCE_LIMIT:
        return None
    found = read(call, predicted=True)
    if not found.likelihood.sites or found.sampled_size > _MOST_SAMPLED:
        return None
    # The reasons why a site has no closed form still hold.
    reasons = dict(analysis.structure.reasons)
    for name in found.block:
        reasons[name] += "; a Gaussian approximation proposes it"
    return replace(found, structure=replace(found.structure, reasons=reasons))
