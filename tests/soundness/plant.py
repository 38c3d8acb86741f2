"""Show that the fuzzer can fail: plant one bug at a time in a temporary copy of the package.

    python tests/soundness/plant.py [WORD ...]

Words select bugs by name. The quick profile runs first, and then the activations' contract tests.
A bug counts as caught only if a witness or an oracle contradicts a claim; a crash does not count.
The copy's comparison of an import with its source is switched off, since it would stop the
importer's bugs before the fuzzer saw them.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SUITES = ["tests/soundness", "tests/test_layers_activations.py"]
UNCHECKED = (
    "io/models/check.py",
    "def check(network: Network) -> None:\n",
    "def check(network: Network) -> None:\n    return\n",
)

# The file, the right code, and the wrong code.
BUGS = {
    "swapped slopes": (
        "domains/sweep.py",
        "high - slope, most",
        "low - slope, most",
    ),
    "bias dropped in folding": ("io/models/fold.py", "factor * bias + shift", "factor * bias"),
    "max pooling padded with zero": (
        "io/models/pooling.py",
        "    index = F.pad(x.index, _sides(x, pooled, span, step, margin), value=-1)\n",
        "    from boundprop.io.models.graph import RULES\n"
        "    x, margin = RULES['pad'](x, [margin[1]] * 2 + [margin[0]] * 2).settled(), (0, 0)\n"
        "    index = F.pad(x.index, _sides(x, pooled, span, step, margin), value=-1)\n",
    ),
    "window offset ignores the stride": (
        "domains/rows.py",
        "oy * ty + layer.padding[0]",
        "oy + layer.padding[0]",
    ),
    "window overhang not zeroed": ("domains/backward.py", "rows = rows.inside()", "pass"),
    "residual rows overwritten": (
        "domains/backward.py",
        "rows = rows + partial.waiting[i]",
        "pass",
    ),
    "errors subtracted in a difference": (
        "layers/affine.py",
        "return sum(radii[1:], radii[0])",
        "return self.linear(*radii).abs()",
    ),
    "rotation's remainder missing": (
        "specs/geometry/motions.py",
        "sag * sizes + lag * sizes.flip(0) + rounding",
        "0 * sizes + rounding",
    ),
    "product's remainder missing": (
        "enclosure.py",
        " + self.deviation * other.deviation",
        "",
    ),
    "blur's remainder taken at the ends only": (
        "specs/kernels/gaussian.py",
        "low, high = residuals.amin(1), residuals.amax(1)",
        "low, high = residuals[:, [0, -1]].aminmax(dim=1)",
    ),
    "2-norm ball bounded as a 1-norm ball": (
        "regions/balls.py",
        "scaled.square().sum(-1, keepdim=True)",
        "scaled.square().amax(-1, keepdim=True)",
    ),
    "a window sees half of its ball": (
        "domains/backward.py",
        "Cell(kind(radii), *box)",
        "Cell(kind(radii / 2), *box)",
    ),
    "clip's upper line aimed at the wrong end": (
        "layers/piecewise.py",
        "b * (1 - above)",
        "b - above * upper",
    ),
    "a knot of SiLU left out": (
        "layers/curves.py",
        "knots = (-2.3993572805154675, 2.3993572805154675)",
        "knots = (2.3993572805154675,)",
    ),
    "GELU taken as monotone": (
        "layers/curves.py",
        "self.approximate = approximate",
        "self.approximate, self.increasing = approximate, True",
    ),
    "rounding of the centre dropped": (
        "enclosure.py",
        " + of_centre * centre.to(deviation.dtype).abs()",
        "",
    ),
    "rounding dropped in back-substitution": (
        "domains/sweep.py",
        "of_centre = layer.roundoff(layer.terms, self.precision.centre) * room",
        "of_centre = 0.0",
    ),
    "a wedge's taper sent through W": (
        "domains/wedge.py",
        "mapped(layer.magnitude, tapers)",
        "mapped(layer.linear, tapers)",
    ),
    "a kernel's sum drops its last entries": (
        "fusion/source.py",
        '"0.0"\n            for lanes in self.lanes, 1:',
        '"0.0"\n            for lanes in [self.lanes]:',
    ),
    "a gap between a box's pieces": (
        "search/parameters.py",
        "face(tick + 1)",
        "face(tick + 0.9)",
    ),
    "a box shrunk too far": (
        "search/parameters.py",
        "level - offset + fall",
        "level - offset + fall / 2",
    ),
    "float32 execution ignored": (
        "domains/sweep.py",
        "if execution is None or layer is None",
        "if True or layer is None",
    ),
}


def fuzz(*edits: tuple[str, str, str]) -> str:
    """What the quick profile makes of a copy with these edits."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("boundprop", "tests"):
            shutil.copytree(ROOT / part, copy / part)
        for name, right, wrong in edits:
            path = copy / "boundprop" / name
            if (source := path.read_text()).count(right) != 1:
                return f"STALE: {name} does not hold {right!r} exactly once"
            path.write_text(source.replace(right, wrong))
        # `python -m` puts the copy first on the path.
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", *SUITES]
        run = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    if run.returncode == 0:
        return "passed"
    failed = re.search(r"^(?:FAILED|ERROR) tests/(.+?)(?: - .*)?$", run.stdout, re.MULTILINE)
    test = failed[1] if failed else run.stderr
    sign = r"^E .*Unsound" if test.startswith("soundness") else r"^E +(assert|AssertionError)"
    return f"{'caught by' if re.search(sign, run.stdout, re.MULTILINE) else 'CRASHED in'} {test}"


def main(words: list[str]) -> int:
    chosen = [name for name in BUGS if not words or any(word in name for word in words)]
    control = "passed" if words else fuzz(UNCHECKED)
    if control != "passed":
        print(f"with no bug: {control}")
        return 1
    caught = 0
    for name in chosen:
        outcome = fuzz(UNCHECKED, BUGS[name])
        caught += outcome.startswith("caught")
        print(f"{name:<42}{'MISSED' if outcome == 'passed' else outcome}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
