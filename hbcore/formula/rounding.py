"""R's round and signif."""

import numpy as np

from .values import Value, numeric, whole_number


def round_decimals(x: Value, digits: Value = 0) -> np.ndarray:
    """The nearer of the two floats that have so many decimals, and the even one in a tie (R's help on Round).

    NumPy rounds x * 10^digits, and the product can create a tie: it makes 0.2 of 0.15, which is stored as 0.1499...
    """
    x, digits = numeric(x), whole_number(digits, "digits", -20, 20)
    size, power = np.abs(x), 10.0**digits
    units = np.floor(size * power)
    below, above = units / power, np.ceil(size * power) / power
    goes_up = (above - size < size - below) | ((above - size == size - below) & (units % 2 == 1))
    has_more_digits = digits + (np.frexp(size)[1] - 0.5) * np.log10(2) <= 15
    return np.where(has_more_digits | (digits == 0), np.copysign(np.where(goes_up, above, below), x), x)


def round_significant(x: Value, digits: Value = 6) -> np.ndarray:
    x = numeric(x)
    decimals = whole_number(digits, "digits", 1, 22) - 1 - np.floor(np.log10(np.where(x == 0, 1, np.abs(x))))
    power = 10.0 ** np.abs(decimals)
    return np.where(decimals > 0, np.rint(x * power) / power, np.rint(x / power) * power)
