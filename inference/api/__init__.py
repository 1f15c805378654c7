"""The public calls and the results that they return."""
