"""Quantizes a model's matrices in the order of their use, each on the inputs that the earlier ones now give."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qgen.calibration.matrices import Matrix, matrix_at
from qgen.calibration.moments import Sums
from qgen.calibration.replay import Batch, Call, Replay
from qgen.calibration.rounding import Rounder, decode_into, measured
from qgen.codegen.format import Format
from qgen.convert.slabs import Converted
from qgen.torch.mixtures import EXPERT_PARTS, holds_experts, inner_values

_MOST_PASSES = 8  # for one link; with more sets of inputs than that, a pass gathers several


class Target(NamedTuple):
    """What a matrix is to become."""

    name: str  # for messages
    format: Format
    importance: Tensor | None = None  # [matrices, columns]
    as_input: Tensor | None = None  # for an output layer that is the embedding too: the moments of that other role
    side_scale: Sequence[float] = ()  # if it gets one: for each matrix, the factor that its stored weights lack

    def factor(self, index: int) -> float:
        return self.side_scale[index] if self.side_scale else 1


@dataclass
class Subject:
    """A model that is ready to run on its batches."""

    model: nn.Module
    chain: Sequence[nn.Module]
    batches: Sequence[Batch]
    residuals: Mapping[nn.Module, nn.Module]  # as `residuals_of` gives them, if they are known
    # Brings the weights of a link into memory for a while, or with None, those of all that follows the chain.
    loaded: Callable[[nn.Module | None], AbstractContextManager[Any]] = lambda link: nullcontext()


Receiver = Callable[[str, Converted], None]
_Group = list[nn.Module]  # modules with the same inputs


def quantize_in_sequence(subject: Subject, targets: Mapping[str, Target], rounder: Rounder, receive: Receiver) -> None:
    """Gives `receive` the path and the result of each target that the batches reach. The model stays as it is."""
    with torch.no_grad():
        _Sequence(subject, targets, rounder, receive).run()


class _Sequence:
    def __init__(self, subject: Subject, targets: Mapping[str, Target], rounder: Rounder, receive: Receiver) -> None:
        self.subject, self.targets, self.rounder, self.receive = subject, targets, rounder, receive
        self.original, self.quantized = (Replay(subject.model, subject.chain, subject.batches) for _ in range(2))
        self.matrices = {path: matrix_at(subject.model, path) for path in targets}
        self.pending: dict[nn.Module, dict[str, str]] = {}  # each module's paths, by the part that they name
        for path, matrix in self.matrices.items():
            self.pending.setdefault(matrix.module, {})[matrix.part] = path

    def run(self) -> None:
        while self.pending:
            with self.subject.loaded(link := self.original.link):
                self._quantize_link()
                if link is None or not self.pending:
                    return
                self.original.finish_link()
                self.quantized.finish_link()

    def _quantize_link(self) -> None:
        groups, is_straight = self._groups()
        if not is_straight or len(groups) > _MOST_PASSES:
            size = max(1, math.ceil(len(groups) / _MOST_PASSES))
            for start in range(0, len(groups), size):
                self._quantize_groups(groups[start : start + size], None, [])
            return
        link, done = self.original.link, set[nn.Module]()
        parts = [] if link is None else [part for part in link.children() if part not in self.pending]
        for group in groups:
            settled = [part for part in parts if done & set(part.modules())]
            self._quantize_groups([group], group[0], settled, is_last=group is groups[-1])
            done.update(group)

    def _groups(self) -> tuple[list[_Group], bool]:
        """The pending modules that the current link reaches, in order, and whether it simply calls each once."""
        link = self.original.link
        expected = set(self.pending) if link is None else self.pending.keys() & set(link.modules())
        if not expected and link is not None and self.original.finished:
            return [], True
        groups: list[_Group] = []
        is_straight = True
        for batch in range(len(self.subject.batches)):
            seen = {module for group in groups for module in group}
            if batch and expected <= seen:
                break
            is_sole = link is None and len(expected) == 1  # the logits, which are large, need not be computed
            calls = self.original.calls(batch, self.pending, last=next(iter(expected)) if is_sole else None)
            counts, by_input = Counter(call.module for call in calls), dict[object, _Group]()
            for module, inputs in calls:
                is_plain = counts[module] == 1 and not holds_experts(module)
                if module not in seen:
                    by_input.setdefault(id(inputs[0]) if is_plain else module, []).append(module)
                    seen.add(module)
            groups += by_input.values()
            is_straight = batch == 0 and len(calls) == len(counts)
        return groups, is_straight

    def _quantize_groups(
        self, groups: list[_Group], last: nn.Module | None, settled: list[nn.Module], is_last: bool = False
    ) -> None:
        """Gathers the groups' inputs in one pass over the batches. `Replay.calls` explains the other arguments."""
        sums = {group[0]: self._sums_for(group) for group in groups if not holds_experts(group[0])}
        routed: dict[nn.Module, list[list[Tensor]]] = {group[0]: [] for group in groups if group[0] not in sums}
        norms = {module: self.subject.residuals[module] for module in sums if module in self.subject.residuals}

        def gather(batch: int, mask: Tensor | None) -> None:
            watched = {*sums, *routed, *norms.values()}
            ours, theirs = (replay.calls(batch, watched, last, settled) for replay in (self.quantized, self.original))
            for module, own in sums.items():
                streams = next(_pairs(norms.get(module), ours, theirs, mask), None)
                for x, original in _pairs(module, ours, theirs, mask):
                    if streams:
                        own.add_to_stream(x, original, *streams)
                    else:
                        own.add(x, original if self._is_aimed(module) else None)
            for module, kept in routed.items():
                for (_, inputs), (_, originals) in zip(_of(module, ours), _of(module, theirs), strict=True):
                    kept.append([_tokens(values, mask) for values in (originals[0], *inputs[:3])])

        for batch, (_, keywords) in enumerate(self.subject.batches):
            gather(batch, keywords.get("attention_mask"))
        if is_last and self.rounder.device != "cpu":  # as a rule this is the widest matrix, and memory is at its peak
            self.original.forget_parts()
            self.quantized.forget_parts()
        for group in groups:
            if group[0] in sums:
                self._quantize_linear(group, sums.pop(group[0]))
            else:
                self._quantize_experts(group[0], *map(torch.cat, zip(*routed.pop(group[0]), strict=True)))

    def _is_aimed(self, module: nn.Module) -> bool:
        """Whether a layer's weights may be shifted towards the original model's outputs.

        A tied embedding's shift would change the model's input too. And a layer that is one expert's may get other
        tokens in the quantized model than in the original.
        """
        path = self.pending[module]["weight"]
        return self.targets[path].as_input is None and "experts" not in path.split(".")

    def _sums_for(self, group: _Group) -> Sums:
        weights = _stacked([Matrix(module, "weight").weights for module in group])
        return Sums(weights, has_lag=group[0] in self.subject.residuals)

    def _quantize_linear(self, group: _Group, sums: Sums) -> None:
        paths = [self.pending.pop(module)["weight"] for module in group]
        for path, result in zip(paths, self._rounded(paths, sums, 0), strict=True):
            if self.pending:
                target = self.targets[path]
                decode_into(self._changeable(path), target.format, result.packed, target.factor(0))
            self.receive(path, result)

    def _quantize_experts(self, module: Any, original: Tensor, x: Tensor, ids: Tensor, shares: Tensor) -> None:
        """A token counts for an expert by the square of the share that the router gives it, as its error does."""
        paths, results = self.pending.pop(module), dict[str, list[Converted]]()
        gate, _, down = (Matrix(module, part) for part in EXPERT_PARTS)
        inner_paths = [paths[part] for part in EXPERT_PARTS[:2] if part in paths]
        overall = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32).square()

        def quantize(paths: list[str], expert: int, ours: Tensor, theirs: Tensor, prior: Tensor | None) -> None:
            sums = Sums(_stacked([self.matrices[path].weights[expert] for path in paths]))
            sums.add(ours, theirs)
            for path, result in zip(paths, self._rounded(paths, sums, expert, prior), strict=True):
                target = self.targets[path]
                decode_into(self._changeable(path)[expert], target.format, result.packed, target.factor(expert))
                results.setdefault(path, []).append(result)

        for expert in range(len(down.weights)):
            tokens, slots = torch.where(ids == expert)
            ours, theirs, share = x[tokens].float(), original[tokens].float(), shares[tokens, slots, None].float()
            share = share / share.square().mean().sqrt().clamp(min=1e-20)
            if inner_paths:
                quantize(inner_paths, expert, share * ours, share * theirs, overall)
            if down.part in paths:
                changed = self.quantized.changed.get((module, gate.parameter_name), gate.parameter)
                ours = inner_values(module, expert, ours, changed)
                theirs = inner_values(module, expert, theirs, gate.parameter)
                quantize([paths[down.part]], expert, share * ours, share * theirs, ours.new_ones(ours.shape[1]))
        for path, own in results.items():
            packed, errors, energies = zip(*own, strict=True)
            self.receive(path, Converted(np.stack(packed), sum(errors), sum(energies)))

    def _rounded(self, paths: list[str], sums: Sums, index: int, prior: Tensor | None = None) -> list[Converted]:
        """The results for the matrices in `sums`. Those of one format are quantized together, to share a factoring."""
        first, results = self.targets[paths[0]], {}
        importance = prior if first.importance is None else first.importance[index]
        aim, moments = sums.finish(first.name, importance, first.as_input)
        heights = [self.matrices[path].weights.shape[-2] for path in paths]
        aims = dict(zip(paths, torch.split(aim, heights), strict=True))
        factors = {path: self.targets[path].factor(index) for path in paths}
        aims |= {path: aims[path] / factor for path, factor in factors.items() if factor != 1}
        for fmt in dict.fromkeys(self.targets[path].format for path in paths):
            alike = [path for path in paths if self.targets[path].format == fmt]
            names = " or ".join(dict.fromkeys(self.targets[path].name for path in alike))
            packed = self.rounder.pack(names, fmt, _stacked([aims[path] for path in alike]), moments)
            for path in alike:
                own, packed = np.split(packed, [len(aims[path])])
                results[path] = measured(fmt, own, aims[path], moments, factors[path])
        return [results[path] for path in paths]

    def _changeable(self, path: str) -> Tensor:
        """The matrix as the quantized model has it."""
        matrix, changed = self.matrices[path], self.quantized.changed
        if (key := (matrix.module, matrix.parameter_name)) not in changed:
            changed[key] = matrix.parameter.clone()
        return matrix.within(changed[key])


def _stacked(matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0]


def _of(module: nn.Module | None, calls: list[Call]) -> list[Call]:
    return [call for call in calls if call.module is module]


def _pairs(
    module: nn.Module | None, ours: list[Call], theirs: list[Call], mask: Tensor | None
) -> Iterator[tuple[Tensor, Any]]:
    """A module's inputs in the quantized model, and those in the original, or None where they do not correspond."""
    quantized, originals = ([_tokens(call.inputs[0], mask) for call in _of(module, calls)] for calls in (ours, theirs))
    correspond = [x.shape for x in quantized] == [x.shape for x in originals]
    return zip(quantized, originals if correspond else [None] * len(quantized), strict=True)


def _tokens(values: Tensor, mask: Tensor | None) -> Tensor:
    """[tokens, columns], without the padding that the batch's attention mask marks."""
    values = values.reshape(-1, values.shape[-1])
    is_padded = isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == len(values)
    return values[mask.to(values.device).bool().ravel()] if mask is not None and is_padded else values
