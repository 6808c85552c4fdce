"""A rule is a pair: whether it holds, and the reason if it does not."""

from collections.abc import Iterator

# Rules are lazy and ordered, so each may assume those before it.
Rules = Iterator[tuple[bool, str]]


def first_broken(rules: Rules) -> str | None:
    return next((reason for holds, reason in rules if not holds), None)
