"""Passes over a pedigree."""
