"""Fuzz the VNN-LIB reader with Atheris: any text either is read or gets a BoundpropError.

    pip install atheris
    python tests/fuzz/vnnlib_reader.py -max_total_time=60

Half of the mutations edit bytes. The others edit words, so that the parentheses still match.
"""

import random
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["boundprop.io.vnnlib"]):
    from boundprop import BoundpropError
    from boundprop.io.vnnlib.query import parse

BODY = """(assert (or (and (<= 0 X_0 1) (== X_1 0.1)) (and (> X_0 -2) (< X_0 2) (= X_1 (- 3)))))
(assert (not (=> (<= (+ Y_0 (* 2.5 X_1)) 1e-3) (!= Y_0 (- Y_1 1)))))"""
SEEDS = [
    "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1")) + BODY,
    "(vnnlib-version <2.0>) (declare-network N (declare-input X float32 [1,2]) "
    "(declare-output Y float32 [1, 2]))" + re.sub(r"_(\d)", r"[0,\1]", BODY),
]
WORDS = [
    *re.findall(r"[^\s()]+", " ".join(SEEDS)),
    *("", "()", "/", "real", "[]", "-0", "1e308", "-1.7976931348623157e308", "3e38", "1e-320"),
    *("(* 1e30 1e30)", "(* 0 Y_0)", "(- X_0 X_0)", "(- X[0,0])", "(/ 1 3)", "(+ 1)", "(<= 1 0)"),
]


def mutate(data, max_size, seed):
    rng, text = random.Random(seed), data.decode(errors="replace")
    words = list(re.finditer(r"[^\s()]+|\([^()]*\)", text))
    if rng.random() < 0.5 or not words:
        return atheris.Mutate(data, max_size)
    start, stop = rng.choice(words).span()
    return (text[:start] + rng.choice(WORDS) + text[stop:]).encode()[:max_size]


def read(data):
    with suppress(BoundpropError):
        spec = parse(data.decode(errors="replace"))
        query = spec.property
        query.broken(None, 0, spec.images[0].clamp(-1, 1), torch.ones(query.output.size))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for k, seed in enumerate(SEEDS):
            Path(corpus, str(k)).write_text(seed)
        atheris.Setup([*sys.argv, corpus], read, custom_mutator=mutate)
        atheris.Fuzz()
