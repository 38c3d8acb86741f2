"""Terms as one loop, in LLVM's assembly language.

The loop runs over outer x middle x inner entries, and threads share out the outer axis. No
optimisation pass runs and no fast-math flag is set, so each primitive rounds once, as in torch.

A kernel reads one block of 8-byte words: a counter, the outer entries that a thread takes at a
time, and the three sizes; the outer and the middle stride of each tensor, in bytes; and then each
input's address or float, followed by each result's address.
"""

import struct
from collections.abc import Iterator, Sequence

import torch

from boundprop.fusion.terms import Term, in_order

_TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "i1"}
HEADER = ("counter", "share", "outer", "middle", "inner")

# {t} is the result's type, {u} the first operand's, and {s} the suffix of an intrinsic.
_INSTRUCTIONS = {
    "add": "fadd {t} {0}, {1}",
    "subtract": "fsub {t} {0}, {1}",
    "multiply": "fmul {t} {0}, {1}",
    "divide": "fdiv {t} {0}, {1}",
    "negate": "fneg {t} {0}",
    "abs": "call {t} @llvm.fabs.{s}({t} {0})",
    "round": "call {t} @llvm.rint.{s}({t} {0})",
    "below": "fcmp olt {u} {0}, {1}",
    "at most": "fcmp ole {u} {0}, {1}",
    "above": "fcmp ogt {u} {0}, {1}",
    "equal": "fcmp oeq {u} {0}, {1}",
    "unordered": "fcmp uno {u} {0}, {1}",
    "select": "select {u} {0}, {t} {1}, {t} {2}",
    "widen": "fpext {u} {0} to {t}",
    "narrow": "fptrunc {u} {0} to {t}",
    "copy": "bitcast {t} {0} to {t}",
    "detach": "bitcast {t} {0} to {t}",
}


def _vector(term: Term, lanes: int) -> str:
    return f"<{lanes} x {_TYPES[term.dtype]}>"


def _suffix(term: Term, lanes: int) -> str:
    return f"v{lanes}f{8 * term.dtype.itemsize}"


class Source:
    """The text of a kernel. Tensor n's current row starts at %row{n}.

    Args:
        along_inner: For each input and then each result, whether it has the inner axis. An input
            without it is broadcast, and a result without it is summed.
        summed_middle: For each result, whether it is summed along the middle axis.
        lanes: How many inner entries one instruction takes.
    """

    def __init__(
        self,
        inputs: Sequence[Term],
        results: Sequence[Term],
        along_inner: Sequence[bool],
        summed_middle: Sequence[bool],
        lanes: int,
    ) -> None:
        self.lanes = lanes
        self.slots = [*inputs, *results]
        self.results = dict(enumerate(results, len(inputs)))
        self.along_inner, self.summed_middle = along_inner, [False] * len(inputs) + [*summed_middle]
        self.totals = {n: term for n, term in self.results.items() if not along_inner[n]}
        self.floats = {n for n, term in enumerate(inputs) if term.weak}

    def lines(self) -> Iterator[str]:
        for lanes in self.lanes, 1:
            for dtype in torch.float32, torch.float64:
                t, s = (spell(Term("", (), dtype), lanes) for spell in (_vector, _suffix))
                yield f"declare {t} @llvm.fabs.{s}({t})"
                yield f"declare {t} @llvm.rint.{s}({t})"
                scalar = _TYPES[dtype]
                yield f"declare {scalar} @llvm.vector.reduce.fadd.{s}({scalar}, {t})"
        yield "define void @kernel(ptr %block) {"
        yield from self._unpack()
        yield f"""
            %whole = and i64 %inner, -{self.lanes}
            br label %take
        take:
            %first = atomicrmw add ptr %block, i64 %share monotonic
            %stop = add i64 %first, %share
            %left = icmp slt i64 %first, %outer
            br i1 %left, label %each_outer, label %done
        each_outer:
            %b = phi i64 [%first, %take], [%next_b, %after_middle]
            br label %each_middle
        each_middle:
            %k = phi i64 [0, %each_outer], [%next_k, %after1]
            %later = icmp sgt i64 %k, 0"""
        yield from self._rows()
        yield from self._loop(self.lanes, "each_middle", "0", "%whole")
        yield from self._loop(1, f"after{self.lanes}", "%whole", "%inner")
        yield from self._totals()
        yield """
            %next_k = add i64 %k, 1
            %more_k = icmp slt i64 %next_k, %middle
            br i1 %more_k, label %each_middle, label %after_middle
        after_middle:
            %next_b = add i64 %b, 1
            %in_share = icmp slt i64 %next_b, %stop
            %in_outer = icmp slt i64 %next_b, %outer
            %more_b = and i1 %in_share, %in_outer
            br i1 %more_b, label %each_outer, label %take
        done:
            ret void
        }"""

    def _unpack(self) -> Iterator[str]:
        slots = range(len(self.slots))
        words = [(name, "i64") for name in HEADER]
        words += [(f"{axis}_stride{n}", "i64") for n in slots for axis in ("outer", "middle")]
        words += [(f"given{n}", "double" if n in self.floats else "ptr") for n in slots]
        for place, (name, kind) in enumerate(words[1:], 1):
            yield f"%{name}.at = getelementptr i64, ptr %block, i64 {place}"
            yield f"%{name} = load {kind}, ptr %{name}.at"

    def _rows(self) -> Iterator[str]:
        """Where each tensor's row starts, and the one number of each input that is broadcast."""
        for n, term in enumerate(self.slots):
            if n in self.floats:
                yield f"%one{n} = bitcast double %given{n} to <1 x double>"
                continue
            yield f"%by_b{n} = mul i64 %b, %outer_stride{n}"
            yield f"%by_k{n} = mul i64 %k, %middle_stride{n}"
            yield f"%skip{n} = add i64 %by_b{n}, %by_k{n}"
            yield f"%row{n} = getelementptr i8, ptr %given{n}, i64 %skip{n}"
            if not self.along_inner[n] and n not in self.results:
                yield f"%one{n} = load {_vector(term, 1)}, ptr %row{n}, align 4"

    def _loop(self, lanes: int, before: str, start: str, end: str) -> Iterator[str]:
        """The inner entries from `start` to `end`, `lanes` at a time."""
        i, body = f"%i{lanes}", f"body{lanes}"
        yield f"br label %head{lanes}\nhead{lanes}:"
        yield f"{i} = phi i64 [{start}, %{before}], [{i}.next, %{body}]"
        for n, term in self.totals.items():
            total, t = f"%total{lanes}.{n}", _vector(term, lanes)
            yield f"{total} = phi {t} [zeroinitializer, %{before}], [{total}.next, %{body}]"
        yield f"{i}.more = icmp slt i64 {i}, {end}"
        yield f"br i1 {i}.more, label %{body}, label %after{lanes}\n{body}:"
        for n, term in enumerate(self.slots):
            if self.along_inner[n]:
                yield f"%at{lanes}.{n} = getelementptr {_TYPES[term.dtype]}, ptr %row{n}, i64 {i}"

        names = {term: f"%v{lanes}.{k}" for k, term in enumerate(in_order(self.results.values()))}
        for term, name in names.items():
            yield f"{name} = {self._instruction(term, lanes, names)}"
        for n, term in self.results.items():
            if n in self.totals:
                total = f"%total{lanes}.{n}"
                yield f"{total}.next = fadd {_vector(term, lanes)} {total}, {names[term]}"
            else:
                yield from self._store(n, _vector(term, lanes), names[term], f"%at{lanes}.{n}")
        yield f"{i}.next = add i64 {i}, {lanes}"
        yield f"br label %head{lanes}\nafter{lanes}:"

    def _instruction(self, term: Term, lanes: int, names: dict[Term, str]) -> str:
        t = _vector(term, lanes)
        if term.operands:
            operands, first = (names[x] for x in term.operands), _vector(term.operands[0], lanes)
            return _INSTRUCTIONS[term.primitive].format(
                *operands, t=t, u=first, s=_suffix(term, lanes)
            )
        if term.primitive == "constant":
            one = f"<double 0x{struct.pack('>d', term.value).hex()}>"
        elif self.along_inner[term.value]:
            return f"load {t}, ptr %at{lanes}.{term.value}, align 4"
        else:
            one = f"%one{term.value}"
        single = _vector(term, 1)
        return f"shufflevector {single} {one}, {single} poison, <{lanes} x i32> zeroinitializer"

    def _totals(self) -> Iterator[str]:
        for n, term in self.totals.items():
            t, total = _TYPES[term.dtype], "0.0"
            for lanes in self.lanes, 1:
                add = f"@llvm.vector.reduce.fadd.{_suffix(term, lanes)}"
                parts = f"{t} {total}, {_vector(term, lanes)} %total{lanes}.{n}"
                total = f"%sum{lanes}.{n}"
                yield f"{total} = call reassoc {t} {add}({parts})"
            yield from self._store(n, t, total, f"%row{n}")

    def _store(self, n: int, t: str, value: str, at: str) -> Iterator[str]:
        if self.summed_middle[n]:
            yield f"{at}.found = load {t}, ptr {at}, align 4"
            yield f"{at}.kept = select i1 %later, {t} {at}.found, {t} zeroinitializer"
            yield f"{at}.sum = fadd {t} {at}.kept, {value}"
            value = f"{at}.sum"
        yield f"store {t} {value}, ptr {at}, align 4"
