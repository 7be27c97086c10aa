"""Seeded damage to what JSON can hold."""

JUNK = [None, True, -1, 2**40, 1.5, "", "x", "\ud800", [], [[]], ["a"], [7], {}, {"a": 1}]


def damaged(value, rng):
    """A copy in which one part, at any depth, is another."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(JUNK)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = damaged(copy[key], rng)
    return copy
