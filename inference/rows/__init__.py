"""The Gaussian sites of a model as whitened, compressed rows."""
