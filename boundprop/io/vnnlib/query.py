"""A VNN-LIB query as a specification.

The assertions are a disjunction of cases, each a box of inputs and rows that are all at most 0.
They have no solution when, in each box, every case has a row above 0: an AND of ORs.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boundprop.errors import FormatError, SpecError
from boundprop.io.vnnlib import assertions, syntax
from boundprop.io.vnnlib.boxes import ExactBoxes, crossed, tightened
from boundprop.io.vnnlib.columns import Columns
from boundprop.io.vnnlib.declarations import Declarations, Declared
from boundprop.io.vnnlib.formula import And, End, Exact, Formula, Row, normal_form, to_float
from boundprop.network import Network
from boundprop.specs.properties import Clauses, Property
from boundprop.specs.spec import Spec

MAX_ENTRIES = 2**24

_ALWAYS = Row((), Fraction(-1), False)

Rows = tuple[Row, ...]


class EmptyQuery(SpecError):
    """No input meets a query's assertions, so it has no solution whatever the network."""


@dataclass(eq=False)
class Query(Property):
    """No input and output satisfy `formula`.

    Attributes:
        network: The name that a file of version 2 gives the network.
        cases: For each box, the rows of each of its cases.
    """

    network: str | None
    input: Declared
    output: Declared
    formula: Formula = field(repr=False)
    boxes: ExactBoxes = field(repr=False)
    cases: Sequence[Sequence[Rows]] = field(repr=False)

    def __post_init__(self) -> None:
        self.guarantee = "float32" if self.input.element == "float32" else "real"
        # Multiplying out repeats a row many times, so each is converted once and then indexed.
        rows = {id(row): row for cases in self.cases for case in cases for row in case}
        self._columns = Columns([*rows.values()], self.output.size)
        plain = self._columns.count == self.output.size
        self.ranks = plain and all(map(_compares_classes, rows.values()))
        widest = max(map(len, self.cases))
        longest = max(len(case) for cases in self.cases for case in cases)
        _check_entries((len(self.cases), widest, longest, self._columns.count))

        place = {key: k for k, key in enumerate(rows)}
        index = [
            _padded([_padded([place[id(row)] for row in case], longest) for case in cases], widest)
            for cases in self.cases
        ]
        table = self._columns.table([*rows.values()])[np.array(index)]
        self._clauses = Clauses(*(torch.from_numpy(table[..., k].copy()) for k in (slice(-1), -1)))

    def observed(self, network: Network) -> Network:
        if network.outputs != self.output.size:
            raise SpecError(
                f"the query has {self.output.size} outputs, but the network has {network.outputs}"
            )
        declared, taken = ([n for n in s if n > 1] for s in (self.input.shape, network.input_shape))
        if declared not in (taken, [network.nodes[0].size]):
            raise SpecError(
                f"the query's input has shape {self.input.shape}, "
                f"but the network takes {network.input_shape}"
            )
        if self.guarantee == "float32" and network.dtype != torch.float32:
            raise SpecError(f"the query is float32, but the network takes {network.dtype}")
        return self._columns.appended_to(network)

    def clauses(self, labels: Tensor | None, count: int, outputs: int) -> Clauses:
        return self._clauses

    def broken(self, clauses: Clauses, index: int, input: Tensor, output: Tensor) -> bool:
        outputs = map(Decimal.from_float, reversed(output[: self.output.size].tolist()))
        return self.formula.holds([*self.boxes.member(index, input), *outputs])

    def particulars(self) -> list[object]:
        """What tells apart queries with the same clauses over the same outer boxes."""
        strict = np.array([row.strict for cases in self.cases for case in cases for row in case])
        return [self.input.element, self.output.element, strict, self.boxes.inner, self._columns]

    def assignment(self, input: Tensor, output: Tensor) -> tuple[list[Exact], list[Exact]]:
        """The exact inputs and outputs with which a counterexample satisfies the formula."""
        around = self.boxes.around(input)
        box = next(n for n in around if self.broken(self._clauses, n, input, output))
        return self.boxes.member(box, input), list(map(Decimal.from_float, output.tolist()))


def read_vnnlib(path: str | os.PathLike[str]) -> Spec:
    """A VNN-LIB file, of version 1.0 or 2.0 and perhaps gzipped, as a specification.

    It gives one result: verified if the assertions are unsatisfiable, falsified if satisfiable.
    """
    text = syntax.read_text(Path(path))
    try:
        return parse(text)
    except (FormatError, SpecError) as error:
        raise type(error)(f"{path}: {error}") from None


def parse(text: str) -> Spec:
    names, asserted, asked = Declarations(), [], False
    for line, command in syntax.commands(text):
        try:
            if len(command) == 2 and command[0] == "assert":
                if asked:
                    raise FormatError(
                        "an assertion follows (check-sat) or (exit): a file is one query"
                    )
                asserted.append(assertions.formula(command[1], names))
            else:
                names.read(command)
                asked |= command in (["check-sat"], ["exit"])
        except FormatError as error:
            raise FormatError(f"line {line}: {error}") from None
    input, output = names.tensors()
    formula = And(asserted)
    boxes, cases = _grouped(formula, input)
    query = Query(names.network, input, output, formula, boxes, cases)
    centres = (boxes.nearest[0] / 2 + boxes.nearest[1] / 2).clamp(*boxes.nearest)
    batched = len(input.shape) > 1 and input.shape[0] == 1
    centres = centres.view(len(centres), *(input.shape[batched:] or (1,)))
    return Spec(centres, None, boxes, query, clip=None, queries=[0] * len(centres))


def _grouped(formula: Formula, input: Declared) -> tuple[ExactBoxes, list[list[Rows]]]:
    """The boxes that are not empty, and the cases of each."""
    common, cases = normal_form(formula)
    base = tightened(common, {})
    if gap := crossed(base, {}):
        raise _empty(*gap)
    groups: dict[frozenset[End], list[Rows]] = {}
    for case in cases:
        own = tightened(case.ends, base)
        if not (gap := crossed(own, base)):
            groups.setdefault(frozenset(own.values()), []).append(case.rows or (_ALWAYS,))
    if gap and not groups:
        raise _empty(*gap)
    _check_entries((len(groups), input.size))
    boxes = ExactBoxes(base, [tightened(ends, {}) for ends in groups], input.size)
    for side, _, variable in boxes.outer.isinf().nonzero()[:1].tolist():
        raise SpecError(f"input {variable} has no {('lower', 'upper')[side]} bound")
    return boxes, list(groups.values())


def _empty(low: End, high: End) -> EmptyQuery:
    return EmptyQuery(
        f"no input meets the assertions: input {low.variable} must lie "
        f"above {to_float(low.value)!r} and below {to_float(high.value)!r}"
    )


def _check_entries(shape: tuple[int, ...]) -> None:
    if np.prod(shape, dtype=float) > MAX_ENTRIES:
        raise FormatError(
            f"its cases need a table of {shape}, past the limit of {MAX_ENTRIES:,} entries"
        )


def _compares_classes(row: Row) -> bool:
    weights = [c for _, c in row.terms]
    return not weights or (len(weights) == 2 and not row.constant and not sum(weights))


def _padded(items: list[Any], length: int) -> list[Any]:
    return items + items[-1:] * (length - len(items))
