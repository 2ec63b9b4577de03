"""The table of a model's parameters, the values that the user holds, and coordinates for those that are free."""
