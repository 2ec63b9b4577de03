"""Each module here is a suite: a docstring and a list of `CASES`."""
