class Pattern:
    size: int
    border: int
    n_values: int
    n_supernodes: int
    widest: int
    cost: float
