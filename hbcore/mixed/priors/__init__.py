"""Priors, and the heavy-tailed laws that are written as priors on scales."""
