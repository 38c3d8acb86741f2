"""The report's figures, as matplotlib objects that need no display and no pyplot."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.radii import Radius, Spectrum
from boundprop.results import Ranges, Result, Results
from boundprop.specs import checks
from boundprop.specs.spec import Spec

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = {
    "verified": "#009e73",
    "falsified": "#d55e00",
    "unknown": "#e6b800",
    "misclassified": "#8a8f98",
}
PARTS = {
    "open": ("not settled", "#d9dce1"),
    "proved": ("proved", COLOURS["verified"]),
    "broken": ("holds a counterexample", COLOURS["falsified"]),
}
WIDTH = 8.0
MOST_BARS, MOST_MAPS = 40, 12
SAMPLES, MEMBERS = 3, 7


def _figure(height: float) -> Figure:
    return Figure((WIDTH, height), layout="constrained")


def plot_counts(results: Sequence[Result]) -> Figure:
    """One bar, shared out among the verdicts."""
    figure, start = _figure(0.9), 0
    axes = figure.subplots()
    for name, count in Results(results).counts().items():
        axes.barh(0, count, left=start, color=COLOURS[name], label=f"{count} {name}")
        start += count
    axes.set(xlim=(0, max(start, 1)))
    axes.set_axis_off()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_accuracy(radii: Sequence[Radius]) -> Figure:
    """Verified accuracy against the radius. The true robust accuracy lies between the curves."""
    proved = np.array([0.0 if radius.misclassified else radius.proved for radius in radii])
    broken = np.array([0.0 if radius.misclassified else radius.broken for radius in radii])
    ends = np.concatenate([proved, broken[np.isfinite(broken)], [0.0, 1.0]])
    factors = np.unique(ends)
    # Each step is drawn over (previous factor, factor].
    verified = ((proved >= factors[:, None]) & (proved > 0)).mean(1)
    unbroken = (broken > np.r_[0, factors[:-1]][:, None]).mean(1)

    figure = _figure(3.4)
    axes = figure.subplots()
    axes.fill_between(factors, verified, unbroken, step="pre", color=PARTS["open"][1], linewidth=0)
    axes.step(factors, unbroken, color=COLOURS["falsified"], label="no counterexample found")
    axes.step(factors, verified, color=COLOURS["verified"], label="verified", linewidth=2)
    axes.axvline(1, color="black", linestyle=":", linewidth=1, label="the specification")
    axes.set(xlabel="radius, as a multiple of the specification", ylabel="share of images")
    axes.set(xlim=(0, factors[-1] * 1.01), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def plot_spectrum(spectrum: Spectrum) -> Figure:
    """Heat maps of the proved and the broken strength at each frequency, in 255ths."""
    rows, columns = (spectrum.bands.any(0).any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    grids = [255 * spectrum.grid(end)[window].numpy() for end in ("proved", "broken")]
    known = np.concatenate([grid[np.isfinite(grid)] for grid in grids])
    top, left = rows[0] - spectrum.bands.shape[1] // 2, columns[0] - spectrum.bands.shape[2] // 2
    height, width = grids[0].shape
    most = known.max(initial=1e-9)

    figure = _figure(3.8)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, grid, title in zip(panels, grids, ("proved up to", "broken at"), strict=True):
        extent = (left - 0.5, left + width - 0.5, top + height - 0.5, top - 0.5)
        colours = colormaps["viridis"].with_extremes(bad=PARTS["open"][1])
        shown = axes.imshow(grid, colours, vmin=0, vmax=most, extent=extent, interpolation="none")
        axes.set(title=title, xlabel="cycles across the width")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for (k, m), value in np.ndenumerate(grid if max(height, width) <= 9 else []):
            if math.isfinite(value):
                ink = "white" if value < most / 2 else "black"
                text = f"{value:.0f}" if value >= 10 else f"{value:.1f}"
                axes.text(left + m, top + k, text, ha="center", va="center", color=ink, size=8)
    panels[0].set(ylabel="cycles down the height")
    figure.colorbar(shown, ax=panels, label="strength of the wave, in 255ths", shrink=0.8)
    return figure


def plot_ranges(results: Sequence[Result]) -> Figure:
    """The proved and broken parts of each input that is not wholly verified.

    One parameter gives bars, and two give maps. Of more, the first two are drawn, with the others
    at their values in a part that is not proved.
    """
    mapped = {n: r.ranges for n, r in enumerate(results) if r.ranges and not r.misclassified}
    if not mapped:
        raise SpecError(
            "no correctly classified input has ranges: they need a few named parameters"
        )
    first = next(iter(mapped.values()))
    boxes = torch.cat([first.proved, first.broken, first.open])
    whole = torch.stack([boxes[..., 0].amin(0), boxes[..., 1].amax(0)], 1)
    varying = (whole[:, 0] < whole[:, 1]).nonzero()[:2, 0].tolist() or [0]
    shown = list(mapped.items())[: MOST_BARS if len(varying) == 1 else MOST_MAPS]

    if len(varying) == 1:
        figure = _figure(1.1 + 0.22 * len(shown))
        panels = [figure.subplots()]
        for row, (_, ranges) in enumerate(shown):
            _draw(panels[0], ranges, varying, row)
        panels[0].set_yticks(range(len(shown)), [f"image {n}" for n, _ in shown])
        panels[0].set(ylim=(len(shown) - 0.5, -0.5))
    else:
        figure = _figure(0.5 + 2.0 * (rows := -(-len(shown) // 4)))
        panels = [figure.add_subplot(rows, 4, k + 1) for k in range(len(shown))]
        for axes, (n, ranges) in zip(panels, shown, strict=True):
            _draw(axes, ranges, varying, 0)
            axes.set(
                title=f"image {n}", ylabel=first.names[varying[1]], ylim=whole[varying[1]].tolist()
            )
            axes.yaxis.set_inverted(first.names[varying[1]] == "y")
    for axes in panels:
        axes.set(xlabel=first.names[varying[0]])
        lo, hi = whole[varying[0]].tolist()
        axes.set(xlim=(lo, hi) if lo < hi else (lo - 1, hi + 1))
    legend = [Patch(color=colour, label=label) for label, colour in PARTS.values()]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw(axes: Axes, ranges: Ranges, varying: list[int], row: int) -> None:
    others = [k for k in range(len(ranges.names)) if k not in varying]
    through = torch.cat([ranges.broken, ranges.open, ranges.proved])[0, others].mean(1)
    for kind, (_, colour) in PARTS.items():
        boxes = getattr(ranges, kind)
        boxes = boxes[((boxes[:, others, 0] <= through) & (through <= boxes[:, others, 1])).all(1)]
        x = boxes[:, varying[0]]
        y = (
            boxes[:, varying[1]]
            if varying[1:]
            else x.new_tensor([row - 0.4, row + 0.4]).expand_as(x)
        )
        corners = torch.stack([x[:, [0, 1, 1, 0]], y[:, [0, 0, 1, 1]]], 2).tolist()
        edge = 1.5 if kind == "broken" else 0.3  # a single counterexample has no width of its own
        axes.add_collection(
            PolyCollection(corners, color=colour, linewidth=edge, rasterized=len(x) > 500)
        )


def displayed(image: Tensor) -> np.ndarray:
    """C x H x W in [0, 1], as H x W x 3 bytes. Channels are averaged unless there are three."""
    image = image.detach().cpu().double()
    image = image if len(image) == 3 else image.mean(0).expand(3, -1, -1)
    return (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()


def comparison(original: Tensor, changed: Tensor) -> dict[str, np.ndarray]:
    """An image, its counterexample, and their difference stretched to the full range."""
    change = changed.cpu().double() - original.cpu().double()
    stretched = 0.5 + change / (2 * change.abs().max()).clamp_min(1e-30)
    images = {"original": original, "counterexample": changed, "difference": stretched}
    return {name: displayed(image) for name, image in images.items()}


def _pictures(rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str], side: float) -> Figure:
    figure = Figure((side * len(titles), side * len(rows) + 0.3), layout="constrained")
    panels = figure.subplots(len(rows), len(titles), squeeze=False)
    for axes, image in zip(panels.flat, (image for row in rows for image in row), strict=True):
        axes.imshow(image, interpolation="nearest")
        axes.set_axis_off()
    for axes, title in zip(panels[0], titles, strict=True):
        axes.set_title(title, size=10)
    return figure


def plot_counterexample(original: Tensor, result: Result) -> Figure:
    """A counterexample beside its original, which is C x H x W."""
    if result.counterexample is None:
        raise SpecError(f"a result that is {result.status} has no counterexample")
    checks.picture("plot_counterexample", original[None])
    images = comparison(original, result.counterexample.input)
    return _pictures([list(images.values())], list(images), 2.0)


def plot_samples(spec: Spec) -> Figure:
    """The first few images, each beside members of its set: random ones, pushed to the boundary."""
    checks.picture("plot_samples", spec.images)
    pipeline, generator = spec.pipeline(spec.images.device), torch.Generator().manual_seed(0)
    rows = []
    for n in range(min(SAMPLES, len(spec))):
        index = torch.full((MEMBERS,), n, device=spec.images.device)
        region = pipeline.region[index]
        middle = (region.lower + region.upper) / 2
        points = region.project(middle + 2 * (region.sample(generator) - middle))
        rows.append([displayed(x) for x in (spec.images[n], *pipeline.apply(points, index))])
    return _pictures(rows, ["original", "allowed", *[""] * (MEMBERS - 1)], WIDTH / (MEMBERS + 1))
