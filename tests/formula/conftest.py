import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 48
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 5, n),
            "f": rng.permutation(np.resize(["p", "q", "r"], n)),
            "g": rng.permutation(np.resize([308, 7, 12, 1000], n)),
            "h": rng.permutation(np.resize(["u", "v"], n)),
        }
    )
