"""A line through the origin, its data, and two records to wrap them in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro import sample

rng = np.random.default_rng(0)
T, GROUP, OFFSET = rng.uniform(1, 5, 30), np.arange(30) % 3, rng.uniform(40, 60, 30)
Y = 2 * T + rng.normal(size=30)
BATCH_BOUND = "depends on the other rows"


def line(x, y=None, offset=0.0):
    sample("y", dist.Normal(sample("w", dist.Normal(0, 5)) * x + offset), obs=y)


def slope(x, y):
    """The posterior mean of `w` in `line`."""
    return x @ y / (x @ x + 1 / 25)


class Pair(NamedTuple):
    x: Any
    y: Any = None
    offset: Any = 0.0


@dataclass(frozen=True, slots=True)
class Record:
    x: Any
    y: Any = None
    offset: Any = 0.0
