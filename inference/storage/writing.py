"""Turn a result into the content of a file or of a pickle."""

from ..errors import warn
from ..graphs.fit import LearnedGraph
from ..posteriors.fitted import Fitted
from .archive import FORMAT, LIBRARY, Stored
from .graph import graph_content
from .models import model_content
from .outline import outline_content
from .posterior import Content, posterior_content
from .values import encode, tagged


def stored_posterior(post: Fitted, kind: str, *, for_pickle: bool) -> Stored:
    """A pickle has the model, so it needs no outline, and the model is not run to make one."""
    call = post.layout
    built_in = model_content(call.model)["built_in"]
    post.doubt_the_model()
    if built_in and not for_pickle:
        call.watch.verify(call.model)  # the bound arguments must still be those of the fit
    content = posterior_content(post, model_is_left_out=not (for_pickle or built_in))
    if not for_pickle:
        content["outline"] = outline_content(post)
    return _stored(kind, content, for_pickle)


def stored_graph(graph: LearnedGraph, *, for_pickle: bool) -> Stored:
    stored = _stored("graph", graph_content(graph), for_pickle)
    if for_pickle:
        return stored
    metadata = stored.metadata
    if any(tagged(metadata["readings"], "absent")):
        warn(
            "the file holds neither .readings nor .signals, which are in Dask. Store them with "
            "Dask if you need them; the graph and .denoise() do not."
        )
    for key, part in [("nodes", metadata["nodes"]), *metadata["model"]["keywords"].items()]:
        if any(not node.get("is_tuple") for node in tagged(part, "absent", "record")):
            warn(
                f"{key} holds objects of your own class, and the file holds only stand-ins for "
                "them. Use numbers, text, tuples or dates, or pickle the result."
            )
    return stored


def _stored(kind: str, content: Content, for_pickle: bool) -> Stored:
    header = {"library": LIBRARY, "format": FORMAT, "kind": kind}
    return encode(header | content, for_pickle=for_pickle)
