"""Benchmarks beside other programs. Run `python -m bench --help`; docs/performance.md gives the method."""
