"""Memory, vector loops, elementary functions, random streams and codes."""
