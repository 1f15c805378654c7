"""Real data whose outcomes are not Gaussian. Each function returns a model and its arguments."""

import measure  # noqa: F401  # it puts the tests' models on the path
import networkx as nx
import numpy as np
import pandas as pd
from multilevel import grouped
from problems import likelihoods as models


def _design(frame, *columns, intercept=True):
    """Dummies for the factors, and standardised numbers."""
    design = pd.get_dummies(frame[list(columns)], drop_first=True)
    design = design.apply(lambda x: x if x.dtype == bool else (x - x.mean()) / x.std())
    return (design.assign(one=1) if intercept else design).to_numpy(float)


def _is(column, value):
    return (column == value).to_numpy(int)


def cbpp():
    frame, groups = grouped("lme4", "cbpp", "herd")
    X = _design(frame.astype({"period": str}), "period")
    return models.binomial, X, groups, frame["size"].to_numpy(), frame["incidence"].to_numpy()


def epil():
    frame, groups = grouped("MASS", "epil", "subject")
    return models.poisson, _design(frame, "lbase", "trt", "lage", "V4"), groups, frame.y.to_numpy()


def contraception():
    frame, groups = grouped("mlmRev", "Contraception", "district")
    return models.binary, _design(frame, "age", "urban", "livch"), groups, _is(frame.use, "Y")


def verbagg():
    frame, groups = grouped("lme4", "VerbAgg", "id", "item")
    X = _design(frame, "Anger", "Gender", "btype", "situ")
    return models.binary, X, groups, _is(frame.r2, "Y")


def grouseticks():
    frame, groups = grouped("lme4", "grouseticks", "INDEX", "BROOD", "LOCATION")
    X = _design(frame.astype({"YEAR": str}), "YEAR", "HEIGHT")
    return models.poisson, X, groups, frame.TICKS.to_numpy(int)


def bacteria():
    frame, groups = grouped("MASS", "bacteria", "ID")
    return models.binary, _design(frame, "trt", "week"), groups, _is(frame.y, "y")


def guimmun():
    frame, groups = grouped("mlmRev", "guImmun", "mom", "comm")
    X = _design(frame, "kid2p", "mom25p", "ethn", "momEd", "rural", "pcInd81")
    return models.binary, X, groups, _is(frame.immun, "Y")


def wine():
    frame, groups = grouped("ordinal", "wine", "judge")
    X = _design(frame, "temp", "contact", intercept=False)
    return models.ordinal, X, groups, 5, frame.rating.to_numpy() - 1


def quine():
    frame, groups = grouped("MASS", "quine")
    X = _design(frame, "Eth", "Sex", "Age", "Lrn")
    return models.negative_binomial, X, groups, frame.Days.to_numpy()


def orthodont():
    frame, groups = grouped("nlme", "Orthodont", "Subject")
    return models.robust, _design(frame, "age", "Sex"), groups, frame.distance.to_numpy()


def brambles():
    frame = grouped("boot", "brambles")[0]
    counts = np.histogram2d(frame.x, frame.y, 16, [[0, 1], [0, 1]])[0]
    grid = nx.laplacian_matrix(nx.grid_2d_graph(16, 16)).astype(float)
    return models.disease_map, grid, counts.ravel().astype(int)


def sp500():
    return models.volatility, 1000, grouped("MASS", "SP500")[0].dat.to_numpy()[-1000:]


def insteval():
    frame, groups = grouped("lme4", "InstEval", "s", "d", "dept")
    return models.binary, _design(frame, "service"), groups, (frame.y > 3).to_numpy(int)


SUITE = cbpp, epil, contraception, verbagg, grouseticks, bacteria, guimmun
SUITE += wine, quine, orthodont, brambles, sp500
OUTCOMES = {f.__name__: f for f in (*SUITE, insteval)}
