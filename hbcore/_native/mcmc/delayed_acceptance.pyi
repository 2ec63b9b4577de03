class DelayedAcceptance:
    n_terms: int
    n_evaluations: int
    def __init__(self, size: int, least_rounds: int = 1, most_rounds: int = 1000, cost: float = ...) -> None: ...
