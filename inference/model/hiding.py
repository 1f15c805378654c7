"""Run a model without some of its sites."""

from typing import Any

import jax.numpy as jnp
from numpyro import handlers
from numpyro.primitives import Messenger

from .call import Call


def run_without(call: Call, hidden: set[str], masked: set[str]) -> dict[str, Any]:
    """The values of the latent sites that remain. Hidden latent ones are held at zero.

    Args:
        masked: sites that stay, but whose density is counted elsewhere.
    """
    latent = {name: call.sites[name] for name in call.named("latent")}
    zeros = {
        name: jnp.zeros(site.shape, int if site.discrete else float)
        for name, site in latent.items()
        if name in hidden
    }
    with _Hide(hidden | set(call.named("deterministic")), masked), handlers.trace() as trace:
        handlers.substitute(call.run, zeros)()
    return {name: trace[name]["value"] for name in latent if name not in hidden}


class _Hide(Messenger):
    def __init__(self, hidden: set[str], masked: set[str]) -> None:
        super().__init__()
        self.hidden, self.masked = hidden, masked

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self.hidden:
            msg["stop"] = True
        elif msg["type"] == "sample" and msg["name"] in self.masked:
            msg["fn"] = msg["fn"].mask(False)
