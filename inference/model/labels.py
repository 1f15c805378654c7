"""Names for the entries of sites, such as `w[age]`."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from .call import Call


def axis_labels(call: Call, site: str) -> list[np.ndarray]:
    """The labels along each axis of a site; positions where it has none."""
    found = []
    for dim, size in zip(call.dims[site], call.sites[site].shape, strict=True):
        labels = call.coords.get(dim, ())
        found.append(np.asarray(labels) if len(labels) == size else np.arange(size))
    return found


def entry_label(call: Call, site: str, position: int) -> str:
    """The name of one entry, or of one vector of a multivariate observation, by flat position."""
    axes = axis_labels(call, site)
    if call.sites[site].kind == "observed":
        axes = axes[: len(axes) - call.sites[site].event_dim]
    at = np.unravel_index(position, [len(axis) for axis in axes])
    return _name(site, [axis[i] for axis, i in zip(axes, at, strict=True)])


def entry_labels(call: Call, sites: Iterable[str]) -> list[str]:
    """One name for each entry of the flattened and joined sites."""
    return [_name(site, at) for site in sites for at in product(*axis_labels(call, site))]


def _name(site: str, at: Sequence[object]) -> str:
    return f"{site}[{', '.join(map(_text, at))}]" if at else site


def _text(label: object) -> str:
    if not isinstance(label, np.datetime64 | np.timedelta64):
        return str(label)
    import pandas as pd

    if isinstance(label, np.datetime64):
        return str(pd.Timestamp(label)).removesuffix(" 00:00:00")
    return str(pd.Timedelta(label))
