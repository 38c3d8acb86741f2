"""A suite is a list of cases, and a function that measures one of them as a row of a table."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    """`measure(data, **case)` gives the columns that follow the case's own."""

    measure: Callable[..., Row]
    cases: list[Row]
    arrange: Callable[[list[Row]], list[Row]]


def suite(cases: Iterable[Row], arrange: Callable = list) -> Callable[[Callable], Suite]:
    """Make a function into a suite. `arrange` has the last word on the finished rows."""
    return lambda measure: Suite(measure, list(cases), arrange)


def every(**axes: Iterable[Any]) -> list[Row]:
    """All combinations. The last axis varies fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def table(rows: list[Row]) -> str:
    """Markdown. Lists, such as the figures of each image, are left to the JSON."""
    keys = (key for row in rows for key, value in row.items() if not isinstance(value, list))
    columns = list(dict.fromkeys(keys))
    cells = [[_shown(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]
    )


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"
    return f"{value:,}" if type(value) is int else " ".join(str(value).split())
