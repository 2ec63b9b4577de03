import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore as hb
from hbcore.mcmc import Posterior, Run, Variable


def normal_posterior(*variables, **replaced):
    rng = np.random.default_rng(0)
    return Posterior(Run(variables, {v.name: rng.normal(size=(4, 300, *v.shape)) for v in variables} | replaced))


@pytest.fixture
def post():
    return normal_posterior(
        Variable("beta", (2,), [["Intercept", "<i>"]]),
        Variable("sigma"),
        Variable("corr", (3, 3), ["abc", "abc"], matrix="correlation", constant=np.eye(3, k=2)),
        Variable("cov", (2, 2), matrix="symmetric"),
        Variable("u", (2, 1), lambda: [[308, 309], None], latent=True),
    )


def test_summary_shows_the_free_entries_by_label(post):
    assert post.summary().index.tolist() == [
        *["beta[Intercept]", "beta[<i>]", "sigma", "corr[a, b]", "corr[b, c]"],
        *["cov[0, 0]", "cov[0, 1]", "cov[1, 1]"],
    ]
    assert post.summary(["u", "sigma"]).index.tolist() == ["u[308, 0]", "u[309, 0]", "sigma"]
    assert post.summary([]).empty
    assert post.labels("u") == [[308, 309], [0]]


def test_summary_values(post):
    x = post["corr"][..., 1, 2]
    row = post.summary("corr", quantiles=[0.1, 0.995]).loc["corr[b, c]"]
    assert row.index.tolist() == ["mean", "sd", "10%", "99.5%", "mcse", "ess_bulk", "ess_tail", "r_hat"]
    assert_allclose(row, [x.mean(), x.std(ddof=1), *np.quantile(x, [0.1, 0.995]), *hb.diagnose(x)])
    assert_allclose(post.sd("corr"), post["corr"].std(axis=(0, 1), ddof=1))
    assert post.mean("sigma") == pytest.approx(post["sigma"].mean())
    assert post.summary(quantiles=()).shape == (8, 6)
    with pytest.raises(ValueError, match="quantiles"):
        post.summary(quantiles=[95])


def test_look_up(post):
    assert list(post) == list(post.names) == ["beta", "sigma", "corr", "cov", "u"]
    assert "u" in post
    assert "v" not in post
    with pytest.raises(KeyError, match="did you mean 'sigma'"):
        post["Sigma"]
    with pytest.raises(ValueError, match="read-only"):
        post["sigma"][0, 0] = 1


def test_pickling_keeps_lazy_labels(post):
    copy = pickle.loads(pickle.dumps(post))
    assert_array_equal(copy["u"], post["u"])
    assert copy.summary(copy.names).equals(post.summary(post.names))


def test_labels_are_not_made_until_shown():
    post = normal_posterior(Variable("x"), Variable("u", (3,), lambda: ["ab"], latent=True))
    assert "Not shown: u" in str(post)
    with pytest.raises(ValueError, match="labels of u"):
        post.summary("u")


def test_printing(post):
    (line,) = (line for line in str(post).splitlines() if "sigma" in line)
    row = post.summary().loc["sigma"].drop("mcse")
    assert_allclose([float(cell) for cell in line.split()[1:]], row, rtol=1e-3)
    assert "beta[&lt;i&gt;]" in post._repr_html_()
    assert "... 60 more" in str(normal_posterior(Variable("x", (100,))))


def test_stuck_and_broken_draws_are_unmixed_but_a_settled_discrete_variable_is_not():
    x = np.random.default_rng(1).normal(size=(4, 300, 5))
    x[0, :, 0] += 2
    x[..., 2] = 3
    x[0, 0, 3:] = np.nan, np.inf
    post = normal_posterior(Variable("x", (5,)), Variable("k", discrete=True), x=x, k=np.ones((4, 300)))
    assert post.unmixed() == ["x[2]", "x[3]", "x[4]", "x[0]"]
    assert "have not mixed for x[2], x[3], x[4], x[0]" in str(post)


def test_printing_needs_no_slow_imports():
    code = """
import sys, numpy as np
from hbcore.mcmc import Posterior, Run, Variable
str(Posterior(Run([Variable("x")], {"x": np.random.default_rng(0).random((4, 500))})))
print(*{"pandas", "tqdm", "scipy.stats", "psutil"} & set(sys.modules), end="")
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == ""
