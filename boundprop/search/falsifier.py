"""The search's hunt for counterexamples: probes of open boxes, and attacks as effort mounts."""

import math

import torch
from torch import Tensor

from boundprop.attacks import Attack, batches, replay
from boundprop.domains import Boxes
from boundprop.search.ledger import Ledger
from boundprop.specs.task import Task

# An input is attacked again each time that its count of boxes has grown by this factor.
_BACKOFF = 8
# With few parameters, an input that has taken some seconds gets a share more for random points.
_SCATTER_PARAMETERS, _SCATTER_AFTER, _SCATTER_SHARE, _SCATTER_BATCH = 12, 0.2, 0.1, 4096
# They are drawn from a set this much wider and projected, so that many land on its faces.
_SCATTER_REACH = 1.4


class Falsifier:
    """Keeps the worst member known of each input, and files counterexamples in the ledger."""

    def __init__(self, task: Task, ledger: Ledger, attack: Attack, stops: bool) -> None:
        self.task, self.ledger, self.attack, self.stops = task, ledger, attack, stops
        self.generator = torch.Generator().manual_seed(0)
        images = task.pipeline.images
        self.worst = images.new_zeros(len(images), sum(task.pipeline.region.sizes))
        self.margin = self.worst.new_full((len(self.worst),), math.inf)
        self.due = torch.zeros_like(ledger.query)
        self.respite = torch.zeros_like(self.margin)
        self.suspicious = torch.zeros_like(self.margin)

    def consider(self, index: Tensor, members: Tensor, margin: Tensor) -> Tensor:
        """Note B members and their margins, replay the doubtful ones, and say which broke."""
        margin = margin.nan_to_num(math.inf, math.inf)
        self.margin.scatter_reduce_(0, index, margin, "amin")
        worst = margin == self.margin[index]
        self.worst[index[worst]] = members[worst]
        doubtful = (margin <= self.suspicious[index]) & (worst | (not self.stops))
        doubtful = doubtful.nonzero()[:, 0]
        broke = torch.zeros_like(worst)
        found = replay(self.task, index[doubtful], members[doubtful])
        for k, counterexample in zip(doubtful.tolist(), found, strict=True):
            if counterexample is not None:
                broke[k] = True
                self.ledger.counterexamples.setdefault(
                    int(self.ledger.query[index[k]]), counterexample
                )
        if len(doubtful):
            self.ledger.atlas.record("broken", Boxes(index, members, members)[broke])
        if len(doubtful) and self.stops:
            self.ledger.stop(index[broke])
        return broke

    def probe(self, index: Tensor, points: Tensor) -> Tensor:
        """Try the members nearest to B points, and say which are counterexamples."""
        task, members = self.task, self.task.pipeline.region[index].project(points)
        margins = [
            task.margins(members[part].to(task.dtype), index[part]).amin(1)
            for part in batches(task, len(index))
        ]
        return self.consider(index, members, torch.cat(margins).double())

    def postpone(self, index: Tensor, seconds: float) -> None:
        """Leave these inputs to the search's probes for their first seconds of work."""
        self.respite[index] = min(seconds, self.ledger.timeout / _BACKOFF)

    def attack_if_due(self, index: Tensor) -> None:
        """Attack those of the inputs on which enough work has gone by."""
        ledger, index = self.ledger, index.unique()
        query = ledger.query[index]
        due = (ledger.boxes[query] >= self.due[index]) & (
            ledger.seconds[query] >= self.respite[index]
        )
        index = index[due & ~ledger.stopped[query]]
        if len(index):
            self.due[index] = _BACKOFF * ledger.boxes[ledger.query[index]].clamp_min(1)
            with ledger.charging(index):
                found = self.attack.run(self.task, index, self.worst[index], self.generator)
                self.consider(index, *found)
        if self.worst.shape[1] <= _SCATTER_PARAMETERS:
            for n in index[ledger.seconds[ledger.query[index]] > _SCATTER_AFTER]:
                self._scatter(n[None])

    def _scatter(self, index: Tensor) -> None:
        """Try random members of one input's set. Descent is blind where the margin is flat."""
        task, ledger, query = self.task, self.ledger, self.ledger.query[index]
        index = index.expand(_SCATTER_BATCH)[next(batches(task, _SCATTER_BATCH))]
        region = task.pipeline.region[index]
        middle = (region.lower + region.upper) / 2
        end = ledger.seconds[query] * (1 + _SCATTER_SHARE)
        while ledger.seconds[query] < end.clamp_max(ledger.timeout) and not ledger.stopped[query]:
            with ledger.charging(index):
                self.probe(index, middle.lerp(region.sample(self.generator), _SCATTER_REACH))
