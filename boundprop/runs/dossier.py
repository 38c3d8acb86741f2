"""The runs behind a report: verdicts for every image, and radii and a spectrum for a few."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from boundprop.io.digest import digest
from boundprop.io.records import Record
from boundprop.radii import Radius, spectrum_bands
from boundprop.reports.figures import SAMPLES
from boundprop.reports.page import MOST_COUNTEREXAMPLES, Page, with_counterexamples
from boundprop.results import Result
from boundprop.runs.encoding import radius_of, result_of, spectrum_of
from boundprop.runs.jobs import Job
from boundprop.runs.study import Study
from boundprop.search import Branch
from boundprop.specs.properties import TopK

# How finely the ranges of one or two parameters are mapped. More are not worth the time.
SURVEYS = {1: 32, 2: 8}
PRECISION = 0.1

Execute = Callable[[Job, Path, Callable[[Record], None], Collection[int] | None], None]


@dataclass(frozen=True, eq=False)
class Dossier:
    """Each run has a file in `folder` that is named after its inputs, so a rerun resumes it."""

    study: Study
    folder: Path
    execute: Execute
    guarantee: str
    device: str | None

    def verdicts(self, timeout: float, output: Path | None, **parts: Any) -> Page:
        """A page with the verdicts. Only the counterexamples that it can show stay in memory."""
        spec = self.study.subject.on(list(self.study.samples(self._spread(SAMPLES))))
        region = spec.pipeline(spec.images.device).region
        survey = SURVEYS.get(int((region.lower[0] < region.upper[0]).sum()), 0)
        found: dict[int, tuple[Result, str, int | None]] = {}
        shown = 0

        def seen(record: Record) -> None:
            nonlocal shown
            wanted = not record["misclassified"] and shown < MOST_COUNTEREXAMPLES
            shown += wanted and record["counterexample"] is not None
            kept = record if wanted else record | {"counterexample": None, "ranges": None}
            found[record["index"]] = result_of(kept), record["name"], record["label"]

        self._run(
            "verify", {}, {"timeout": timeout, "branch": Branch(survey=survey)}, seen, None, output
        )
        results, names, labels = zip(*(found[n] for n in sorted(found)), strict=True)
        samples = self.study.samples(set(with_counterexamples(results)))
        originals = {sample.position: torch.from_numpy(sample.pixels) for sample in samples}
        return Page(
            spec=spec, results=results, originals=originals, labels=labels, names=names, **parts
        )

    def with_radii(self, page: Page, count: int, timeout: float) -> Page:
        radii: list[Radius] = []
        effort = {"timeout": timeout, "precision": PRECISION}
        self._run("radius", {}, effort, lambda x: radii.append(radius_of(x)), self._spread(count))
        return replace(page, radii=radii)

    def with_spectrum(self, page: Page, count: int, timeout: float, bands: int, eps: float) -> Page:
        """A spectrum is about classifying pictures in [0, 1], so other pages get none."""
        spec, found = page.spec, list[Record]()
        if spec.images.ndim != 4 or spec.property != TopK(1) or spec.clip != (0, 1):
            return page
        question, effort = {"bands": bands, "pixel_eps": eps}, {"timeout": timeout}
        self._run("spectrum", question, effort, found.append, self._spread(count))
        spectrum = spectrum_of(found, spectrum_bands(bands, spec.images.shape[2:]))
        return replace(page, spectrum=spectrum)

    def _spread(self, count: int) -> set[int]:
        """Positions evenly through the data set, which may be sorted by class."""
        count = min(count, self.study.count)
        return {k * self.study.count // count for k in range(count)}

    def _run(
        self,
        command: str,
        question: dict[str, Any],
        effort: dict[str, Any],
        seen: Callable[[Record], None],
        chosen: Collection[int] | None,
        output: Path | None = None,
    ) -> None:
        study, question = self.study, question | {"guarantee": self.guarantee}
        inputs = study.network_digest, study.spec_digest, study.data_digest(study.count), question
        output = output or self.folder / f"{command}-{digest(inputs)[:12]}.jsonl"
        self.execute(
            Job(command, study.subject, question, effort, self.device), output, seen, chosen
        )
