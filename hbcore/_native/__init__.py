"""Compiled algorithms, one to a module."""
