"""A network and a specification, checked against each other and placed on one device."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from boundprop.errors import SpecError, first_line
from boundprop.network import Network
from boundprop.specs.spec import Spec


class Task:
    """What bounds, attacks and the search all work on."""

    def __init__(self, network: Network, spec: Spec, device: str | torch.device | None) -> None:
        self.model_outputs, network = network.outputs, spec.property.observed(network)
        self.network, self.spec = network, spec
        self.device = device = usable(spec.images.device if device is None else device)
        if network.softmax and not spec.property.ranks:
            raise SpecError(
                f"the model ends in {network.softmax}, on which only a ranking of classes can be "
                "checked: remove that layer, and state the property on the logits"
            )
        self.inputs(spec.images[:1])
        clauses = spec.property.clauses(spec.labels, len(spec), network.outputs)
        self.clauses = replace(
            clauses, weight=clauses.weight.to(device), bias=clauses.bias.to(device)
        )
        self.pipeline = spec.pipeline(device)
        self.dtype = torch.promote_types(network.dtype, torch.float32)

    def inputs(self, images: Tensor) -> Tensor:
        """Images as the model takes them: as they are, to or from flat, or channels last."""
        given, wanted = tuple(images.shape[1:]), self.network.input_shape
        core = [[n for n in shape if n > 1] for shape in (given, wanted)]
        flat = core[1] == [math.prod(given)] or given == (math.prod(wanted),)
        if flat or core[0] == core[1]:
            return images.reshape(len(images), *wanted)
        if len(given) == 3 and wanted == (*given[1:], given[0]):
            return images.permute(0, 2, 3, 1)
        raise SpecError(f"the images have shape {given}, but the network takes {wanted}")

    def outputs(self, parameters: Tensor, index: Tensor) -> Tensor:
        """The IR's outputs for B x P parameters of the inputs `index`, in the parameters' dtype."""
        return self.network(self.inputs(self.pipeline.apply(parameters, index)))

    def margins(self, parameters: Tensor, index: Tensor) -> Tensor:
        """Each clause's margin there: B x C. Only a replay can confirm a negative one."""
        return self.clauses[index].values(self.outputs(parameters, index)).amax(2)


def usable(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise SpecError(f"device {device!r} cannot be used: {first_line(error)}") from error
