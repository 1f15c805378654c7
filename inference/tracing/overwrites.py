"""Find the one known way in which XLA compiles a program wrongly.

In JAX 0.10, XLA can turn `u.at[1:].set(u[:-1])` into one loop that writes into `u` while it
still reads from it. Its own guard against that does not see through a change of shape.
"""

from __future__ import annotations

import re
from collections import Counter

_FUSED = re.compile(r"^%fused_computation.*?^}", re.MULTILINE | re.DOTALL)
_UPDATED = re.compile(r" dynamic-update-slice\((%[\w.-]+), (%[\w.-]+)")
_ONE_ENTRY = re.compile(r"(%[\w.-]+) = \w+\[(?:1,)*1?\]")
_RESHAPED = re.compile(r"(%[\w.-]+) = \S+ bitcast\((%[\w.-]+)\)")
_NAME = re.compile(r"%[\w.-]+")
_DEFINED_AND_READ_ONCE = 2


def overwrites_its_input(compiled_text: str) -> bool:
    """Whether a fused loop updates a reshaped array that it also reads in another way."""
    for loop in _FUSED.findall(compiled_text):
        for target, update in _UPDATED.findall(loop):
            if update in _ONE_ENTRY.findall(loop):
                continue  # it is computed before anything is written
            source, views = dict(_RESHAPED.findall(loop)), [target]
            while views[-1] in source:
                views.append(source[views[-1]])
            mentions = Counter(_NAME.findall(loop))
            if len(views) > 1 and any(mentions[v] > _DEFINED_AND_READ_ONCE for v in views):
                return True
    return False
