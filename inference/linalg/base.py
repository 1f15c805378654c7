"""The one interface to factorisations: a `Plan` for a system, and its `Factor` at one φ."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ppl_models.matrices import CHUNK

from .arrays import Arrays
from .system import System

_TYPICAL_FILL = 10  # entries of a sparse factor for each coordinate


class SingularError(ArithmeticError):
    """The rows do not determine this direction."""

    def __init__(self, direction: np.ndarray) -> None:
        super().__init__(direction)
        self.direction = direction


class Factor(ABC):
    """A factored system, as the Gaussian N(mean, Σ). Several columns of `mean` share the one Σ."""

    name: str
    mean: np.ndarray  # (size, targets)
    log_det: float  # of the precision

    @abstractmethod
    def cov_factors(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """U and V with U Vᵀ = rows Σ rowsᵀ, for dense or sparse rows."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Draws from N(0, Σ), of shape (n, size)."""

    def cov(self, rows: Any) -> np.ndarray:
        left, right = self.cov_factors(rows)
        product = left @ right.T
        return product if left is right else (product + product.T) / 2

    def variance(self, rows: Any) -> np.ndarray:
        """The diagonal of `cov`, in bounded memory."""
        step = max(CHUNK // max(len(self.mean), 1), 16)
        parts = (
            self.cov_factors(rows[start : start + step]) for start in range(0, rows.shape[0], step)
        )
        return np.concatenate([np.zeros(0), *(np.einsum("ij,ij->i", *part) for part in parts)])


class Plan(ABC):
    """A way to factor a system, with all the work that does not depend on φ done once.

    It has two kernels. `factor` takes one φ and answers any question about the Gaussian.
    `integrate` takes many, and gives only what a sampler of φ needs.
    """

    name: str
    differentiable = False  # whether `integrate` also runs in JAX

    def __init__(self, system: System) -> None:
        self.system = system

    @abstractmethod
    def factor(self, phi: np.ndarray | None = None) -> Factor:
        """The Gaussian at one φ, which a constant system does not need.

        Raises:
            SingularError: if the rows leave a direction undetermined.
        """

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        """For each column of φ, min ‖A z + b‖² + log det AᵀA, and with `rng` one draw of z.

        The draws have shape (size, batch). A plan without a batched kernel factors each φ in turn.
        """
        size = self.system.size
        energy, draws = np.full(phi.shape[1], np.inf), np.zeros((size, phi.shape[1]))
        for k in np.flatnonzero(np.isfinite(phi).all(0)):
            try:
                found = self.factor(phi[:, k])
            except SingularError:  # this φ is given no density
                continue
            residuals = self.system.residuals(on, phi[:, [k]], found.mean)
            energy[k] = np.sum(residuals**2) + found.log_det
            if rng is not None:
                draws[:, k] = found.mean[:, 0] + found.noise(rng, 1)[0]
        return energy, draws

    @property
    def width(self) -> int:
        """The entries that one φ takes in the working arrays of `integrate`."""
        return _TYPICAL_FILL * self.system.size

    @property
    def dense_work(self) -> int:
        """About a third of the operations that BLAS makes for the gradient of `integrate`."""
        return 0

    def loses_digits(self, phi: np.ndarray) -> bool:
        """Whether `integrate` is too inexact at this φ, so that QR should take over."""
        return False


class NothingToSolve(Plan):
    """The plan for no coordinates, so that a model without a block is sampled like any other."""

    name = "no block"
    differentiable = True

    def factor(self, phi: np.ndarray | None = None) -> Factor:
        raise SingularError(np.zeros(0))

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        return np.zeros(phi.shape[1]), np.zeros((0, phi.shape[1]))

    @property
    def width(self) -> int:
        return 1
