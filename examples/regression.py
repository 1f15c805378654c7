"""Which predictors of diabetes progression earn their place? (Data: Efron et al., 2004.)"""

from sklearn.datasets import load_diabetes

from ppl_inference import compare, exact
from ppl_models import linear_regression

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
choices = {"bmi": ["bmi"], "five": ["sex", "bmi", "bp", "s3", "s5"], "all": list(X.columns)}
fits = {name: exact(linear_regression, X[columns], y) for name, columns in choices.items()}

print(compare(fits))
print(fits["five"].summary())
low, high = fits["five"].predict(X.head(1)).interval(0.9)["y"]
print(f"First patient: {y[0]:.0f} observed, 90% interval {low[0]:.0f} to {high[0]:.0f}")
