"""Reading VNN-LIB: what a file means, and how a bad one is refused."""

import gzip
import itertools
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.io.vnnlib import EmptyQuery, syntax
from boundprop.io.vnnlib.query import parse
from boundprop.specs.task import Task

UNIT = "(assert (>= X_0 0)) (assert (<= X_0 1))\n"


def first(body, inputs=1, outputs=1):
    """A query of version 1, whose body starts on line 2."""
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{j}" for j in range(outputs)]
    return " ".join(f"(declare-const {name} Real)" for name in names) + "\n" + body


def second(body, inputs="1", outputs="1", element="float32"):
    tensors = f"(declare-input X {element} [{inputs}]) (declare-output Y {element} [{outputs}])"
    return f"(vnnlib-version <2.0>) (declare-network N {tensors})\n" + re.sub(
        r"_(\d+)", r"[\1]", body
    )


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer.eval()


def solve(text, net=None, timeout=2, **options):
    (result,) = bp.verify(net or linear([1]), parse(text), timeout=timeout, **options)
    return result


def region(spec):
    return spec.pipeline(torch.device("cpu")).steps[0].region


def test_ends_are_rounded_outward_for_proofs_and_inward_for_counterexamples():
    box = region(parse(first("(assert (>= X_0 0.1)) (assert (<= X_0 0.7))")))
    ends = box.lower, box.inner_lower, box.inner_upper, box.upper
    a, b, c, d = (end.item() for end in ends)
    assert a < Fraction("0.1") < b == math.nextafter(a, 1)
    assert c < Fraction("0.7") < d == math.nextafter(c, 1)


@pytest.mark.parametrize("write", [first, second])
@pytest.mark.parametrize(("low", "high"), [("0.1", "0.7"), ("-0.7", "0.1"), ("0.7", "0.8")])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_counterexample_at_an_end_meets_the_file_as_written(write, low, high, sign):
    goal = (float(high) if sign > 0 else -float(low)) - 1e-6
    text = write(f"(assert (<= {low} X_0 {high})) (assert (>= Y_0 {goal}))")
    x = Fraction(solve(text, linear([sign])).counterexample.input.item())
    assert Fraction(low) <= x <= Fraction(high)


@pytest.mark.parametrize("write", [first, second])
@pytest.mark.parametrize(
    ("body", "status"),
    [
        (UNIT + "(assert (>= Y_0 1))", "falsified"),
        (UNIT + "(assert (> Y_0 1))", "unknown"),
        (UNIT + "(assert (< X_0 1)) (assert (>= Y_0 1))", "unknown"),
        (UNIT + "(assert (> Y_0 1.001))", "verified"),
        (UNIT + "(assert (<= Y_0 (- 0.5)))", "verified"),
        (UNIT + "(assert (not (< Y_0 1e-6)))", "falsified"),
        (UNIT + "(assert (=> (>= Y_0 -1) (>= Y_0 2)))", "verified"),
        (UNIT + "(assert (!= Y_0 0.5))", "falsified"),
        (UNIT + "(assert (== Y_0 2))", "verified"),
        (UNIT + "(assert (>= (* 2 Y_0 3) (+ 1 2 4)))", "verified"),
        (UNIT + "(assert (>= (- (* 2 Y_0) Y_0 0.25) 0.5))", "falsified"),
        (UNIT + "(assert (>= (- Y_0 X_0) 0.01))", "verified"),
        (UNIT + "(assert (>= (+ Y_0 X_0) 1.9))", "falsified"),
        (UNIT + "(assert (<= 1 0))", "verified"),
        (UNIT, "falsified"),
        ("(assert (== X_0 0.1)) (assert (>= Y_0 0))", "falsified"),
        ("(assert (== X_0 0.1)) (assert (>= Y_0 0.2))", "verified"),
    ],
)
def test_verdicts(write, body, status):
    assert solve(write(body), timeout=0.1 if status == "unknown" else 5).status == status


def test_boxes_inside_or_make_one_result_and_each_has_its_own_property():
    text = first(
        "(assert (or (and (<= 0 X_0 1) (>= Y_0 2)) (and (<= 2 X_0 3) (<= Y_0 {}))"
        "            (and (<= 5 X_0 4) (>= Y_0 0))))"
    )
    assert len(parse(text.format(1.5))) == 2
    assert solve(text.format(1.5), attack=False).status == "verified"
    assert solve(text.format(2.5), attack=False, timeout=0.1).status == "unknown"
    assert 2 <= solve(text.format(2.5)).counterexample.input <= 2.5


def test_a_linear_constraint_on_the_inputs_cuts_the_box():
    body = "(assert (<= 0 X_0 1)) (assert (<= 0 X_1 1)) (assert (<= (+ X_0 X_1) 1))"
    net = linear([1, 2])
    assert solve(first(body + "(assert (>= Y_0 2.2))", 2), net, 10).status == "verified"
    found = solve(first(body + "(assert (>= Y_0 1.8))", 2), net, 10).counterexample
    assert found.input.sum() <= 1 and found.output.shape == (1,) and found.output >= 1.8


def test_flat_inputs_are_in_the_models_row_major_order():
    net = bp.load(nn.Sequential(nn.Conv2d(2, 1, 2), nn.Flatten()).eval(), (2, 2, 3))
    x = torch.arange(12.0)
    y = net.source(x.view(1, 2, 2, 3))[0, 1].item()
    body = "".join(f"(assert (= X_{i} {i}))" for i in range(12))
    spec = parse(first(body + "(assert (<= (+ Y_1 X_4) 0))", 12, 2))
    assert bp.bounds(net, spec).margin.item() == pytest.approx(y + 4, abs=1e-3)
    with pytest.raises(bp.SpecError, match="shape"):
        Task(net, bp.Spec(torch.zeros(1, 2, 3, 2), [0], bp.Linf(0)), None)


def test_float32_queries_round_their_numerals_and_their_arithmetic():
    pinned = "(assert (== X_0 0.1)) (assert (<= Y_0 0.1))"
    assert solve(second(pinned)).status == "falsified"
    assert solve(second(pinned, element="real"), timeout=0.1).status != "falsified"
    absorbed = "(assert (<= 0.5 X_0 0.75)) (assert (<= (- (+ Y_0 16777216) 16777216) 0.25))"
    assert solve(second(absorbed, element="real")).status == "verified"
    assert solve(second(absorbed)).status == "falsified"
    assert solve(second(absorbed), attack=False, timeout=0.1).status == "unknown"


def test_a_float32_query_gets_the_float32_guarantee():
    """relu(x + 2^24) - 2^24 is x over the reals, and 0 in float32."""
    net = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1)).eval()
    for layer, bias in ((net[0], 2.0**24), (net[2], -(2.0**24))):
        layer.weight.data.fill_(1)
        layer.bias.data.fill_(bias)
    text = second("(assert (<= 0.5 X_0 1)) (assert (<= Y_0 0.25))")
    result = solve(text, net, attack=False, timeout=0.1)
    assert (result.status, result.guarantee) == ("unknown", "float32")
    assert solve(text, net).status == "falsified"
    assert solve(second(UNIT + "(assert (>= Y_0 2))", element="real")).guarantee == "real"


def test_a_float32_row_holds_wherever_the_rounded_comparison_does():
    """Each limit is the computed value itself, so that rounding alone decides."""
    rng, net = np.random.default_rng(0), bp.load(linear([1, 0], [0, 1]), (2,))
    for _ in range(40):
        a, b, c, x, y = np.float32(rng.normal(size=5) * 10 ** rng.uniform(-4, 4, 5))
        term = f"(- (+ (* {a} Y_0) {c}) (* X_1 {b} 0.3))"
        limit = a * x + c - y * b * np.float32(0.3)
        box = "(assert (<= -1e6 X_0 1e6)) (assert (<= -1e6 X_1 1e6))"
        spec = parse(second(f"{box} (assert (== {term} {limit}))", "2", "2"))
        task, input = Task(net, spec, None), torch.tensor([[x, y]])
        assert spec.property.broken(task.clauses, 0, input[0], input[0])
        assert task.clauses.margin(task.network(input.double())) <= 0


def random_formula(rng, depth):
    """A formula's text, and its truth as a function of exact values."""
    if depth:
        word = rng.choice(["and", "or", "not"])
        parts = [random_formula(rng, depth - 1) for _ in range(1 if word == "not" else 2)]
        rule = {"and": all, "or": any, "not": lambda truths: not truths[0]}[word]
        text = f"({word} {' '.join(text for text, _ in parts)})"
        return text, lambda v: rule([truth(v) for _, truth in parts])
    a, b = rng.choices(["X_0", "X_1", "Y_0", "Y_1"], k=2)
    c, k, word = rng.randint(-1, 2), rng.randint(-1, 1), rng.choice(["<", "<=", ">", ">=", "="])
    signs = {"<": [-1], "<=": [-1, 0], ">": [1], ">=": [0, 1], "=": [0]}[word]
    right = f"(+ {c} (* {k} {b}))" if k else str(c)
    return f"({word} {a} {right})", lambda v: np.sign(v[a] - c - k * v[b]) in signs


def test_the_normal_form_misses_no_solution_and_replay_agrees_with_the_formula():
    rng, net, solutions = random.Random(0), bp.load(linear([1, 1], [1, -1]), (2,)), 0
    for _ in range(80):
        text, truth = random_formula(rng, 3)
        points = [*itertools.product([-1.0, 0.0, 0.5, 1.0], repeat=2)]
        true = [truth({"X_0": a, "X_1": b, "Y_0": a + b, "Y_1": a - b}) for a, b in points]
        try:
            spec = parse(first(f"(assert (and (<= -1 X_0 1) (<= -1 X_1 1) {text}))", 2, 2))
        except EmptyQuery:
            assert not any(true)
            continue
        task, box = Task(net, spec, None), region(spec)
        for x, expected in zip(torch.tensor(points), true, strict=True):
            y = task.network(x[None])
            assert spec.property.broken(task.clauses, 0, x, y[0]) == expected
            inside = ((box.lower <= x) & (x <= box.upper)).all(1)
            assert not expected or (inside & (task.clauses.margin(y) <= 0)).any()
            solutions += expected
    assert solutions > 300


def test_the_reference_parser_reads_the_same_boxes_and_rows():
    vnnlib, compat = map(pytest.importorskip, ("vnnlib", "vnnlib.compat"))
    rng = random.Random(1)
    for _ in range(10):
        places = [f"X[0,{i},{j}]" for i in range(2) for j in range(3)]
        body = "".join(
            f"(assert (>= {x} {-rng.random():.6f})) (assert (<= {x} {rng.random():.6f}))"
            for x in places
        )
        rows = [f"(<= (* {rng.randint(1, 9)}.5 Y[0,{j}]) (+ Y[0,2] {j}.25))" for j in range(2)]
        text = second(f"{body} (assert (or {' '.join(rows)}))", "1,2,3", "1,3", "real")
        (case,) = compat.transform(vnnlib.parse_query_string(text))
        spec = parse(text)
        assert spec.property.boxes.nearest[:, 0].T.tolist() == [list(e) for e in case.input_box]
        clauses = spec.property.clauses(None, 1, 3)
        assert clauses.weight[0].tolist() == [p.coeff_matrix for p in case.output_constraints]
        assert (-clauses.bias[0]).tolist() == [p.rhs for p in case.output_constraints]


CLEAN = second("(assert (>= X[0,1] -0.5))\n(assert (<= X[0,1] 0.25))\n", "1,2") + (
    "(assert (== X[0,0] 0.0))\n(assert (>= Y[0] 1.0))\n"
)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("crlf.vnnlib", CLEAN.replace("\n", "\r\n").encode()),
        ("cr.vnnlib", ("; note\n" + CLEAN).replace("\n", "\r").encode()),
        ("mark.vnnlib", CLEAN.encode("utf-8-sig")),
        ("latin.vnnlib", ("; ±5° (assert\n" + CLEAN).encode("latin-1")),
        ("spaced.vnnlib", CLEAN.replace("[0,", " [ 0 , ; )\n").replace(" ", " \t").encode()),
        ("numerals.vnnlib", CLEAN.replace("-0.5", "(- 5E-1)").replace("0.25", "+.250").encode()),
        ("packed.vnnlib.gz", gzip.compress(CLEAN.encode())),
    ],
)
def test_files_as_users_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    box = region(bp.read_vnnlib(tmp_path / name))
    assert (box.lower.tolist(), box.upper.tolist()) == ([[0, -0.5]], [[0, 0.25]])


EITHER = "(assert (or (<= Y_0 0) (>= Y_0 1)))"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "X_0 is not declared"),
        (first(UNIT + "(assert (<= Y_0"), "line 3: this '\\(' is never closed"),
        (first(UNIT + ")"), "line 3: expected"),
        (first(UNIT + "(assert (<= Y_1 0))"), "line 3: 'Y_1' is neither"),
        (first(UNIT + "(assert (<= Y_0 0,5))"), "'0,5' is neither"),
        (first(UNIT + "(assert (<= Y_0 nan))"), "'nan' is neither"),
        (first(UNIT + "(assert (<= Y_0 1e999))"), "range of float64"),
        (first(UNIT + "(assert (<= (* 1e-999 Y_0) 1))"), "too small"),
        (first(UNIT + "(assert (<= (* X_0 Y_0) 1))"), "not linear"),
        (first(UNIT + "(assert (<= (/ Y_0 0) 1))"), "divides by zero"),
        (first(UNIT + "(assert (or))"), "not a comparison"),
        (first(UNIT + "(assert (() Y_0 0))"), "not a comparison"),
        (first(UNIT + "(push 1)"), "not a command"),
        (first(UNIT + "(declare-const X_0 Real)"), "declared twice"),
        (first(UNIT + "(declare-const X_2 Real)"), "X_1 is not declared"),
        (first("(assert (<= X_0 1))"), "input 0 has no lower bound"),
        (first("(assert (<= 2 X_0 1))"), "above 2.0 and below 1.0"),
        (first("(assert (< 1 X_0 1))"), "no input meets"),
        (second(UNIT + "(assert (<= Y[1] 0))"), "not an entry"),
        (second(UNIT + "(assert (<= Y[-1] 0))"), "whole numbers"),
        (second(UNIT + "(assert (<= Y_0 1e39))"), "range of float32"),
        (second(UNIT + "(assert (<= (* 1e30 Y_0) 1))"), "might overflow"),
        (second(UNIT, element="int32"), "real or float32"),
        (second(UNIT).replace("2.0", "3.0"), "version"),
        (second("(declare-network M)"), "only one network"),
        (second("", inputs="100000,100000"), "entries"),
        (first("(assert " + "(not " * 300), "200 levels"),
        (first(UNIT + EITHER * 40), "100,000 cases"),
        (first(UNIT + EITHER * 12, outputs=1000), "16,777,216 entries"),
        (first(UNIT + "(assert (<= Y_0 (* " + "1e999 " * 9 + ")))"), "bits"),
        (first(UNIT + "(assert (<= Y_0 " + "9" * 5000 + "))"), "1200 characters"),
    ],
    ids=lambda value: value[-24:],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "bad.vnnlib").write_text(text)
    with pytest.raises(bp.BoundpropError, match=f"bad.vnnlib: .*{message}"):
        bp.read_vnnlib(tmp_path / "bad.vnnlib")


def test_the_deepest_nesting_allowed_is_read():
    for write, element in itertools.product((first, second), ("(- {})", "(+ 1 {})")):
        term, formula = "Y_0", "(<= Y_0 0)"
        for level in range(syntax.MAX_DEPTH - 3):
            term = element.format(term)
            formula = f"({('and', 'or')[level % 2]} (<= Y_0 1) {formula})"
        for assertion in (f"(<= {term} 1000)", formula):
            assert solve(write(f"{UNIT} (assert {assertion})")).status == "falsified"


def test_unreadable_files(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax, "MAX_CHARACTERS", 10_000)
    files = {
        "bomb.gz": (gzip.compress(b" " * 10**6), "limit"),
        "cut.gz": (gzip.compress(CLEAN.encode())[:-20], "cannot read .*cut.gz"),
        "wide.vnnlib": (CLEAN.encode("utf-16"), "UTF-8"),
    }
    for name, (data, message) in files.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(bp.FormatError, match=message):
            bp.read_vnnlib(tmp_path / name)
    with pytest.raises(bp.FormatError, match="No such file"):
        bp.read_vnnlib(tmp_path / "absent.vnnlib")


def test_a_query_must_fit_the_network():
    with pytest.raises(bp.SpecError, match="1 outputs, but the network has 2"):
        solve(first(UNIT), linear([1], [2]))
    with pytest.raises(bp.SpecError, match="float32, but the network takes"):
        solve(second(UNIT), linear([1]).double())
    ranked = nn.Sequential(linear([1], [-1]), nn.Softmax(1)).eval()
    text = first("(assert (<= 1 X_0 2)) (assert (<= Y_0 {}))", outputs=2)
    assert solve(text.format("Y_1"), ranked).status == "verified"
    with pytest.raises(bp.SpecError, match="softmax"):
        solve(text.format("0.9"), ranked)
