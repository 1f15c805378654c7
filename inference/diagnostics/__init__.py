"""The cross-check, ArviZ, plots and the report."""
