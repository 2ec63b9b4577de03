"""Stochastic volatility: its state, its moves and their sampler."""
