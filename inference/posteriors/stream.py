"""The rows that a later batch adds to a closed form."""

from collections.abc import Callable

import numpy as np

from ..errors import NotConjugateError
from ..model.batches import Batches
from ..model.call import Call
from ..model.containers import Key
from ..model.structure import read
from ..rows.constant import ConstantReader, finite
from ..rows.rows import Rows
from .closed_form import ClosedForm
from .recurring import recurring

PRIOR_OF_FIRST_ROWS = (
    "the model has a default prior that is taken from all the rows, and other sites or handlers "
    "beside it, so it cannot take the rows in parts. Fit them together, or write out the priors."
)


def rows_of(solution: ClosedForm, batches: Batches, call: Call) -> Rows:
    """What `call` adds to the data of `solution`."""

    if solution.closed:
        raise ValueError(PRIOR_OF_FIRST_ROWS)

    def afresh() -> Rows:
        batches.check(call, predicting=False)
        return checked_rows(solution, call)

    def traced(keys: tuple[Key, ...]) -> Callable[..., Rows | None]:
        sites = ConstantReader(read(call, keys), solution.data_sites, len(solution.data.counts))
        read_rows = (
            sites.tabulated(*(np.asarray(call.arguments[key].value) for key in keys)) or sites
        )
        # If they are not finite, an observation is missing or an error is due.
        return lambda *data: rows if (rows := read_rows(*data)).is_finite() else None

    return recurring(batches, call, afresh, traced, _digest)


def _digest(rows: Rows) -> np.ndarray:
    point = np.cos(np.arange(len(rows.blocks[0].keys)))
    return np.append(rows.squares(point), rows.log_norm)


def checked_rows(solution: ClosedForm, call: Call) -> Rows:
    analysis = read(call)
    if analysis.structure.sampled_sites or analysis.block != tuple(solution.shapes):
        raise NotConjugateError(
            f"on these arguments the model has another form:\n{analysis.structure}"
        )
    return finite(ConstantReader(analysis, solution.data_sites, len(solution.data.counts))(), call)
