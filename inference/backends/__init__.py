"""The public calls that turn a model and its data into a result."""
