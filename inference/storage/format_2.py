"""Convert content of format 2 to format 3, in which only the graph models differ."""

import numpy as np

from .posterior import Content


def upgraded(content: Content) -> Content:
    """The content in today's format. Any that is already in it is returned as it is."""
    model = content["model"]
    if content.get("format", 2) > 2:
        return content
    if content["kind"] == "graph":
        mode = content["mode"] and content["mode"] | {"form": None}
        nodes = {"negative": np.zeros(0, int), "node_scales": np.ones(len(content["nodes"]))}
        content = content | nodes | {"mode": mode}
    if not model["built_in"]:
        return content
    draws = content["sampled"]["draws"] if "sampled" in content else ()
    if model["name"] in ("smooth_signals", "log_degree"):
        model = model | {"keywords": model["keywords"] | {"standardize": False}}
    elif model["name"] == "graph_factor_analysis" and "relative_common_variance" in draws:
        model = model | {"name": "common_mode_graph"}
    else:
        return content
    return content | {"model": model, "fingerprint": None}  # which named the old model's code
