"""What a sampler returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Chains:
    """Equally weighted Markov chains. Every array has shape (chain, draw, ...)."""

    draws: Mapping[str, np.ndarray]  # latent sites, and any deterministic ones already computed
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)  # under ArviZ's names
    pareto_k: float | None = None  # of the importance ratios, where a proposal was used

    @property
    def joined(self) -> dict[str, np.ndarray]:
        """The draws of all chains in a row."""
        return {name: np.concatenate(x) for name, x in self.draws.items()}

    def as_points(self, unconstrain: Callable[[dict[str, np.ndarray]], np.ndarray]) -> np.ndarray:
        """The chains in unconstrained coordinates, as (chain, draw, size)."""
        return unconstrain(self.joined).reshape(*next(iter(self.draws.values())).shape[:2], -1)


class Run(NamedTuple):
    """Chains, the name of the method that made them, and the evidence if it gives one."""

    chains: Chains
    method: str
    log_evidence: float | None = None
    log_evidence_error: float | None = None
