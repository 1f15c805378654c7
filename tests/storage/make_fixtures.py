"""Store each case with its answers, so that later releases are held to them.

    PYTHONPATH=tests python -m storage.make_fixtures 1 FOLDER   # with commit 6374487 installed
    PYTHONPATH=tests python -m storage.make_fixtures 2 FOLDER   # with commit 2813fe7
    PYTHONPATH=tests python -m storage.make_fixtures 3 FOLDER   # the graphs, which alone differ

The fixtures in the `format_` folders stand for files that users have. Never make them again.
"""

import json
import pickle
import sys
from pathlib import Path

import xarray as xr

from ppl_inference import analyze, cross_check, exact

from . import cases


def main(version, folder):
    folder.mkdir(exist_ok=True)
    names = [name for name in cases.NAMES if version < 3 or name not in cases.POSTERIORS]
    answers, results = {}, {name: cases.make(name) for name in names}
    for name, result in results.items():
        # Asked first, so that what a result has cached is stored too.
        answers[name] = {k: x.tolist() for k, x in cases.answers(name, result).items()}
        if version > 1:
            result.save(folder / f"{name}.npz")
        if version == 1 or name in ("areal", "streamed", "fit", "factor"):
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(result))
    if version == 1:
        others = {
            "structure": analyze(cases.multilevel, cases.GROUP, cases.X, cases.Y),
            "check": cross_check(results["plain"], **cases.RUN),
            "graph_check": cross_check(results["smooth"]),
        }
        X, y = cases.X[cases.FITTED], cases.Y[cases.FITTED]
        labelled = xr.DataArray(X, dims=["t", "f"]), xr.DataArray(y, dims="t")
        (folder / "xarray.pickle").write_bytes(pickle.dumps(exact(cases.from_xarray, *labelled)))
        for name, other in others.items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(other))
            answers[name] = {"text": repr(other)}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in answers.items())
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
