"""Writes numbers so that they are readable at any reward scale."""

import math

_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-4, 1e9


def format_number(value: float, magnitude: float | None = None, signed: bool = False) -> str:
    """
    At least three significant digits and thousands separators, with an exponent only outside 1e-4 to 1e9.

    :param magnitude: Sets the decimals in place of ``value``, so that related numbers have the same ones
    :param signed: Whether a positive value gets a plus sign
    """
    if math.isnan(value):
        return "–"
    magnitude, sign = abs(value if magnitude is None else magnitude), "+" * signed
    if not 0 < magnitude < math.inf:
        return f"{value:{sign}z,.2f}"
    if not _MIN_FIXED_POINT <= magnitude < _MAX_FIXED_POINT:
        # As many more digits as the value is larger than the magnitude
        extra_digits = min(int(math.log10(max(abs(value) / magnitude, 1))), 6)
        return f"{value:{sign}z.{2 + extra_digits}e}"
    decimals = max(2 - math.floor(math.log10(magnitude)), int(magnitude < 1000))
    return f"{value:{sign}z,.{decimals}f}"
