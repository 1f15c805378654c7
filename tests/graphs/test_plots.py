"""The network and the weight matrix: names, colours, order and signs."""

from dataclasses import replace
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from graph_problems import field
from matplotlib.colors import to_hex
from matplotlib.text import Text
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial.distance import pdist

from ppl_inference import exact, learn_graph, plots, report
from ppl_inference.diagnostics.figures import ORANGE
from ppl_inference.graphs.layout import cluster_order, page_layout
from ppl_inference.graphs.node_values import PALETTE, RARE, UNLABELLED
from ppl_models import linear_regression, log_degree

NAMES = list("abcdefghijkl")


@pytest.fixture(scope="module")
def fit():
    return learn_graph(log_degree, pd.DataFrame(field(12, 12), columns=NAMES), degree=3)


def with_graph(fit, graph, name="node number {}"):
    """The fit, with a networkx graph in place of its own."""
    n = len(graph)
    return replace(
        fit,
        laplacian=nx.laplacian_matrix(graph).astype(float),
        nodes=tuple(map(name.format, range(n))),
        signals=np.random.default_rng(0).normal(size=(5, n)),
        node_scales=np.ones(n),
    )


def planted(clusters, size):
    """Shuffled clusters, joined by lighter edges, and the cluster of each node."""
    rng, n = np.random.default_rng(0), clusters * size
    cluster = rng.permutation(n) // size
    members = np.argsort(cluster).reshape(clusters, size)
    source = np.tile(np.arange(n), 5)
    inside = members[cluster[source[n:]], rng.integers(size, size=4 * n)]
    target = np.concatenate([rng.integers(n, size=n), inside])
    weight = rng.uniform(0.5, 1, 5 * n) * np.where(cluster[source] == cluster[target], 1, 0.1)
    weights = sparse.csr_array((weight * (source != target), (source, target)), shape=(n, n))
    return weights + weights.T, cluster


def legend(fig):
    return [text.get_text() for box in fig.legends for text in box.get_texts()]


def node_colours(fig):
    return [to_hex(colour) for colour in fig.axes[0].collections[-1].get_facecolors()]


def row_names(fig):
    return [text.get_text() for text in fig.axes[0].get_yticklabels()]


def assert_apart_and_inside(fig, texts):
    fig.set_dpi(288)  # at which text is not rounded to whole pixels by much
    fig.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(fig.bbox.contains(*corner) for box in boxes for corner in box.get_points())


@pytest.mark.parametrize(
    ("graph", "fewest"),
    [
        (nx.cycle_graph(30), 24),
        (nx.empty_graph(12), 12),
        (nx.barabasi_albert_graph(700, 2, seed=0), 30),
    ],
)
def test_names_do_not_overlap_or_leave_the_figure(fit, graph, fewest):
    fig = plots.network(with_graph(fit, graph), labels=np.arange(len(graph)) % 3)
    texts = fig.axes[0].texts
    assert len(texts) >= fewest
    assert_apart_and_inside(fig, [*texts, *fig.legends[0].get_texts()])


def test_the_best_connected_node_is_named_where_there_is_room_for_few(fit):
    star = nx.empty_graph(40)
    star.add_edges_from((39, leaf) for leaf in range(39))
    places = np.vstack([[[-1, -1], [1, 1]], np.zeros((38, 2))])
    names = {text.get_text() for text in plots.network(with_graph(fit, star), places).axes[0].texts}
    assert names == {"node number 0", "node number 1", "node number 39"}


def test_every_row_of_the_matrix_is_named_legibly(fit):
    graph = with_graph(fit, nx.path_graph(85))
    fig = plots.weights(graph, labels=np.arange(85))
    assert sorted(row_names(fig)) == sorted(graph.nodes)
    assert_apart_and_inside(fig, fig.axes[0].get_yticklabels())


@pytest.mark.parametrize(("clusters", "size"), [(5, 12), (8, 500)])
def test_planted_clusters_are_contiguous(clusters, size):
    weights, cluster = planted(clusters, size)
    order = cluster_order(weights)
    assert sorted(order) == list(range(clusters * size))
    assert np.count_nonzero(np.diff(cluster[order])) == clusters - 1


def test_separate_parts_do_not_overlap_and_isolated_nodes_come_last():
    graph = nx.disjoint_union_all([nx.empty_graph(9), nx.path_graph(2), *[nx.cycle_graph(7)] * 2])
    weights = nx.to_scipy_sparse_array(graph, dtype=float)
    assert list(cluster_order(weights)[-9:]) == list(range(9))
    places = page_layout(weights, np.zeros((3, len(graph))))
    part = csgraph.connected_components(weights)[1]
    assert pdist(places)[pdist(part[:, None]) > 0].min() > 0.08 * np.ptp(places, axis=0).max()


def test_labels_are_aligned_by_node_and_colour_both_plots(fit):
    labels = pd.Series(["x"] * 4 + ["y"] * 7 + [None], NAMES)
    wanted = [PALETTE[0]] * 4 + [PALETTE[1]] * 7 + [UNLABELLED]
    for given in labels[::-1], dict(labels[:-1]), list(labels), labels.astype("category"):
        fig = plots.network(fit, labels=given)
        assert node_colours(fig) == wanted
        assert legend(fig)[1:] == ["x", "y", "no label"]
    fig = plots.weights(fit, labels)
    assert row_names(fig) == row_names(plots.weights(fit))
    strip = fig.axes[0].child_axes[0].images[0].get_array()[:, 0]
    assert list(map(to_hex, strip.data)) == [wanted[NAMES.index(row)] for row in row_names(fig)]


def test_the_rarest_of_many_labels_share_a_colour(fit):
    fig = plots.network(with_graph(fit, nx.path_graph(14)), labels=[*NAMES, "l", "l"])
    assert legend(fig)[-2:] == ["l", "2 other labels"]
    assert node_colours(fig).count(RARE) == 2


def test_a_few_numbers_are_categories_and_many_are_a_scale(fit):
    assert legend(plots.weights(fit, [10, 2.0, np.nan] * 4)) == ["2", "10", "no label"]
    fig = plots.network(fit, labels=[*range(11), np.inf])
    assert fig.axes[1].get_xlim() == (0, 10)
    assert node_colours(fig)[-2:] == ["#fde725", UNLABELLED]
    assert legend(plots.weights(fit, [None] * 12)) == ["no label"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"labels": ["x"] * 3}, r"labels has shape \(3,\); give one .* 12 nodes"),
        ({"labels": "sector"}, "labels is a str; give one"),
        ({"labels": pd.Series(NAMES)}, "labels has no entry for the node 'a'; index it by node"),
        ({"labels": pd.Series([1, 2], ["b", "b"])}, "labels has several entries for the node 'b'"),
        ({"labels": {"c": [1, 2]}}, "labels has a list for the node 'c'"),
        ({"coordinates": [["x", "y"]] * 12}, "coordinates is not a table of numbers; give"),
        ({"coordinates": [[0, np.nan]] * 12}, "coordinates is not finite for the node 'a'"),
    ],
)
def test_bad_input_names_the_argument_and_the_remedy(fit, tmp_path, keywords, message):
    with pytest.raises(ValueError, match=message):
        report(fit, tmp_path / "page.html", **keywords)


def test_labels_are_only_for_graphs(tmp_path):
    post = exact(linear_regression, [1, 2, 4, 5, 7], [1, 3, 2, 5, 6])
    with pytest.raises(ValueError, match="labels colours the nodes of a graph"):
        report(post, tmp_path / "page.html", labels=["x"])


def test_labels_reach_both_plots_of_the_page_as_text(fit, tmp_path):
    path = report(fit, tmp_path / "page.html", labels=["<script>", "$x^$", "_y", "気温"] * 3)
    page = path.read_text(encoding="utf-8")
    assert "<script>" not in page
    for text in "&lt;script&gt;", "$x^$", "_y", "気温":
        assert page.count(f">{text}</text>") == 2


def test_negative_edges_have_their_own_colour_and_legend_entry(fit):
    path = with_graph(fit, nx.path_graph(5), "{}")
    signed = replace(path, negative=np.array([1 * 5 + 2]))
    stable = {"stability": -path.laplacian}
    for draw, more in [
        (plots.network, {}),
        (plots.weights, {}),
        (plots.edges, {}),
        (plots.edges, stable),
    ]:
        assert "negative" not in " ".join(legend(draw(replace(path, **more))))
        assert "negative" in " ".join(legend(draw(replace(signed, **more))))
    lines = plots.network(signed).axes[0].collections[0].get_colors()
    assert [to_hex(colour) == ORANGE for colour in lines] == [False, True, False, False]
    fig = plots.weights(signed)
    rows = np.nonzero(fig.axes[0].images[1].get_array().filled(0))[0]
    assert {row_names(fig)[row] for row in rows} == {"1", "2"}
    fig = plots.edges(signed)
    (bar,) = [bar for bar in fig.axes[0].patches if to_hex(bar.get_facecolor()) == ORANGE]
    assert row_names(fig)[round(bar.get_center()[1])] == "1 – 2"
