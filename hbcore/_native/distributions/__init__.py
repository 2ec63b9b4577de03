"""Densities, tails and draws."""
