"""The covariance structures of a term. Each is one short file, and is named in `hbcore/formula/structures.py`."""
