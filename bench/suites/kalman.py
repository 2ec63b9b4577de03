"""The Kalman log-likelihood and smoother, for dense models, constant or varying, with and without gaps."""

from functools import partial

import numpy as np

from bench.case import OURS, Case, Inputs, Job, Target


def matrices(states, observed=1, varying=()):
    """The errors of several observed variables are correlated."""
    rng = np.random.default_rng(states)
    root = rng.normal(size=(states, states)) / np.sqrt(states)
    turn = np.linalg.qr(rng.normal(size=(states, states)))[0]
    return {
        "transition": (0.95 * turn).tolist(),
        "observation": rng.normal(size=(observed, states)).tolist(),
        "state_cov": (0.1 * root @ root.T).tolist(),
        "obs_cov": (0.7 * np.eye(observed) + 0.3).tolist(),
        "varying": list(varying),
    }


def series(steps, gaps, observed):
    import pandas as pd

    rng, shape = np.random.default_rng(1), (steps, observed)
    y = np.where(rng.random(shape) < gaps, np.nan, rng.normal(size=shape))
    return pd.DataFrame(y, columns=["y", *(f"y{i}" for i in range(1, observed))]).reset_index(names="t")


def over_time(data, varying, **model):
    """The observations, and the matrices. Those that vary are scaled by a wave, along a first axis."""
    wave = 1 + 0.03 * np.sin(data["t"].to_numpy())[:, None, None]
    y = np.array(data.drop(columns="t"), order="C")
    return y, {name: wave * matrix if name in varying else np.array(matrix) for name, matrix in model.items()}


def ours(data, smooth, **model):
    import hbcore as hb

    y, model = over_time(data, **model)
    model = hb.StateSpace(**model, initial_cov=1)
    if smooth:
        return lambda: model.smooth(y), lambda states: {"mean": states.mean[50, 0], "var": states.cov[50, 0, 0]}
    return lambda: model.loglik(y), lambda loglik: {"loglik": loglik}


def with_statsmodels(data, smooth, **model):
    from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

    y, given = over_time(data, **model)
    m = given["transition"].shape[-1]
    model = KalmanSmoother(y.shape[1], m, selection=np.eye(m))
    model.bind(y)
    for name, matrix in given.items():
        model[name.replace("observation", "design")] = np.moveaxis(matrix, 0, 2) if matrix.ndim == 3 else matrix
    model.initialize_known(np.zeros(m), np.eye(m))

    def figures(states):
        return {"mean": states.smoothed_state[0, 50], "var": states.smoothed_state_cov[0, 0, 50]}

    if smooth:
        return partial(model.smooth, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV), figures
    return model.loglike, lambda loglik: {"loglik": loglik}


WITH_R = """function(data, smooth, transition, observation, state_cov, ...) {
  y <- data$y
  m <- nrow(transition)
  model <- list(T = transition, Z = c(observation), h = 1, V = state_cov, a = numeric(m), P = diag(m), Pn = diag(m))
  if (smooth) {
    return(list(function() KalmanSmooth(y, model), function(s) list(mean = s$smooth[51, 1], var = s$var[51, 1, 1])))
  }
  n <- sum(!is.na(y))
  list(function() KalmanLike(y, model), function(k) list(loglik = -n / 2 * (log(2 * pi / k$s2) + 2 * k$Lik + k$s2)))
}"""

JOBS = [Job(OURS, ours), Job("statsmodels", with_statsmodels, ["statsmodels"]), Job("R", WITH_R)]


VARYING = {"": [], "-regressors": ["observation"], "-varying": ["transition", "observation", "state_cov", "obs_cov"]}


def kalman_case(smooth, states, gaps, observed=1, kind=""):
    """R has only constant matrices and one observed variable."""
    name = f"{'smooth' if smooth else 'loglik'}-{states}{f'x{observed}' * (observed > 1)}{kind}{'-gaps' * (gaps > 0)}"
    data = partial(series, 100_000 if states == 1 else 20_000, gaps, observed)
    inputs = Inputs(data, {"smooth": smooth, **matrices(states, observed, VARYING[kind])})
    jobs = JOBS[:2] if observed > 1 or kind else JOBS
    targets = [Target(10, "statsmodels")] + [Target(2, "R")] * (states == 1)
    return Case(name, inputs, jobs, targets, quick=["R"] if name == "loglik-1-gaps" else False)


SHAPES = [(m, gaps) for m in (1, 2, 5, 10) for gaps in (0, 0.1)]
SHAPES += [(10, 0.1, 1, "-regressors"), (10, 0.1, 1, "-varying"), (10, 0.1, 4), (10, 0.1, 4, "-varying")]
SHAPES += [(10, 0.1, 10), (10, 0.1, 10, "-varying")]
CASES = [kalman_case(smooth, *shape) for smooth in (False, True) for shape in SHAPES]
