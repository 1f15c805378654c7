"""Labels of every pandas kind reach the summary and netCDF, and come back."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from diagnostics.cases import line, line_answer, line_data

from ppl_inference import exact

X, Y = line_data(rows=2, columns=2)
DAYS = pd.date_range("2024", periods=2)
LABELS = {
    "levels": (pd.MultiIndex.from_product([["lag"], [1, 2]]), ["(lag, 1)", "(lag, 2)"]),
    "dates": (DAYS, ["2024-01-01", "2024-01-02"]),
    "zoned": (DAYS.tz_localize("UTC"), [f"2024-01-0{day} 00:00:00+00:00" for day in (1, 2)]),
    "periods": (pd.period_range("2020", periods=2, freq="M"), ["2020-01", "2020-02"]),
    "durations": (pd.to_timedelta([1, 2], "D"), ["1 days 00:00:00", "2 days 00:00:00"]),
    "intervals": (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"]),
    "categories": (pd.CategoricalIndex(["b", "a"]), ["b", "a"]),
    "mixed": (pd.Index(["age", 1]), ["age", "1"]),
    "alike as text": (pd.Index(["1", 1]), ["'1'", "1"]),
    "booleans": (pd.Index([False, True]), ["False", "True"]),
    "missing": (pd.Index(["a", None], dtype=object), ["a", "None"]),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_survive(kind, tmp_path):
    labels, text = LABELS[kind]
    post = exact(line, pd.DataFrame(X, index=labels, columns=labels), Y)
    table = post.summary(sites="w")
    assert list(table.index) == [f"w[{label}]" for label in text]
    np.testing.assert_allclose(table["mean"], line_answer(X, Y)[0], rtol=1e-9)
    groups = dict.fromkeys(["prior", "predictive", "log_likelihood", "log_prior"], False)
    tree = post.to_arviz(draws=10, **groups)
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "tree.nc", engine="h5netcdf") as back:
        expected = list(labels) if kind in ("dates", "durations", "booleans") else text
        assert list(back["posterior/w"].indexes["X_column"]) == expected
        assert list(back["observed_data/y"].indexes["row"]) == expected
        np.testing.assert_array_equal(back["posterior/w"], tree["posterior/w"])
