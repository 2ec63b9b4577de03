"""Priors, and the heavy-tailed distributions that are written as priors on scales."""
