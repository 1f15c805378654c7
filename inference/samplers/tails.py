"""Look far out along a density, where a proposal's draws do not reach."""

from collections.abc import Sequence

import numpy as np

from ..errors import ImproperPosteriorError
from .importance import Proposed
from .modes import Density, Mode
from .points import Shapes, site_sizes

_NEAREST, _DOUBLINGS = 4.0, 6  # from so many sds, or units if that is more, to 32 times that
_FURTHER = 4.0  # times as far from the centre as the outermost draw
_HEAVY = 0.05  # the mass there, beside that at the draw; a Student-t of 2 degrees has a sixteenth
_UNSEEN = 2.0  # times the heaviest draw's weight


def require_falling(density: Density, mode: Mode, shapes: Shapes, flat: Sequence[str]) -> None:
    """Raise if the density levels off along an entry that has a flat prior."""
    names, k = np.repeat(list(shapes), site_sizes(shapes)), len(mode.point)
    for axis in np.flatnonzero(np.isin(names, flat)):
        reaches = _NEAREST * max(np.linalg.norm(mode.root[axis]), 1) * 2.0 ** np.arange(_DOUBLINGS)
        for sign in -1, 1:
            heights = density(mode.point + sign * np.outer(reaches, np.arange(k) == axis))
            falls = -np.diff(heights[np.logical_and.accumulate(np.isfinite(heights))])
            if len(falls) and falls[-1] < np.log(2):
                raise ImproperPosteriorError(
                    f"the posterior is improper: {str(names[axis])!r} has a flat prior, and the "
                    "data let it grow without bound. Give it a proper prior."
                )


def cuts_a_tail(density: Density, proposed: Proposed, kept: np.ndarray) -> bool:
    """Whether a heavy tail goes on past the outermost draws, where the proposal all but ends."""
    centre = np.median(kept, 0)
    outermost = kept[np.append(kept.argmin(0), kept.argmax(0))]
    beyond = centre + _FURTHER * (outermost - centre)
    near, far = np.split(density(np.vstack([outermost, beyond])), 2)
    heavy = far - near + np.log(_FURTHER) > np.log(_HEAVY)
    unseen = far - proposed.proposal.log_density(beyond) > proposed.ratios().max() + np.log(_UNSEEN)
    return bool((heavy & unseen).any())
