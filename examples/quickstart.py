"""Solve a regression exactly, learn a graph, check both against MCMC, and write their reports."""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes

from ppl_inference import cross_check, exact, learn_graph, report
from ppl_models import linear_regression, smooth_signals

# Disease progression of 442 patients (Efron, Hastie, Johnstone and Tibshirani), in raw units.
X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
post = exact(linear_regression, X, y)
print(post)

check = cross_check(post)
print(f"\nRegression: {check.verdict}. {check.reason}")
print("Wrote", report(check, "reports/regression.html", title="Diabetes progression"))

# Daily temperatures of 2025. The graph is learned from them alone; the map only draws it.
folder = Path(__file__).parent / "data" / "us_weather_2025"
stations = pd.read_csv(folder / "nodes.csv", index_col=0)
towns = stations["name"].str.replace(r" (AP|MUNI|RGNL|INTL|CO|FLD|\d+)\b.*", "", regex=True)
names = towns.where(~towns.duplicated(keep=False), stations["name"]).str.title()
readings = pd.read_csv(folder / "signals.csv", index_col=0).rename(columns=names)
stations = stations.rename(index=names)

graph = learn_graph(smooth_signals, readings).with_stability()
check = cross_check(graph)
print(f"\n{graph}\nGraph: {check.verdict}. {check.reason}")
drawing = {"coordinates": stations[["lon", "lat"]], "labels": stations["altitude_m"]}
print("Wrote", report(check, "reports/weather.html", title="US weather stations", **drawing))
