"""A loop of machine code, compiled by LLVM and run on torch's threads."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from boundprop.fusion.source import HEADER, Source


class Kernel:
    """A source, compiled."""

    def __init__(self, source: Source) -> None:
        module = llvm.parse_assembly("\n".join(source.lines()))
        target, processor, features = _host()
        machine = target.create_target_machine(processor, features, jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        address = self._engine.get_function_address("kernel")
        self._code = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)
        kinds = "".join("d" if n in source.floats else "Q" for n in range(len(source.slots)))
        self._block = struct.Struct(f"{len(HEADER) + 2 * len(kinds)}q{kinds}")
        self._memory = ctypes.c_char * self._block.size

    def __call__(self, threads: int, layout: Sequence[int], values: Sequence[float]) -> None:
        """`layout` is the three sizes and the strides. `values` are the addresses and floats."""
        block = self._memory()
        self._block.pack_into(block, 0, 0, -(-layout[0] // threads), *layout, *values)
        if threads > 1 and (team := _team()):
            team(self._code, block, threads, 0)
        else:
            self._code(block)


def lanes() -> int:
    """How many float32 numbers fill a vector register, or two small ones."""
    return 16 if "+avx512f" in _host()[2] else 8


@cache
def _host() -> tuple[Any, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _team() -> Any:
    """The way into torch's own OpenMP threads, if it has any. A second pool would fight them."""
    address = llvm.address_of_symbol("GOMP_parallel")
    arguments = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    return address and ctypes.CFUNCTYPE(None, *arguments)(address)
