"""What a backend hands to `Posterior`, and what the diagnostics read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..model.batches import Batches
from ..model.call import Call
from ..samplers.chains import Chains
from .prediction import Predictive


@dataclass(frozen=True)
class LeaveOneOut:
    """One entry for each observation that is not missing, over all observed sites in order."""

    site: np.ndarray  # the name of its site
    position: np.ndarray  # its flat index among that site's observations
    elpd: np.ndarray  # log p(y_i | the other observations)
    lpd: np.ndarray  # log p(y_i | all observations)
    pit: np.ndarray  # P(Y_i <= y_i | the other observations); NaN where not defined
    pareto_k: np.ndarray | None = None  # None where the values are exact
    leverage: np.ndarray | None = None  # None where they come from draws


class Solution(Protocol):
    """A posterior in closed form or as draws."""

    @property
    def latent(self) -> tuple[str, ...]:
        """Names of the latent sites, in the model's order."""

    @property
    def deterministic(self) -> tuple[str, ...]:
        """Names of the deterministic sites."""

    @property
    def chains(self) -> Chains | None:
        """The draws behind the estimates; None for a closed form."""

    @property
    def log_evidence(self) -> float | None:
        """None where it is not defined (a flat prior) or not estimated (NUTS)."""

    @property
    def log_evidence_error(self) -> float | None:
        """The Monte Carlo standard error of the evidence, or in a closed form its rounding."""

    def mean(self, site: str) -> np.ndarray: ...

    def std(self, site: str) -> np.ndarray: ...

    def cov(self, sites: Sequence[str], entries: np.ndarray | None = None) -> np.ndarray:
        """The covariance of the sites, flattened and joined, or of the given entries of that."""

    def marginal(self, site: str) -> Any | None:
        """The exact marginals as a frozen SciPy distribution of the site's shape, if known."""

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        """Draws of the latent sites, each of shape (n, ...)."""

    def draws(self, chains: int = 4, length: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
        """The latent sites as (chain, draw, ...): its own chains, or this many exact draws."""

    def predict(self, call: Call, batches: Batches | None = None) -> Predictive:
        """The predictive distribution of the observed and deterministic sites under `call`.

        With `batches`, the call holds new arguments, which must first pass the batch test.
        """

    def leave_one_out(self, call: Call) -> LeaveOneOut:
        """Pointwise values for the fitted data, which `call` holds."""
