"""The distributions of a mixed model's response."""
