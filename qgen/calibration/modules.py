"""Calibrates a model that is in memory, on the inputs that its user gives."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qgen.calibration.matrices import residuals_of
from qgen.calibration.replay import Batch, find_chain
from qgen.calibration.rounding import Rounder
from qgen.calibration.sequence import Subject, Target, quantize_in_sequence
from qgen.codegen.errors import Error
from qgen.convert.slabs import Converted
from qgen.models.architectures import BY_MODEL_TYPE


def calibrated(
    model: nn.Module, targets: Mapping[str, Target], inputs: Iterable[Any], rounder: Rounder
) -> dict[str, Converted]:
    """The results for those targets that the inputs reach, by path. The model stays as it is."""
    batches, results = _batches(model, inputs), dict[str, Converted]()
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            chain = find_chain(model.eval(), batches[0])
        family = BY_MODEL_TYPE.get(getattr(getattr(model, "config", None), "model_type", ""))
        subject = Subject(model, chain, batches, residuals_of(chain, family) if family else {})
        quantize_in_sequence(subject, targets, rounder, results.__setitem__)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return results


def _batches(model: nn.Module, inputs: Iterable[Any]) -> list[Batch]:
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        raise Error(f"calibration takes batches of the model's inputs, not {type(inputs).__name__}")
    device, batches = next((parameter.device for parameter in model.parameters()), None), []
    for given in [inputs] if isinstance(inputs, Tensor | Mapping) else inputs:
        if isinstance(given, Mapping):
            batch = Batch((), dict(given))
        elif isinstance(given, Tensor | tuple | list):
            batch = Batch((given,) if isinstance(given, Tensor) else tuple(given), {})
        else:
            kinds = "a tensor, a tuple of the model's arguments or a dict of its keyword arguments"
            raise Error(f"a batch for calibration is {kinds}, not {type(given).__name__}; tokenize any text first")
        batches.append(tree_map_only(Tensor, lambda tensor: tensor.to(device), batch))
    if not batches:
        raise Error("calibration has no batches")
    return batches
