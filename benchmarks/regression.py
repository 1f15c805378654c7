"""`exact` and `update` beside BLAS, scikit-learn and river; and the certified digits."""

import json
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import SHARED, fresh, peak_mb, row, run_sections, seconds, table, warm

from ppl_inference import exact
from ppl_models import linear_regression


def own(X, y=None):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([X.shape[1]]))
    b = numpyro.sample("b", dist.Normal(0, 10))
    numpyro.sample("y", dist.Normal(X @ w + b, 1.0), obs=y)


MODELS = {"linear_regression": linear_regression, "own X @ w + b": own}


def data(rows, columns, origin=0.0):
    rng = np.random.default_rng(rows)
    X = rng.normal(origin, 1, (rows, columns))
    return X, X @ rng.normal(size=columns) + rng.normal(size=rows)


def first_call(name, rows, columns):
    X, y = data(int(rows), int(columns))
    job = lambda: exact(MODELS[name], X, y).mean["w"]  # noqa: E731
    print(json.dumps(seconds(job) - warm(job, 3)))


def batch():
    from sklearn.linear_model import BayesianRidge

    table(
        "Rows × columns",
        "Model",
        "Warm, ms",
        "× XᵀX",
        "BayesianRidge ÷ ours",
        "Peak ÷ X",
        "First call adds, s",
    )
    shapes = [(10**5, 100), (10**6, 50), (20_000, 1000), (200, 5000), (500, 10), (30_000, 300)]
    for rows, columns, origin in [*((*s, 0) for s in shapes), (10**5, 100, 1000)]:
        X, y = data(rows, columns, origin)
        floor = warm(lambda: X.T @ X if rows > columns else X @ X.T, 7)
        peer = warm(lambda: BayesianRidge().fit(X, y), 2)
        for name, model in MODELS.items():
            job = lambda: exact(model, X, y).mean["w"]  # noqa: E731
            ours, size = warm(job, 7), f"{rows:,} × {columns:,}" + ", far from 0" * bool(origin)
            first = fresh(__file__, "first", name, str(rows), str(columns))
            row(
                size,
                name,
                ours * 1e3,
                ours / floor,
                peer / ours,
                peak_mb(job) * 1e6 / X.nbytes,
                first,
            )


def stream():
    from river.linear_model import BayesianLinearRegression

    X, y = data(20_000, 100)
    records, peer = [dict(enumerate(x)) for x in X[:3000].tolist()], BayesianLinearRegression()
    river = warm(lambda: [peer.learn_one(x, v) for x, v in zip(records, y, strict=False)]) / 3000
    table(
        "Model",
        "One row, µs",
        "× river",
        "1,000 rows, µs a row",
        "river ÷ ours",
        "Predict and update, µs",
    )
    for name, model in MODELS.items():
        start = exact(model, X[:500], y[:500])

        def run(batches, predict=False):
            post = start
            for x, v in batches:
                if predict:
                    post.predict(x).std["y"]
                post = post.update(x, v)
            return post.mean["w"]

        one = warm(lambda: run(zip(X[:3000], y, strict=False))) / 3000
        many = warm(lambda: run(zip(np.split(X, 20), np.split(y, 20), strict=True))) / 20_000
        both = warm(lambda: run(zip(X[:100], y, strict=False), predict=True), 2) / 100
        row(name, one * 1e6, one / river, many * 1e6, river / many, both * 1e6)
    row("river learn_one", river * 1e6, 1, "", "", "")


def digits():
    certified = json.loads((SHARED / "nist" / "certified.json").read_text())
    flat = {"prior_scale": np.inf, "noise_scale": 1.0, "intercept": False}
    table("NIST set", "One batch", "Row by row")
    for name, facts in certified.items():
        y, *columns = np.loadtxt(SHARED / "nist" / f"{name}.csv", delimiter=",", skiprows=1).T
        X = (
            np.column_stack([y**0, *columns])
            if name == "Longley"
            else columns[0][:, None] ** facts["powers"]
        )
        post = exact(linear_regression, X[:0], y[:0], **flat)
        for x, value in zip(X, y, strict=True):
            post = post.update(x, value)
        errors = [
            abs(p.mean["w"] / np.array(facts["estimate"], float) - 1).max()
            for p in (exact(linear_regression, X, y, **flat), post)
        ]
        row(name, *(f"{-np.log10(max(e, 1e-15)):.1f}" for e in errors))


if __name__ == "__main__":
    if sys.argv[1:2] == ["first"]:
        first_call(*sys.argv[2:])
    else:
        run_sections({"batch": batch, "stream": stream, "digits": digits})
