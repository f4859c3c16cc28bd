"""Runs a model's own forward pass on one of its layers at a time.

A chain is a list of modules, its links, each of which hands its output to the next. Every pass calls the whole model,
which therefore makes the masks and positions itself. But the finished links only give back the output that the last of
them once computed, and the pass is broken off as soon as it has shown what it was run for.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class Batch(NamedTuple):
    """The arguments of one call of a model."""

    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


class Call(NamedTuple):
    module: nn.Module
    inputs: list[Tensor]


class _Enough(BaseException):
    """Breaks a pass off. It is no `Exception`, so that no model catches it."""


class Replay:
    """One version of a model on the batches. `changed` has those of its parameters that are not the model's own."""

    def __init__(self, model: nn.Module, chain: Sequence[nn.Module], batches: Sequence[Batch]) -> None:
        self.model, self.chain, self.batches = model, chain, batches
        self.changed: dict[tuple[nn.Module, str], Tensor] = {}
        self.finished = 0  # links
        self.states: list[Any] = [None] * len(batches)  # the output of the last finished link
        self._known: list[dict[nn.Module, Any]] = [{} for _ in batches]  # outputs of parts of the current link

    @property
    def link(self) -> nn.Module | None:
        """The current link, or None when only what follows the chain is left."""
        return self.chain[self.finished] if self.finished < len(self.chain) else None

    def calls(
        self,
        batch: int,
        watched: Collection[nn.Module],
        last: nn.Module | None = None,
        settled: Collection[nn.Module] = (),
    ) -> list[Call]:
        """The calls of the watched modules, up to the end of the current link, or up to that of `last`.

        The `settled` parts of the link, such as attention, are called once and will change no more. If they end before
        `last`, their outputs are kept, and later passes do not compute them again.
        """
        calls = []

        def note(module: nn.Module, arguments: Any, keywords: Any) -> None:
            calls.append(Call(module, tensors_in((arguments, keywords))))
            if module is last:
                raise _Enough

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            self._known[batch][module] = _copied(output)

        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            for part in set(settled) - self._known[batch].keys():
                hooks.enter_context(part.register_forward_hook(keep))
            self.output(batch)
        return calls

    def output(self, batch: int) -> Any:
        """What the current link gives, or after the chain, the model."""
        outputs = []

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append(output)
            raise _Enough

        known = _copied(self._known[batch]) | dict.fromkeys(self.chain[: self.finished], _copied(self.states[batch]))
        with ExitStack() as changes, suppress(_Enough):
            for module, output in known.items():
                changes.enter_context(_replaced(vars(module), "forward", _giving(output)))
            for (module, name), values in self.changed.items():
                changes.enter_context(_replaced(module._parameters, name, values))
            if self.link is not None:
                changes.enter_context(self.link.register_forward_hook(stop))
            return self.model(*self.batches[batch].arguments, **self.batches[batch].keywords)
        return outputs[0] if outputs else None

    def forget_parts(self) -> None:
        """Frees the kept outputs of the current link's parts, which are then computed again."""
        self._known = [{} for _ in self.batches]

    def finish_link(self) -> None:
        assert self.link is not None
        for batch in range(len(self.batches)):
            self.states[batch], self._known[batch] = self.output(batch), {}
        done = set(self.link.modules())
        self.changed = {key: values for key, values in self.changed.items() if key[0] not in done}
        self.finished += 1


def find_chain(model: nn.Module, batch: Batch) -> list[nn.Module]:
    """The largest list of layers of which the model uses only the last one's output. It may be empty."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    lists = [layers for layers in lists if len(set(layers)) == len(layers) > 1 and len(set(map(type, layers))) == 1]
    largest = max(lists, key=lambda layers: sum(p.numel() for p in nn.ModuleList(layers).parameters()), default=[])
    return largest if largest and _is_chain(model, largest, batch) else []


def _is_chain(model: nn.Module, layers: list[nn.Module], batch: Batch) -> bool:
    """Whether the model calls each layer once, in order, and gives the same when it is run a layer at a time."""
    whole, stepwise = Replay(model, [], [batch]), Replay(model, layers, [batch])
    if [call.module for call in whole.calls(0, layers)] != layers:
        return False
    try:
        for _ in layers:
            stepwise.finish_link()
        results = [tensors_in(replay.output(0)) for replay in (whole, stepwise)]
    except (RuntimeError, ValueError, TypeError, LookupError):  # a layer needed more than the last one's output
        return False
    first_outputs = [tensors[0] for tensors in results if tensors]
    return len(first_outputs) == 2 and torch.equal(*first_outputs)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _copied(output: Any) -> Any:
    """A model may change a layer's output in place."""
    return tree_map_only(Tensor, torch.clone, output)


def _giving(output: Any) -> Callable[..., Any]:
    return lambda *_, **__: output


@contextmanager
def _replaced(holder: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: holder[key]} if key in holder else {}
    holder[key] = value
    try:
        yield
    finally:
        if before:
            holder.update(before)
        else:
            del holder[key]
