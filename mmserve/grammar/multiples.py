"""EBNF for the multiples of a number, such as 0.01, in a range."""

from fractions import Fraction

MAX_MULTIPLES = 1000  # At most this many are listed one by one.
_DIGITS = 15  # A JSON parser that uses doubles keeps this many digits.


def multiples_rule(step: Fraction, low: int | None, high: int | None) -> str | None:
    """Matches `low * step` to `high * step`. Returns None if there is no compact rule."""
    places = next((n for n in range(_DIGITS) if (step * 10**n).denominator == 1), None)
    if places is None:
        return None
    # From here on, numbers are integers in units of the last decimal place.
    unit = int(step * 10**places)
    largest = (10**_DIGITS - 1) // unit
    low = -largest if low is None else max(low, -largest)
    high = largest if high is None else min(high, largest)
    options = []
    for sign, lower, upper in (("", max(low, 0), high), ('"-" ', max(-high, 1), -low)):
        if lower <= upper:
            if not (rule := _unsigned(lower * unit, upper * unit, unit, places)):
                return None
            options.append(f"{sign}({rule})")
    return " | ".join(options) or None


def _unsigned(low: int, high: int, unit: int, places: int) -> str | None:
    # A multiple of 25 is recognised by its last two digits, so the digits before them are free.
    width = next((n for n in range(places, _DIGITS) if 10**n % unit == 0), None)
    if width is None or (unit > 1 and 10**width // unit > MAX_MULTIPLES):
        is_short = (high - low) // unit < MAX_MULTIPLES
        return _listed(range(low, high + 1, unit), places, 1) if is_short else None
    period = 10**width

    def with_prefix(prefix: int) -> str:
        lower, upper = max(low, prefix * period), min(high, (prefix + 1) * period - 1)
        if unit == 1:
            return f'"{prefix}" {_fractions(lower % period, upper % period, places)}'
        return _listed(range(lower, upper + 1, unit), places, 1)

    first, last = low // period, high // period
    options = [with_prefix(prefix) for prefix in sorted({first, last})]
    if last - first > 1:
        endings = (
            _fractions(0, period - 1, places)
            if unit == 1
            else f"({_listed(range(0, period, unit), places, width - places)})"
        )
        options.append(f"({_integers(first + 1, last - 1)}) {endings}")
    return " | ".join(options)


def _listed(numbers: range, places: int, whole_digits: int) -> str:
    """Lists each number, both with and without trailing zeros."""
    spellings = []
    for number in numbers:
        digits = str(number).zfill(whole_digits + places)
        whole, decimals = digits[: len(digits) - places], digits[len(digits) - places :]
        for size in range(len(decimals.rstrip("0")), places + 1):
            spellings.append(f'"{whole}{"." * bool(size)}{decimals[:size]}"')
    return " | ".join(spellings)


def _integers(low: int, high: int) -> str:
    return " | ".join(
        _digits(str(max(low, 10 ** (size - 1))), str(min(high, 10**size - 1)), False)
        for size in range(len(str(low)), len(str(high)) + 1)
    )


def _fractions(low: int, high: int, places: int) -> str:
    digits = _digits(str(low).zfill(places), str(high).zfill(places), True)
    return f'("." {digits}){"?" * (low == 0)}'


def _digits(low: str, high: str, may_stop: bool) -> str:
    """Matches the digit strings from `low` to `high`, which have the same length.

    With `may_stop`, trailing zeros are optional, as they are in decimals.
    """
    size = len(low)
    if (low, high) == ("0" * size, "9" * size):
        return f"[0-9]{{{1 if may_stop else size},{size}}}"
    if size == 1:
        return f"[{low}-{high}]"
    zeros, nines = "0" * (size - 1), "9" * (size - 1)
    first, last = int(low[0]), int(high[0])
    spans = [(first, first, low[1:], high[1:])]
    if first < last:
        spans = [(first, first, low[1:], nines), (last, last, zeros, high[1:])]
        spans += [(first + 1, last - 1, zeros, nines)] * (last - first > 1)
    options = [
        f"[{a}-{b}] ({_digits(lower, upper, may_stop)}){'?' * (may_stop and lower == zeros)}"
        for a, b, lower, upper in spans
    ]
    return f"({' | '.join(options)})"
