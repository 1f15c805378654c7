"""A whole model and its data, from a seed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import sites
from .choices import Choices


class Generated(NamedTuple):
    model: Callable[..., list[str]]  # it returns the names of its features
    arguments: tuple
    numpyro_arguments: tuple  # the same, but NumPyro needs a mask where an observation is NaN


def generate(seed):
    c = Choices([seed, 0])
    rows = c.among(4, 4, 12, 40)
    x, group, y = c.data(rows, 2), c.rng.integers(3, size=rows), c.data(rows)
    gaps = c.chance(0.15)

    def model(x, group, y, present=None):
        c = Choices([seed, 1])
        c.made += ["NaN observations"] * gaps
        kind = c.among(*["known noise"] * 8, *["conjugate"] * 3, *["sampled"] * 8, "several noises")
        c.made.append(kind)
        if kind == "several noises":
            sites.outputs_with_their_own_noise(c, x)
            return c.made
        if kind == "conjugate":
            sites.noise(c)
        for _ in range(c.integer(1, 2) if kind == "sampled" else 0):
            sites.other_latent(c)
        for _ in range(c.among(1, 1, 2)):
            sites.latent(c)
        if c.maybe("series", 0.25):
            sites.series(c, y, present)
        elif c.maybe("regression", 0.3):
            sites.regression(c, x, group, y, present)
        else:
            sites.observed(c)
        for add, probability in [
            (sites.observed, 0.2),
            (sites.not_gaussian, 0.12),
            (sites.deterministic, 0.3),
        ]:
            if c.chance(probability):
                add(c)
        return c.made

    if not gaps:
        return Generated(model, (x, group, y), (x, group, y))
    present = c.flags(rows)
    return Generated(model, (x, group, np.where(present, y, np.nan)), (x, group, y, present))
