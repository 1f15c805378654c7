"""What a sampler returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Chains:
    """Equally weighted Markov chains. Every array has shape (chain, draw, ...)."""

    draws: Mapping[str, np.ndarray]  # latent sites, and any deterministic ones already computed
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)  # under ArviZ's names
    pareto_k: float | None = None  # of the importance ratios, where a proposal was used


class Run(NamedTuple):
    """Chains, the name of the method that made them, and the evidence if it gives one."""

    chains: Chains
    method: str
    log_evidence: float | None = None
    log_evidence_error: float | None = None
