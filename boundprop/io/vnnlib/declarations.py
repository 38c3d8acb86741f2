"""A query's variables: `X_i` and `Y_j` in version 1, one network's two tensors in version 2."""

import math
import re
from dataclasses import dataclass

from boundprop.errors import FormatError
from boundprop.io.vnnlib.syntax import Term, shown

MAX_VARIABLES = 2**22
ELEMENT_TYPES = ("real", "float32")
VERSIONS = ("2.0", "2.1")

_CONSTANT = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_INDEXED = re.compile(r"([^\[]+)(?:\[([0-9]{1,9}(?:,[0-9]{1,9})*)?\])?")


@dataclass(frozen=True)
class Declared:
    """The network's input or output. Version 1 gives it no shape but its size."""

    name: str
    shape: tuple[int, ...]
    element: str = "real"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Declarations:
    """Reads declarations, and numbers the variables: input i is i, output j is ~j."""

    def __init__(self) -> None:
        self.version: str | None = None
        self.network: str | None = None
        self.float32 = False
        self._tensors: list[Declared] = []
        self._numbers: dict[str, int] = {}

    def read(self, command: list[Term]) -> None:
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"] if (
                not self.version
            ):
                self._constant(name)
            case ["vnnlib-version", str(version)] if not (self.version or self._numbers):
                self.version = version.removeprefix("<").removesuffix(">")
                if self.version not in VERSIONS:
                    raise FormatError(f"version {shown(version)} is not {' or '.join(VERSIONS)}")
            case ["declare-network", str(name), *members]:
                self._network(name, members)
            case ["set-logic", _] | ["set-info", *_] | ["check-sat"] | ["get-model"] | ["exit"]:
                pass
            case _:
                raise FormatError(f"{shown(command)} is not a command of this version of VNN-LIB")

    def variable(self, word: str) -> int | None:
        """The number of the variable that a word names, if it does."""
        found = self._numbers.get(word)
        if found is None and self._tensors and word[0].isalpha():
            name, index = _indexed(word)
            for output, tensor in enumerate(self._tensors):
                if name == tensor.name:
                    place = _place(tensor, index, word)
                    found = self._numbers[word] = ~place if output else place
        return found

    def tensors(self) -> tuple[Declared, Declared]:
        """The input and the output."""
        if self._tensors:
            return self._tensors[0], self._tensors[1]
        return self._counted("X"), self._counted("Y")

    def _counted(self, letter: str) -> Declared:
        count = sum(name[0] == letter for name in self._numbers)
        for k in range(max(count, 1)):
            if f"{letter}_{k}" not in self._numbers:
                raise FormatError(f"{letter}_{k} is not declared")
        return Declared(letter, (count,))

    def _constant(self, name: str) -> None:
        if not (match := _CONSTANT.fullmatch(name)):
            raise FormatError(f"{shown(name)} must be X_<i>, an input, or Y_<j>, an output")
        if name in self._numbers:
            raise FormatError(f"{name} is declared twice")
        self._numbers[name] = int(match[2]) if match[1] == "X" else ~int(match[2])

    def _network(self, name: str, members: list[Term]) -> None:
        if not self.version:
            raise FormatError("(vnnlib-version <2.0>) must come before declare-network")
        if self.network:
            raise FormatError(f"only one network is supported, and {shown(name)} is a second")
        match members:
            case [["declare-input", str(x), str(x_type)], ["declare-output", str(y), str(y_type)]]:
                self.network, self._tensors = name, [_tensor(x, x_type), _tensor(y, y_type)]
            case _:
                raise FormatError(
                    f"{shown(name)} must declare one input and then one output, each with a type "
                    "and a shape: hidden nodes and further tensors are not supported"
                )
        if x == y:
            raise FormatError(f"{shown(x)} is declared twice")
        if self._tensors[0].element != self._tensors[1].element:
            raise FormatError(f"{shown(x)} and {shown(y)} must have the same element type")
        self.float32 = self._tensors[0].element == "float32"


def _tensor(name: str, kind: str) -> Declared:
    element, shape = _indexed(kind)
    element = "real" if element == "Real" else element
    if not _NAME.fullmatch(name):
        raise FormatError(f"{shown(name)} must be a letter followed by letters, digits and '_'")
    if element not in ELEMENT_TYPES or "[" not in kind:
        raise FormatError(
            f"{shown(name)} must be {' or '.join(ELEMENT_TYPES)} with a shape, not {shown(kind)}"
        )
    if not 0 < math.prod(shape) <= MAX_VARIABLES:
        raise FormatError(f"{shown(name)} must have from 1 to {MAX_VARIABLES:,} entries")
    return Declared(name, shape, element)


def _indexed(word: str) -> tuple[str, tuple[int, ...]]:
    match = _INDEXED.fullmatch(word)
    if not match or word.count(",") > 31:
        raise FormatError(f"{shown(word)} must have at most 32 whole numbers in its brackets")
    return match[1], tuple(map(int, match[2].split(","))) if match[2] else ()


def _place(tensor: Declared, index: tuple[int, ...], word: str) -> int:
    """An entry's position in row-major order."""
    if len(index) != len(tensor.shape) or any(map(int.__ge__, index, tensor.shape)):
        raise FormatError(f"{shown(word)} is not an entry of a tensor of shape {tensor.shape}")
    place = 0
    for i, n in zip(index, tensor.shape, strict=True):
        place = place * n + i
    return place
