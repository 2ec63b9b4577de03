"""Marginal likelihoods of mixed models, and their optimiser."""
