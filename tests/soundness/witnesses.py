"""Subproblems, and members of them at which a wrong bound would show."""

import torch

from boundprop.domains import Boxes

COUNT = 12  # witnesses of each kind in each subproblem
STEPS = 3


def trace(task, images):
    """Every node's value in the imported network."""
    values = [task.network.stored(task.inputs(images))]
    for node in task.network.nodes[1:]:
        values.append(node.layer(*(values[i] for i in node.inputs)))
    return values


class Witnesses:
    """For each of N inputs: its whole set, a part such as a search makes, and a near-point.

    Attributes:
        boxes: Those 3 N subproblems, the whole sets first.
        points: 3 N x W x P members of them: samples, corners, and the ends of PGD.
        images: 3 N W perturbed images, in float64.
    """

    def __init__(self, task, random):
        self.task, count = task, len(task.spec)
        self.generator = torch.Generator().manual_seed(random.getrandbits(32))
        index = torch.arange(count).repeat(3)
        self.owner = index.repeat_interleave(COUNT)
        self.region = task.pipeline.region[self.owner]

        samples = self._grouped(self.region.sample(self.generator))
        self.anchor = samples[:, :1]
        shares = [1] * count + [10 ** -random.uniform(0, 2) for _ in range(count)]
        shares += [random.choice([0, 10 ** -random.uniform(2, 9)]) for _ in range(count)]
        shares = torch.tensor(shares, dtype=torch.float64)[:, None, None]
        samples = self._projected(torch.lerp(self.anchor, samples, shares))
        self.anchor = samples[:, :1]
        lower, upper = samples.amin(1), samples.amax(1)
        lower[:count], upper[:count] = task.pipeline.region.lower, task.pipeline.region.upper
        self.boxes = Boxes(index, lower, upper)

        corners = torch.where(torch.rand(samples.shape) < 0.5, lower[:, None], upper[:, None])
        self.points = torch.cat([samples, self._members(corners), self._descend(samples)], 1)
        owner = index.repeat_interleave(self.points.shape[1])
        self.images = task.pipeline.apply(self.points.flatten(0, 1), owner)

    def _grouped(self, flat):
        return flat.unflatten(0, (-1, COUNT))

    def _projected(self, points):
        return self._grouped(self.region.project(points.flatten(0, 1)))

    def _members(self, points):
        """Members of both the region and the box, near `points` where that is easy."""
        lower, upper = self.boxes.lower[:, None], self.boxes.upper[:, None]
        points = self._projected(points.clamp(lower, upper))
        inside = ((lower <= points) & (points <= upper)).all(2, keepdim=True)
        return torch.where(inside, points, self.anchor)

    def _descend(self, points):
        """Half of the points attack a row of the property. Each other one attacks a neuron."""
        task, count = self.task, len(self.owner)
        rows = task.clauses[self.owner].weight.flatten(1, 2)
        rows = rows[torch.arange(count), torch.arange(count) // 2 % rows.shape[1]]
        sizes = torch.tensor([node.size for node in task.network.nodes])
        node = torch.randint(len(sizes), (count,))
        neuron = (sizes.cumsum(0) - sizes)[node] + (torch.rand(count) * sizes[node]).long()
        sign, on_rows = torch.randn(count).sign(), torch.arange(count) % 2 == 0
        extent = self._grouped((self.region.upper - self.region.lower).clamp_min(1e-300))
        share = ((self.boxes.upper - self.boxes.lower)[:, None] / extent).amax(2, keepdim=True)
        for step in range(STEPS):
            flat = points.flatten(0, 1).requires_grad_()
            values = trace(task, task.pipeline.apply(flat, self.owner))
            neurons = torch.cat([x.flatten(1) for x in values], 1)[torch.arange(count), neuron]
            loss = torch.where(on_rows, (rows * values[-1]).sum(1), sign * neurons)
            gradient = torch.autograd.grad(loss.sum(), flat)[0].nan_to_num(0.0, 0.0, 0.0)
            gradient = gradient / gradient.abs().amax(1, keepdim=True).clamp_min(1e-300)
            stride = self._grouped(self.region.ascent(gradient)) * share * 4.0 ** (1 - step)
            points = self._members(points - stride)
        return points
