"""Finding the sizes that split evenly, so that an error can suggest the nearest ones."""

import math


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // candidate for candidate in small)})


def nearest(value: int, candidates: list[int]) -> str:
    """The closest candidates on each side, as in "2 or 4"."""
    below = [candidate for candidate in candidates if candidate < value]
    above = [candidate for candidate in candidates if candidate > value]
    return " or ".join(str(candidate) for candidate in below[-1:] + above[:1])


def nearest_multiples(value: int, unit: int) -> str:
    return nearest(value, [multiple for multiple in (value // unit * unit, (value // unit + 1) * unit) if multiple])
