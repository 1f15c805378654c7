"""The default priors of `linear_regression`, as a function of each output's rows alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .empirical import OutputRows
from .matrices import column_norms, to_dense
from .rank import least_spread, redundant_columns

VAGUE = 1e5  # the prior sd, in noise sds, of an effect about which nothing is to be assumed
_WIDE = 1e3  # the same, in sds of y
_FLAT_IN_THE_SD = -0.5, 0.0  # the usual 1 / variance would give an improper posterior on wide data
SIGNAL_TO_NOISE = 10.0  # the ratio of variances that the ridge prior expects
FEWEST_ROWS = 3  # that show the spread of the data
_SPARE_SHARE = 1 / 4  # least squares needs so many spare rows a column; with fewer it overfits
_HIDDEN_MARGIN = 0.1  # a redundant column's prior outweighs its rounding error tenfold
_RATE_BITS = 120  # the prior's rate lies so far below y², well under the 106 bits of its rounding
_MOST_BITS = 1000  # a power of two that is safely inside the range of float64
_INTERCEPT_WIDTH = 3  # the intercept's prior sd, in prior sds of all the effects together
_NEARLY_CONSTANT = 0.999  # a cosine with the intercept at which 1 − cosine² loses three digits
_MANY_SPARE = 30  # spare rows, from which Student's t is close to the normal
_FEW_SPARE = 3  # the count of spare rows is held above it, so that the concentration stays positive
_LEAST_SPREAD_OF_Y = 1e-15  # of its size: a few units in the last place


class Parameters(NamedTuple):
    """Each array ends in an axis for the outputs. An infinite scale is a flat prior.

    With unknown noise the scales count in noise sds, and the noise variance v has the
    unnormalised density v^(−concentration − 1) exp(−rate / v).
    """

    scale: Any  # (columns, outputs)
    x_mean: Any  # (columns, outputs); the intercept's prior is on the prediction at this row
    y_mean: Any
    intercept_scale: Any
    concentration: Any
    rate: Any


@dataclass(frozen=True)
class DefaultPrior:
    """The `Rule` of `linear_regression`.

    `given` is the prior that the user gave `w`: "none", "flat", "conjugate", or "absolute" for one
    in the data's units beside unknown noise. In that last case no scale counts in noise sds.
    """

    model: Callable[..., Any]
    columns: int
    output_shape: tuple[int, ...]
    intercept: bool
    known_noise: bool
    given: str

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.columns, *self.output_shape), *[self.output_shape] * self.intercept]

    @property
    def outputs(self) -> int:
        return self.output_shape[0] if self.output_shape else 1

    def stand_in(self) -> Parameters:
        noise = _FLAT_IN_THE_SD if self.given == "absolute" else (1.0, 1.0)
        return self._joined([self._flat(*noise)] * self.outputs)

    def __call__(self, rows: OutputRows) -> Parameters:
        return self._joined([self._of_output(matrix, count) for matrix, count in rows])

    def _joined(self, outputs: list[Parameters]) -> Parameters:
        arrays = (np.array(field, dtype=np.float64).T for field in zip(*outputs, strict=True))
        return Parameters(*(x.reshape(x.shape[:-1] + self.output_shape) for x in arrays))

    def _flat(self, concentration: float, rate: float) -> Parameters:
        scale, origin = np.full(self.columns, np.inf), np.zeros(self.columns)
        return Parameters(scale, origin, 0.0, np.inf, concentration, rate)

    def _of_output(self, rows: Any, count: float) -> Parameters:
        """The prior of one output, from its whitened rows and the number of its observations."""
        size = self.columns + self.intercept
        if not np.isfinite(rows.sum()):  # the backend names the entry that is not finite
            return self._flat(1.0, 1.0)
        if self.given == "flat":
            return self._least_squares(rows, count, count - size)
        if self.given == "conjugate" and count > self.columns:
            return self._least_squares(rows, count, count - size)
        if self.given == "none" and count > size:
            lead = self.columns if self.intercept else None
            redundant, hidden = redundant_columns(rows[:, :size], lead, count)
            rank = size - redundant.sum()
            if count - rank >= max(1, (rank - self.intercept) * _SPARE_SHARE):
                prior = self._least_squares(rows, count, count - rank)
                if not redundant.any():
                    return prior
                # A prior on a redundant column changes nothing that the data determine. It must
                # outweigh the rounding error in that column, and is otherwise vague.
                unit = self._moments(rows, count)[1]
                with np.errstate(divide="ignore"):
                    scale = np.minimum(
                        self._noise_units(unit) * VAGUE / unit[:size], _HIDDEN_MARGIN / hidden
                    )
                scale = np.where(redundant, scale, np.inf)
                last = scale[-1] if self.intercept else np.inf
                return prior._replace(scale=scale[: self.columns], intercept_scale=last)
        return self._few_rows(rows, count)

    def _least_squares(self, rows: Any, count: float, spare: float) -> Parameters:
        """Flat priors on the coefficients, so that the posterior mean is least squares."""
        # A rate far below the rounding error of y, so that only a perfect fit feels it.
        typical = column_norms(rows[:, -1:])[0] / np.sqrt(max(count, 1))
        rate = 2.0 ** np.clip(2 * np.frexp(typical)[1] - _RATE_BITS, -_MOST_BITS, _MOST_BITS)
        return self._flat(_concentration(spare), rate)

    def _few_rows(self, rows: Any, count: float) -> Parameters:
        """Proper priors in the data's units: a ridge, or next to nothing with no units to go by."""
        mean, unit = self._moments(rows, count)
        ridge = self.given == "none" and count >= FEWEST_ROWS
        if ridge:
            width = self._noise_units(unit) if self.known_noise else np.sqrt(SIGNAL_TO_NOISE)
            concentration, rate = 1.0, unit[-1] ** 2 / SIGNAL_TO_NOISE
        elif self.given == "absolute":
            width, (concentration, rate) = unit[-1] * _WIDE, _FLAT_IN_THE_SD
        elif count >= FEWEST_ROWS:
            width = self._noise_units(unit) * _WIDE if self.known_noise else VAGUE
            # A vague prior that is scaled by the noise would count as an observation of no noise.
            concentration, rate = _concentration(0) - self.intercept / 2, (unit[-1] / VAGUE) ** 2
        else:
            width = self._noise_units(unit) * _WIDE if self.known_noise else VAGUE
            concentration, rate = _concentration(0) - count / 2, unit[-1] ** 2
        scale = width / np.sqrt(max(self.columns, 1) if ridge else 1) / unit[: self.columns]
        intercept_scale = _INTERCEPT_WIDTH * width / unit[-2] if self.intercept else np.inf
        x_mean, y_mean = mean[: self.columns], -mean[-1]
        return Parameters(scale, x_mean, y_mean, intercept_scale, concentration, rate)

    def _noise_units(self, unit: np.ndarray) -> float:
        """The size of an effect that would explain y, in the units of the whitened rows."""
        return unit[-1] + 1 if self.known_noise else 1.0

    def _moments(self, rows: Any, count: float) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean, and a positive unit: its sd, or with no intercept its size."""
        size = column_norms(rows)
        mean, spread, noise = np.zeros(len(size)), size, 1.0
        if self.intercept and size[-2]:
            ones = to_dense(rows[:, -2:-1])[:, 0]
            mean, noise = ones @ rows / size[-2] ** 2, np.sqrt(count) / size[-2]
            along = np.abs(mean) * size[-2] / np.where(size > 0, size, 1.0)
            spread = size * np.sqrt(np.maximum(1 - along**2, 0))
            for j in np.flatnonzero(along > _NEARLY_CONSTANT):  # that difference has lost digits
                rest = to_dense(rows[:, [j]]) - mean[j] * ones[:, None]
                spread[j] = column_norms(rest - ones @ rest / size[-2] ** 2 * ones[:, None])[0]
            spread[-2] = size[-2]
        root = np.sqrt(count) or 1.0
        # A constant shows no unit. Of its own size and 1, the one that assumes less stands in.
        constant = np.where(size > 0, np.minimum(size / root, 1 / noise), 1 / noise)
        constant[-1] = size[-1] / root or 1.0
        least = np.append(np.full(len(size) - 1, least_spread(count)), _LEAST_SPREAD_OF_Y)
        return mean, np.where(spread > least * size, spread / root, constant)


def _concentration(spare: float) -> float:
    """The concentration of the noise's prior, given the rows beyond the number of coefficients.

    At 1, the posterior sds are the standard errors of least squares. With few rows to spare that
    would make intervals too short, so it falls towards the reference prior's 0.
    """
    return min(1.0, max(spare, _FEW_SPARE) / _MANY_SPARE)


def whitened_rows(intercept: bool, X: Any, y: np.ndarray | None, noise: Any) -> OutputRows:
    """For each output, the rows [X 1 −y] / noise of its observations."""
    y = np.full(X.shape[0], np.nan) if y is None else y
    noise = np.broadcast_to(noise, y.shape)
    for target, sd in zip(*(np.atleast_2d(x.T) for x in (y, noise)), strict=True):
        seen = np.flatnonzero(~np.isnan(target))
        rest = np.column_stack([*[np.ones(len(seen))] * intercept, -target[seen]])
        if sparse.issparse(X):
            rows = sparse.diags_array(1 / sd[seen]) @ sparse.hstack([X[seen], rest], "csr")
        else:
            rows = np.hstack([X[seen], rest]) / sd[seen, None]
        yield rows, len(seen)


def summary_rows(intercept: bool, X: Any, y: np.ndarray | None) -> OutputRows:
    """For each output, two rows with the means of `whitened_rows`, and with the spread of y.

    That is all that the defaults beside an "absolute" prior read, and it takes no copy of X.
    """
    y = np.full(X.shape[0], np.nan) if y is None else y
    for target in np.atleast_2d(y.T):
        seen = np.flatnonzero(~np.isnan(target))
        count, rows = len(seen), np.zeros((2, X.shape[1] + intercept + 1))
        if count:
            totals = (X if count == len(target) else X[seen]).sum(0)
            rows[0] = np.r_[totals, [count] * intercept, -target[seen].sum()] / np.sqrt(count)
            steps = target[seen] - target[seen[0]]  # exactly zero if y is constant
            rows[1, -1] = column_norms((steps - steps.mean())[:, None])[0]
        yield rows, count
