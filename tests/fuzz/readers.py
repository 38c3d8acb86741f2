"""Fuzz a reader with Atheris: any file is either read or gets a BoundpropError.

    pip install atheris
    python tests/fuzz/readers.py KIND -max_total_time=60

KIND is toml, csv, npy, npz, idx, png or jsonl.
"""

import io
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import torch
from PIL import Image

with atheris.instrument_imports(include=["boundprop"]):
    import boundprop as bp
    from boundprop.io import records, spec_file
    from boundprop.io.images import Images

IMAGES = np.arange(192, dtype=np.uint8).reshape(3, 8, 8)
PROPERTIES = (
    'type = "TopK"\nk = 2',
    'type = "Target"\ntarget = 1',
    'type = "Within"\nvalues = [1, 2, 3]\ntolerance = 1/2',
    'type = "Linear"\nformula = [[[[1, 0, -1], 0.5]]]',
)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def seeds(kind):
    rows = [",".join(map(str, [1, *image.ravel()])) for image in IMAGES]
    specs = [path.read_text() for path in (Path(__file__).parents[2] / "specs").rglob("*.toml")]
    record = {"index": 0, "status": "falsified", "run": {"command": "verify"}, "name": "=1"}
    record |= {"misclassified": False, "seconds": 0.5}
    pictures = [Image.fromarray(IMAGES[0]).convert(mode) for mode in ("L", "P", "RGB")]
    return {
        "toml": [s.encode() for s in specs + [f"{specs[0]}[property]\n{p}" for p in PROPERTIES]],
        "csv": ["\n".join(rows).encode(), b"title\n,a;b;label\r\n0,5;1e-1;2\r\n", b'1,"2",3\n'],
        "npy": [saved(np.save, x) for x in (IMAGES, IMAGES.T / 255, IMAGES[0, 0])],
        "npz": [saved(np.savez, x=IMAGES, y=y) for y in (np.eye(3), [0, 1, 2], ["1", "2", "a"])],
        "idx": [struct.pack(">HBB3I", 0, 8, 3, *IMAGES.shape) + IMAGES.tobytes()],
        "png": [saved(p.save, form) for p in pictures for form in ("PNG", "GIF", "TIFF", "BMP")],
        "jsonl": [2 * records.line(record | {"counterexample": {"parameters": {"angle": 1.5}}})],
    }[kind]


def read(kind, path):
    if kind == "toml":
        spec = spec_file.read(path).on(torch.full((1, 1, 4, 4), 0.5), [0])
        spec.property.clauses(spec.labels, 1, 3)
    elif kind == "jsonl":
        records.write_csv(list(map(records.row, records.read(path))), path.with_suffix(".csv"))
    else:
        for shape in (None, (1, 8, 8)):
            assert all(np.isfinite(sample.pixels).all() for sample in Images(path, shape=shape))


def main(folder, kind):
    def attempt(data):
        (path := folder / f"input.{kind}").write_bytes(data)
        with suppress(bp.BoundpropError):
            read(kind, path)

    (folder / "corpus").mkdir()
    for n, seed in enumerate(seeds(kind)):
        (folder / "corpus" / str(n)).write_bytes(seed)
    atheris.Setup([*sys.argv, str(folder / "corpus")], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), sys.argv.pop(1))
