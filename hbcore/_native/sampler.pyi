from hbcore._native.rng import Stream

class Sampler:
    n_parameters: int
    n_latent: int
    def __init__(self, stream: Stream, n_parameters: int, n_latent: int = 0) -> None: ...
    def cancel(self) -> None: ...
