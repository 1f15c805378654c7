"""Names for the entries of sites, such as `w[age]`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

import numpy as np

from ..reading.call import Call


def axis_labels(call: Call, site: str) -> list[np.ndarray]:
    """The labels along each axis of a site; positions where it has none."""
    found = []
    for dim, size in zip(call.dims[site], call.sites[site].shape, strict=True):
        labels = call.coords.get(dim, ())
        found.append(np.asarray(labels) if len(labels) == size else np.arange(size))
    return found


def entry_labels(call: Call, sites: Iterable[str]) -> list[str]:
    """One name for each entry of the flattened and joined sites."""
    names = []
    for site in sites:
        axes = [[str(label) for label in axis] for axis in axis_labels(call, site)]
        names += [f"{site}[{', '.join(at)}]" for at in product(*axes)] if axes else [site]
    return names
