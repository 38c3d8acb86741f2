"""One HTML file that needs no other, runs no script, and shows users' text as text."""

import base64
import hashlib
import io
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from boundprop import __version__
from boundprop.errors import SpecError
from boundprop.io.digest import network_digest
from boundprop.io.models import Model, load
from boundprop.radii import Radius, Spectrum
from boundprop.reports import figures
from boundprop.results import Result, Results, Status
from boundprop.specs.spec import Spec, check_spec

MOST_COUNTEREXAMPLES = 200
MOST_ROWS = 1000
THUMBNAIL = 256

GUARANTEES = {
    "real": "Verified is a proof about the network over the real numbers, for every member of the "
    "set, with the verifier's own rounding accounted for.",
    "float32": "Verified is a proof about the network over the real numbers and in float32, for "
    "every member of the set, with the verifier's own rounding accounted for.",
}


@dataclass(frozen=True, eq=False)
class Page:
    """What a report shows.

    Attributes:
        facts: What was checked, as lines of a table.
        spec: The specification on a few images, to draw members of the set.
        originals: By position, at least the images of the counterexamples to show.
    """

    facts: dict[str, str]
    specification: str
    spec: Spec
    results: Sequence[Result]
    originals: Mapping[int, Tensor]
    labels: Sequence[int | None]
    names: Sequence[str] = ()
    classes: Sequence[str] = ()
    radii: Sequence[Radius] = ()
    spectrum: Spectrum | None = None
    description: str = ""

    def write(self, path: Path) -> None:
        source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        rows = [self._row(n, result) for n, result in enumerate(self.results)]
        unproved = [row for row in rows if row["verdict"] != Status.VERIFIED]
        page = template.render(
            page=self,
            version=__version__,
            counts=Results(self.results).counts(),
            guarantee=self.results[0].guarantee,
            guarantees=GUARANTEES,
            figures={name: _svg(figure) for name, figure in self._figures().items()},
            median=statistics.median_low(
                [r.proved for r in self.radii if not r.misclassified] or [0]
            ),
            cards=[self._card(n, rows[n]) for n in with_counterexamples(self.results)],
            rows=unproved[:MOST_ROWS],
            unproved=len(unproved),
        )
        path.write_text(page, "utf-8", errors="replace")

    def _figures(self) -> dict[str, Figure]:
        drawn = {"counts": figures.plot_counts(self.results)}
        if self.spec.images.ndim == 4:
            drawn["samples"] = figures.plot_samples(self.spec)
        if any(result.ranges and not result.misclassified for result in self.results):
            drawn["ranges"] = figures.plot_ranges(self.results)
        if self.radii:
            drawn["accuracy"] = figures.plot_accuracy(self.radii)
        if self.spectrum is not None:
            drawn["spectrum"] = figures.plot_spectrum(self.spectrum)
        return drawn

    def _class(self, number: int | None) -> str:
        if number is None:
            return ""
        return self.classes[number] if number < len(self.classes) else f"class {number}"

    def _row(self, n: int, result: Result) -> dict[str, Any]:
        return {
            "index": n,
            "name": self.names[n] if self.names else "",
            "label": self._class(self.labels[n]),
            "verdict": "misclassified" if result.misclassified else result.status,
            "reason": f"{result.status} over the set" if result.misclassified else result.reason,
        }

    def _card(self, n: int, row: dict[str, Any]) -> dict[str, Any]:
        found, original = self.results[n].counterexample, self.originals[n]
        assert found is not None
        pictures = figures.comparison(original, found.input) if original.ndim == 3 else {}
        numbers = [f"{k} = {v:.4g}" for k, v in found.parameters.items() if isinstance(v, float)]
        change = (found.input.cpu().double() - original.cpu().double()).abs().max().item()
        return row | {
            "pictures": {name: _png(picture) for name, picture in pictures.items()},
            "predicted": self._class(int(found.output.argmax()))
            if self.spec.property.ranks
            else "",
            "parameters": ", ".join(numbers) or f"largest change {change:.3g}",
        }


def with_counterexamples(results: Sequence[Result]) -> list[int]:
    """The positions of the correctly classified inputs whose counterexamples a report shows."""
    shown = (n for n, r in enumerate(results) if r.counterexample and not r.misclassified)
    return list(shown)[:MOST_COUNTEREXAMPLES]


def _inline(kind: str, data: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def _svg(figure: Figure) -> str:
    figure.savefig(data := io.BytesIO(), format="svg", dpi=200, metadata={"Date": None})
    return _inline("svg+xml", data)


def _png(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(data := io.BytesIO(), "PNG")
    return _inline("png", data)


def model_facts(model: object, imported: str) -> dict[str, str]:
    """A model's name and hashes. That of the imported network covers its layers and weights."""
    is_path = isinstance(model, str | os.PathLike)
    facts = {"Model": str(model) if is_path else type(model).__name__}
    if is_path and Path(facts["Model"]).is_file():
        with open(facts["Model"], "rb") as file:
            facts["SHA-256 of the file"] = hashlib.file_digest(file, "sha256").hexdigest()
    return facts | {"SHA-256 of the imported network": imported}


def write_report(
    path: str | os.PathLike[str],
    net: Model,
    spec: Spec,
    results: Sequence[Result],
    *,
    radii: Sequence[Radius] = (),
    spectrum: Spectrum | None = None,
    names: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> None:
    """Write the results of `verify(net, spec)` as a self-contained HTML page.

    Args:
        radii, spectrum: From `certified_radius` and `certified_spectrum`, if they are to be shown.
        names: One for each image, such as its file's.
        classes: One name for each output.
    """
    check_spec(spec)
    if len(results) != len(spec) or len(names) not in (0, len(spec)):
        raise SpecError(
            f"there are {len(results)} results and {len(names)} names for {len(spec)} inputs"
        )
    imported = network_digest(load(net, spec.images.shape[1:]))
    facts = model_facts(net, imported) | {
        "Images": f"{len(spec)} of shape {tuple(spec.images.shape[1:])}"
    }
    labels = [None] * len(spec) if spec.labels is None else spec.labels.tolist()
    text = "\n".join(
        [*map(repr, spec.perturbations), f"property: {spec.property}", f"clip: {spec.clip}"]
    )
    originals = {n: spec.images[n] for n in with_counterexamples(results)}
    Page(facts, text, spec, results, originals, labels, names, classes, radii, spectrum).write(
        Path(path)
    )
