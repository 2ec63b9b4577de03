import numpy as np
import pytest

from hbcore._report import Report, format_number


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (251.4051, None, "251.4"),
        (-0.00123456, None, "-0.001235"),
        (9.99996, None, "10.00"),
        (118866.9, None, "118867"),
        (2.514e-7, None, "2.514e-07"),
        (2.514e11, 6.8e9, "2.514e+11"),
        (1e9 + 251.405, 6.8, "1000000251.4"),
        (1.5, np.nan, "1.500"),
        (-0.0, None, "0"),
        (np.inf, None, "inf"),
    ],
)
def test_numbers_read_well_in_any_units(value, error, text):
    assert format_number(value, error) == text


def test_text_aligns_labels_left_and_numbers_on_the_point():
    report = Report().heading("Fit").line("3 rows").heading("Effects")
    report.table({"": ["a", "slope", "c"], "mean": [251.4, np.float32(-0.5), None], "n": [1, 20, 300]})
    assert str(report).splitlines() == [
        "Fit",
        "3 rows",
        "",
        "Effects",
        "            mean    n",
        " a      251.4       1",
        " slope   -0.5000   20",
        " c                300",
    ]


def test_users_text_stays_text():
    label = "<b>&\n\x1b"
    report = Report().heading(label).line(label).table([(label, [label])])
    assert report._repr_html_().count(r"&lt;b&gt;&amp;\n\x1b") == 4
    assert str(report).count(r"<b>&\n\x1b") == 4
