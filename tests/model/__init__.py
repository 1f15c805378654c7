"""Tests of how a model and its arguments are read."""
