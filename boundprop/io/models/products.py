"""Imports of products."""

from boundprop.io.models.elementwise import Operand, scaled, value_first
from boundprop.io.models.graph import Refused, Value, rule


@rule("mul multiply")
def multiply(input: Operand, other: Operand) -> Value:
    x, y = value_first(input, other)
    if isinstance(y, Value):
        raise Refused("both factors depend on the input")
    return scaled(x, y)
