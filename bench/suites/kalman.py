"""The Kalman log-likelihood and smoother, for dense models, with and without a tenth of the values missing."""

from functools import partial

import numpy as np

from bench.case import OURS, Case, Inputs, Job, Target


def matrices(states):
    rng = np.random.default_rng(states)
    root = rng.normal(size=(states, states)) / np.sqrt(states)
    turn = np.linalg.qr(rng.normal(size=(states, states)))[0]
    return {
        "transition": (0.95 * turn).tolist(),
        "observation": rng.normal(size=(1, states)).tolist(),
        "state_cov": (0.1 * root @ root.T).tolist(),
    }


def series(steps, gaps):
    import pandas as pd

    rng = np.random.default_rng(1)
    return pd.DataFrame({"t": range(steps), "y": np.where(rng.random(steps) < gaps, np.nan, rng.normal(size=steps))})


def ours(data, smooth, **model):
    import hbcore as hb

    y, model = data["y"].to_numpy(), hb.StateSpace(**model, obs_cov=1, initial_cov=1)
    if smooth:
        return lambda: model.smooth(y), lambda states: {"mean": states.mean[50, 0], "var": states.cov[50, 0, 0]}
    return lambda: model.loglik(y), lambda loglik: {"loglik": loglik}


def with_statsmodels(data, smooth, transition, observation, state_cov):
    from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

    m = len(transition)
    model = KalmanSmoother(1, m, selection=np.eye(m), obs_cov=np.eye(1))
    model.bind(data["y"].to_numpy(copy=True))
    model["transition"], model["design"], model["state_cov"] = map(np.array, (transition, observation, state_cov))
    model.initialize_known(np.zeros(m), np.eye(m))

    def figures(states):
        return {"mean": states.smoothed_state[0, 50], "var": states.smoothed_state_cov[0, 0, 50]}

    if smooth:
        return partial(model.smooth, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV), figures
    return model.loglike, lambda loglik: {"loglik": loglik}


WITH_R = """function(data, smooth, transition, observation, state_cov) {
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


def kalman_case(smooth, states, gaps):
    name = f"{'smooth' if smooth else 'loglik'}-{states}{'-gaps' if gaps else ''}"
    inputs = Inputs(partial(series, 100_000 if states == 1 else 20_000, gaps), {"smooth": smooth, **matrices(states)})
    targets = [Target(10, "statsmodels")] + [Target(2, "R")] * (states == 1)
    return Case(name, inputs, JOBS, targets, quick=["R"] if name == "loglik-1-gaps" else False)


CASES = [kalman_case(smooth, m, gaps) for smooth in (False, True) for m in (1, 2, 5, 10) for gaps in (0, 0.1)]
