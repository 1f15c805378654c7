"""The order of the values of a latent site inside a reversed `scan`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpyro.primitives import Messenger


class ReadOrder(Messenger):
    """Notes the latent sites of reversed scans, whose values a trace holds back to front.

    NumPyro hands entry i of a substituted value to the i-th step that runs, but stacks the steps
    in the order of the scanned arrays. So a value from a trace must be turned round before it is
    given to the model again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reversed: set[str] = set()

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and "history" in msg["kwargs"] and msg["args"][-1]:
            _, (steps, _) = msg["value"]
            self._reversed.update(
                name
                for name, site in steps.trace.items()
                if site["type"] == "sample" and not site["is_observed"]
            )

    def restore(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values from a trace made under this handler, in the order that the model reads them."""
        return {name: x[::-1] if name in self._reversed else x for name, x in values.items()}
