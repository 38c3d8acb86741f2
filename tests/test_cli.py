"""The command line, from a user's files to verdicts, resumed runs and reports."""

import csv
import importlib
import json
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import boundprop as bp
from boundprop.cli import main
from boundprop.io import records
from boundprop.io.example import FOLDER
from boundprop.runs.jobs import Job

# Once armed, the model kills the process that runs it, as soon as a result has been written.
MODEL = """
import os, signal, torch
from torch import nn

class Model(nn.Sequential):
    def forward(self, x):
        if os.path.exists("armed") and os.path.exists("out.jsonl") and os.stat("out.jsonl").st_size:
            try:
                os.rename("armed", "fired")
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return super().forward(x)

def build(seed=0):
    torch.manual_seed(seed)
    return Model(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(36, 3))

def other():
    return build(1)
"""
SPEC = '[[perturbations]]\ntype = "Rotate"\nlo = -{0}\nhi = {0}\n'
FILES = "spec.toml --network tiny:build --images data.npz"
VERIFY = f"verify {FILES} --output out.jsonl"
REPORT = f"report {FILES} --radius-images 0 --spectrum-images 0"


def run(command):
    return main(command.split())


def lines(path="out.jsonl"):
    return sorted(map(json.loads, Path(path).read_text().splitlines()), key=lambda r: r["index"])


def statuses(path="out.jsonl"):
    assert [record["index"] for record in lines(path)] == list(range(len(lines(path))))
    return [record["status"] for record in lines(path)]


class Case:
    def __init__(self, count):
        exec(MODEL, names := {})
        self.model = names["build"]().eval()
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, 3, 8, 8), np.uint8)
        self.images = torch.from_numpy(self.pixels) / 255
        self.labels = self.model(self.images).argmax(1)
        self.labels[1] = (self.labels[1] + 1) % 3
        np.savez("data.npz", images=self.pixels, labels=self.labels)
        self.spec = bp.Spec(self.images, self.labels, bp.Rotate(-8, 8))

    def expected(self):
        found = [result.status for result in bp.verify(self.model, self.spec)]
        assert set(found[2:]) == {"verified", "falsified"}
        return found


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("tiny.py").write_text(MODEL)
    Path("spec.toml").write_text(SPEC.format(8))
    return Case(24)


def test_help_loads_no_heavy_library():
    code = (
        "import sys, contextlib; from boundprop.cli import main\n"
        "for command in ([], ['verify'], ['attack'], ['radius'], ['spectrum'], ['report']):\n"
        "    with contextlib.suppress(SystemExit): main([*command, '--help'])\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert b"exit codes" in subprocess.check_output([sys.executable, "-c", code])


@pytest.mark.parametrize("command", ["verify", "attack", "radius", "report"])
def test_help_offers_vnnlib_only_where_it_is_read(capsys, command):
    with pytest.raises(SystemExit):
        run(f"{command} --help")
    assert (".vnnlib" in capsys.readouterr().out) == (command in ("verify", "attack"))


def test_the_demo_prints_a_table_and_the_credit(capsys, monkeypatch):
    net, images, labels = bp.example(12)
    monkeypatch.setattr("boundprop.io.example.example", lambda: (net, images, labels))
    assert run("demo") == 0
    printed = capsys.readouterr().out
    rows = [row.split()[-5:-1] for row in printed.splitlines() if row.startswith(("Uneven", "Rot"))]
    assert [sum(map(int, row)) for row in rows] == [12, 12] and "Zalando" in printed


def test_verify_agrees_with_the_api_and_its_counterexamples_replay(case, capsys):
    assert run(f"{VERIFY} --csv out.csv") == 1
    assert statuses() == case.expected()
    assert "misclassified       1" in capsys.readouterr().out
    for record in lines():
        assert record["format"] == 1 and record["misclassified"] == (record["index"] == 1)
        if found := record["counterexample"]:
            assert case.model(torch.tensor([found["input"]])).argmax() != record["label"]
    assert run("export out.jsonl --csv again.csv") == 0
    assert Path("again.csv").read_bytes() == Path("out.csv").read_bytes()
    with open("out.csv", encoding="utf-8-sig") as file:
        assert [row["status"] for row in csv.DictReader(file)] == statuses()


def test_exit_codes(case):
    Path("spec.toml").write_text(SPEC.format(0.01))
    assert run(f"verify {FILES} --limit 1") == 0
    assert run(f"attack {FILES} --limit 1") == 3
    assert run(f"attack {FILES} --limit 2 --method annealing") == 1


def test_a_vnnlib_file_gives_one_line(case):
    declared = [f"(declare-const X_{k} Real)" for k in range(784)]
    declared += [f"(declare-const Y_{k} Real)" for k in range(10)]
    box = [f"(assert (>= X_{k} 0)) (assert (<= X_{k} 0.001))" for k in range(784)]
    Path("p.vnnlib").write_text("\n".join([*declared, *box, "(assert (>= Y_0 1000))"]))
    for _ in range(2):
        assert run(f"verify p.vnnlib --network {FOLDER / 'fashion.onnx'} --output out.jsonl") == 0
    assert statuses() == ["verified"]


def test_mean_and_std_act_after_the_perturbation(case):
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.5, 0.25, 0.125])

    class Normalise(nn.Module):
        def forward(self, x):
            return (x - mean.view(3, 1, 1)) / std.view(3, 1, 1)

    case.model = nn.Sequential(Normalise(), case.model)
    run(f"{VERIFY} --mean 0.4,0.5,0.6 --std 0.5 1/4 0.125")
    assert statuses() == case.expected()


def test_an_unlabelled_grey_picture_keeps_the_models_own_class(case, capsys):
    Image.fromarray(case.pixels[0, 0]).save("one.png")
    run(VERIFY.replace("data.npz", "one.png"))
    assert lines()[0]["label"] == case.model(case.images[:1, [0, 0, 0]]).argmax()
    assert "no labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change, message",
    [
        ("--network missing.onnx", "missing.onnx"),
        ("--network weights.pt", "never unpickled"),
        ("--network tiny:missing", "no attribute 'missing'"),
        (f"--network {FOLDER / 'fashion.onnx'}", "(1, 28, 28) is expected"),
        ("--images missing", "No such file"),
        ("--images normalised.npy", "normalised.npy[5]"),
        ("--labels 3", "out of range"),
        ("--std 0", "std must be positive"),
        ("--mean 1,2", "mean has 2 values"),
        ("--device abacus", "abacus"),
        ("--output spec.toml", "is not a result"),
        ("--csv data.npz", "name another"),
        ("--csv spec.toml", "name another"),
        ("--output /dev/full", "No space left"),
    ],
)
def test_a_mistake_is_one_line(case, capsys, change, message):
    np.save("normalised.npy", case.images - (torch.arange(24) == 5).float().view(-1, 1, 1, 1))
    assert run(f"{VERIFY} {change}") == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1
    assert Path("spec.toml").read_text() == SPEC.format(8)


def test_a_read_only_folder_is_refused_before_the_work(case, capsys, monkeypatch):
    # Permissions do not bind root, so the answer is staged.
    monkeypatch.setattr("os.access", lambda path, mode: Path(path).name != "locked")
    assert run(f"{VERIFY} --csv locked/out.csv") == 2
    assert "cannot be written" in capsys.readouterr().err and not Path("out.jsonl").exists()


def test_resume_keeps_whole_lines_and_follows_a_higher_limit(case):
    run(f"{VERIFY} --limit 6")
    written = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(written[:-20])
    Path("spec.toml").write_text("# the same set\n" + SPEC.format(8.0))
    assert run(VERIFY) == 1 and statuses() == case.expected()
    assert Path("out.jsonl").read_bytes().splitlines()[:5] == written.splitlines()[:5]


def test_only_a_torn_last_line_is_ever_dropped(case, capsys):
    run(f"{VERIFY} --limit 3")
    written = Path("out.jsonl").read_bytes()
    for damaged in (written.replace(b"\n", b"\r"), written[:50] + b"\n" + written):
        Path("out.jsonl").write_bytes(damaged)
        assert run(VERIFY) == 2 and "line 1 of" in capsys.readouterr().err
        assert Path("out.jsonl").read_bytes() == damaged


def test_more_effort_redoes_only_the_unknown(case):
    run(f"{VERIFY} --no-branch --no-attack --domain interval")
    assert "unknown" in statuses()
    run(VERIFY)
    assert statuses() == case.expected()
    written = Path("out.jsonl").read_bytes()
    assert run(f"{VERIFY} --timeout 5") == 1 and Path("out.jsonl").read_bytes() == written


@pytest.mark.parametrize("mistake", ["--precision 2", "--timeout 1 --device abacus"])
def test_a_failed_rerun_loses_nothing(case, mistake):
    radius = f"radius {FILES} --limit 2 --precision 0.5 --output out.jsonl"
    run(radius)
    written = Path("out.jsonl").read_bytes()
    assert run(f"{radius} {mistake}") == 2 and Path("out.jsonl").read_bytes() == written


def test_an_interrupted_rerun_keeps_old_and_new_and_the_last_line_counts(case, monkeypatch):
    run(f"{VERIFY} --no-branch --no-attack --domain interval")
    written, work, expected = Path("out.jsonl").read_bytes(), Job.__call__, case.expected()

    def one_chunk(job, samples):
        if Path("out.jsonl").read_bytes() != written:
            raise KeyboardInterrupt
        return work(job, samples)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "__call__", one_chunk)
        assert run(VERIFY) == 130
    assert Path("out.jsonl").read_bytes().startswith(written) and len(lines()) > 24
    run("export out.jsonl --csv out.csv")
    with open("out.csv", encoding="utf-8-sig") as file:
        exported = [row["status"] for row in csv.DictReader(file)]
    assert len(exported) == 24 and exported[:8] == expected[:8] and "unknown" in exported
    assert run(VERIFY) == 1 and statuses() == expected


def unknown(record):
    return record | {"status": "unknown", "counterexample": None}


@pytest.mark.parametrize("again", [f"{VERIFY} --survey 8", f"{REPORT} --results out.jsonl"])
def test_a_counterexample_outlives_a_rerun_that_misses_it(case, capsys, monkeypatch, again):
    run(VERIFY)
    written, work, first = Path("out.jsonl").read_bytes(), Job.__call__, capsys.readouterr().out
    monkeypatch.setattr(Job, "__call__", lambda *given: list(map(unknown, work(*given))))
    run(again)
    assert Path("out.jsonl").read_bytes() == written and first in capsys.readouterr().out


def test_unknowns_do_not_crowd_counterexamples_out_of_a_report(case, monkeypatch):
    last, work = max(n for n, s in enumerate(case.expected()) if s == "falsified"), Job.__call__
    monkeypatch.setattr("boundprop.runs.dossier.MOST_COUNTEREXAMPLES", 1)
    monkeypatch.setattr(
        Job, "__call__", lambda *x: [r if r["index"] == last else unknown(r) for r in work(*x)]
    )
    assert run(REPORT) == 0 and Parsed("report.html").tags.count("section") == 1


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("tiny:build", "tiny:other", "another model"),
        ("tiny:build", "tiny:build --mean 0.5", "another model"),
        ("spec.toml", "wider.toml", "another specification"),
        ("data.npz", "edited.npz", "another data set"),
        ("data.npz", "data.npz --labels 0", "another data set"),
        ("verify", "verify --guarantee float32", "other options"),
        ("verify", "attack", "another command"),
    ],
)
def test_resume_refuses_other_inputs(case, capsys, old, new, message):
    Path("wider.toml").write_text(SPEC.format(9))
    case.pixels[2, 0, 0, 0] ^= 1
    np.savez("edited.npz", images=case.pixels, labels=case.labels)
    run(f"{VERIFY} --limit 3")
    written = Path("out.jsonl").read_bytes()
    assert run(VERIFY.replace(old, new)) == 2 and message in capsys.readouterr().err
    assert Path("out.jsonl").read_bytes() == written


ACTIVATION = """
import boundprop as bp, tiny, torch

class Bent(torch.nn.Module, bp.PiecewiseLinear):
    breakpoints = (0.0,)
    steepness = 1.0

    def forward(self, z):
        return z.clamp_min(0) + 0.25 * z.clamp_max(0)

model = tiny.build()
model[1] = Bent()
"""


@pytest.mark.parametrize("old, new", [("0.25", "0.5"), ("(0.0,)", "(0.0, 1.0)"), ("1.0", "2.0")])
def test_resume_refuses_an_edited_activation(case, capsys, old, new):
    def verify(source):
        name = f"bent{abs(hash(source))}"
        Path(f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return run(VERIFY.replace("tiny:build", f"{name}:model") + " --limit 1")

    assert verify(ACTIVATION) != 2
    written = Path("out.jsonl").read_bytes()
    assert verify(f"{ACTIVATION}# a comment") != 2
    assert verify(ACTIVATION.replace(old, new)) == 2 and "another model" in capsys.readouterr().err
    assert Path("out.jsonl").read_bytes() == written


@pytest.mark.parametrize(
    "old, new",
    [("real", "float32"), (">= Y[0]", "> Y[0]"), (">= X[0]", "> X[0]"), ("Y[0] X[0]", "Y[0] X[1]")],
)
def test_resume_refuses_another_query(case, capsys, old, new):
    Path("line.py").write_text("import torch\nmodel = torch.nn.Linear(2, 1)")
    query = (
        "(vnnlib-version <2.0>)"
        "(declare-network N (declare-input X real [2]) (declare-output Y real [1]))"
        "(assert (and (>= X[0] 8) (<= X[0] 9) (>= X[1] 8) (<= X[1] 9) (>= Y[0] X[0])))"
    )
    command = "verify p.vnnlib --network line:model --output out.jsonl"
    Path("p.vnnlib").write_text(query)
    assert run(command) != 2
    written = Path("out.jsonl").read_bytes()
    Path("p.vnnlib").write_text(query.replace(old, new))
    assert run(command) == 2 and "another specification" in capsys.readouterr().err
    assert Path("out.jsonl").read_bytes() == written


@pytest.mark.parametrize("labelled", [True, False])
def test_a_target_that_is_some_images_class_stops_the_run_at_its_start(case, capsys, labelled):
    Path("mean.py").write_text(
        "from torch import nn\nmodel = nn.Sequential(nn.AvgPool2d(8), nn.Flatten())"
    )
    labels = 2 * (np.arange(24) == 20)
    np.savez("data.npz", images=np.eye(3)[labels, :, None, None] * np.ones((8, 8)), labels=labels)
    if not labelled:
        np.savez("data.npz", images=np.load("data.npz")["images"])
    Path("spec.toml").write_text(SPEC.format(8) + '[property]\ntype = "Target"\ntarget = 2')
    assert run(VERIFY.replace("tiny:build", "mean:model")) == 2
    assert "[20] is of class 2" in capsys.readouterr().err and not Path("out.jsonl").exists()


def test_two_runs_cannot_share_a_file(case, capsys):
    with records.appending(Path("out.jsonl"), bool):
        assert run(VERIFY) == 2 and "another run" in capsys.readouterr().err


def test_a_killed_run_resumes(case):
    Path("armed").touch()
    killed = subprocess.run([sys.executable, "-m", "boundprop", *VERIFY.split()])
    assert killed.returncode == -signal.SIGKILL and 0 < len(lines()) < 24
    assert run(VERIFY) == 1 and statuses() == case.expected()


def test_a_cluster_survives_a_killed_worker(case):
    case = Case(100)
    Path("armed").touch()
    assert run(f"{VERIFY} --workers 2") == 1
    assert Path("fired").exists() and statuses() == case.expected()


def test_the_workers_of_a_host_take_its_gpus_in_turn():
    from boundprop.runs.cluster import gpu_of

    addresses = ["tcp://a:1", "tcp://b:1", "tcp://a:2", "tcp://a:3"]
    assert [gpu_of(a, addresses, 2)[-1] for a in addresses] == ["0", "0", "1", "0"]
    assert gpu_of(addresses[0], addresses, 0) is None


def test_radius_and_spectrum(case, capsys):
    run(f"radius {FILES} --limit 4 --precision 0.3 --output out.jsonl")
    assert statuses() == case.expected()[:4]
    assert all(record["proved"] <= (record["broken"] or 8) for record in lines())
    run(
        "spectrum --network tiny:build --images data.npz --limit 1 --frequencies 1 --output s.jsonl"
    )
    assert lines("s.jsonl")[0]["frequencies"] == [[0, 0]] and "(0, 0)" in capsys.readouterr().out


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_report_is_self_contained_and_names_stay_text(case):
    names = ["<script>", "=1+1", "plain"]
    for name in names:
        Path("pictures", name).mkdir(parents=True)
    for n, (pixels, label) in enumerate(zip(case.pixels, case.labels, strict=True)):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(f"pictures/{names[label]}/<script>{n}.png")
    files = FILES.replace("data.npz", "pictures")
    small = "--radius-images 2 --spectrum-images 1 --frequencies 1"
    assert run(f"report {files} --results out.jsonl {small}") == 0
    page, expected = Parsed("report.html"), case.expected()
    assert "script" not in page.tags and "<script>1.png" in page.text
    assert all(source.startswith("data:image/") for source in page.sources)
    assert page.tags.count("section") == expected[2:].count("falsified") + (
        expected[0] == "falsified"
    )
    for wanted in ("Where it breaks", "against radius", "Certified spectrum", bp.__version__):
        assert wanted in page.text
    assert lines()[0]["run"]["network"] in page.text

    run("export out.jsonl --csv out.csv")
    assert ",'=1+1/" in Path("out.csv").read_text() and ",=" not in Path("out.csv").read_text()


def test_the_api_draws_the_same_figures(case):
    spec = bp.Spec(case.images[:8], case.labels[:8], [bp.Rotate(-8, 8), bp.Translate((-1, 1))])
    results = bp.verify(case.model, spec, branch=bp.Branch(survey=4), timeout=1)
    broken = [n for n, r in enumerate(results) if r.counterexample and not r.misclassified]
    maps = bp.plot_ranges(results).axes
    assert [(a.get_xlabel(), a.get_ylabel()) for a in maps[:1]] == [("angle", "x")]
    assert len(bp.plot_counterexample(case.images[broken[0]], results[broken[0]]).axes) == 3
    bp.write_report("api.html", case.model, spec, results)
    assert Parsed("api.html").tags.count("section") == len(broken)


def test_the_accuracy_curves_bracket_the_truth():
    radii = [
        bp.Radius(0.5, 0.75),
        bp.Radius(2),
        bp.Radius(0, 0.5),
        bp.Radius(1, misclassified=True),
    ]
    unbroken, verified, _ = bp.plot_accuracy(radii).axes[0].lines
    assert verified.get_xdata().tolist() == [0, 0.5, 0.75, 1, 2]
    assert verified.get_ydata().tolist() == [0.5, 0.5, 0.25, 0.25, 0.25]
    assert unbroken.get_ydata().tolist() == [0.75, 0.75, 0.5, 0.25, 0.25]
