"""Kalman filters and smoothers."""
