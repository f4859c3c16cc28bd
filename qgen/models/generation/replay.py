"""Runs transformers' own loop, with the model's forward pass for one token replayed from a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.cache_utils import DummyLayer, LinearAttentionLayer, StaticLayer

from qgen.codegen.errors import Error
from qgen.models.generation import caches
from qgen.models.generation.watching import Watch
from qgen.runtime.devices import open_cuda_backend
from qgen.runtime.problem import round_up
from qgen.torch.packed import packed_in
from qgen.torch.patching import Method

_SLOTS_AT_ONCE = 256
# The caches of a layer with linear attention, whose state is changed in place, and of one that uses another's keys.
_UNMOVING_LAYERS = LinearAttentionLayer, DummyLayer


def decode(loop: Method, model: Any, input_ids: Tensor, **settings: Any) -> Any:
    """`loop` is one of transformers' decoding methods."""
    if model.device.type != "cuda" or not packed_in(model):
        return loop(model, input_ids, **settings)
    with _cudnn.off():
        if not _can_replay(model, settings):
            return loop(model, input_ids, **settings)
        with torch.cuda.device(model.device), _borrowed_arena(model.device) as arena:
            replaying = _Replaying(model, settings["cache"], arena)
            try:
                return loop(replaying, input_ids, **settings)
            finally:
                replaying.restore_cache()


def _can_replay(model: Any, settings: dict[str, Any]) -> bool:
    """transformers says which of its models never wait for the GPU. A replay would skip hooks."""
    is_static = model._can_compile_fullgraph and model.config._attn_implementation in ("sdpa", "eager")
    is_static = is_static and not getattr(model.config, "alibi", False)  # Falcon sizes those biases by the mask
    config = settings["generation_config"]
    has_beams = (config.num_beams or 1) > 1  # they would move the states of linear attention to other addresses
    is_plain = caches.is_plain_call(model, config, settings, [DummyLayer] if has_beams else _UNMOVING_LAYERS)
    return is_static and is_plain and not Watch(model).has_hooks(model)


class _Cudnn:
    """cuDNN's attention plans again for every new length, which takes longer than a token. The switch is global."""

    def __init__(self) -> None:
        self._lock, self._users, self._was_on = threading.Lock(), 0, True

    @contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_cudnn = _Cudnn()


class _Arena(NamedTuple):
    """Where a graph is captured, and where its tensors lie. Nothing else may use that memory while the graph lives."""

    stream: torch.cuda.Stream
    pool: Any


_idle_arenas: dict[torch.device, list[_Arena]] = {}


@contextmanager
def _borrowed_arena(device: torch.device) -> Iterator[_Arena]:
    idle = _idle_arenas.setdefault(device, [])
    try:
        arena = idle.pop()
    except IndexError:
        arena = _Arena(torch.cuda.Stream(device), torch.cuda.MemPool())  # type: ignore[no-untyped-call]
    try:
        yield arena
    finally:
        torch.cuda.current_stream(device).synchronize()
        idle.append(arena)


class _FixedLayer(StaticLayer):  # type: ignore[misc]
    """One layer's cache, which stays at its address."""

    def __init__(self, layer: Any, length: int, slots: int) -> None:
        super().__init__(slots)
        self.lazy_initialization(layer.keys, layer.values)
        kept = min(length, layer.keys.shape[2])  # a sliding window has dropped the others
        self.keys[:, :, length - kept : length] = layer.keys[:, :, :kept]
        self.values[:, :, length - kept : length] = layer.values[:, :, :kept]
        self.cumulative_length.fill_(length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for stored in (self.keys, self.values):
            stored.copy_(stored.index_select(0, beam_idx.to(stored.device)))


class _Replaying:
    """Stands for the model in a loop. The cache has fixed layers from the second token until the end."""

    def __init__(self, model: Any, cache: Any, arena: _Arena) -> None:
        self._model, self._cache, self._arena = model, cache, arena
        self._own_layers, self._length, self._slots = list[Any](), 0, 0
        self._signature: object = None  # of the last call's inputs
        self._graph: tuple[Callable[[int], None], list[Any], Any] | None = None  # with its inputs and outputs
        self._has_failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *, cache: Any = None, **inputs: Any) -> Any:
        """A graph is captured when a call's shapes are those of the last, which has compiled all its kernels."""
        if cache is None:
            return self._start_again(inputs)
        leaves, tree = tree_flatten(inputs)
        signature = tree, self._slots, [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        if signature != self._signature:
            self._signature, self._graph = signature, None
        elif self._slots and not self._graph and not self._has_failed:
            self._capture(leaves, tree)
        if self._graph:
            replay, fixed, outputs = self._graph
            for target, source in zip(fixed, leaves, strict=True):
                if isinstance(source, Tensor):
                    target.copy_(source)
            replay(torch.cuda.current_stream().cuda_stream)
        else:
            outputs = self._model(cache=cache, **inputs)
        self._make_room()
        return outputs

    def _start_again(self, inputs: dict[str, Any]) -> Any:
        """When LongRoPE changes its angles, the model reads the whole text again, into a new cache."""
        self.restore_cache()
        outputs = self._model(**inputs)
        self._cache, self._own_layers, self._slots, self._signature, self._graph = outputs.cache, [], 0, None, None
        return outputs

    def _capture(self, leaves: list[Any], tree: Any) -> None:
        fixed, outputs = [x.clone() if isinstance(x, Tensor) else x for x in leaves], []

        def record(_: int) -> None:
            with torch.cuda.stream(self._arena.stream), torch.cuda.use_mem_pool(self._arena.pool):
                outputs.append(self._model(cache=self._cache, **tree_unflatten(fixed, tree)))

        try:
            replay = open_cuda_backend(self._model.device).recorded(record, self._arena.stream.cuda_stream)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, Error) as error:
            self._has_failed, cause = True, str(error).partition("\n")[0]
            warnings.warn(
                f"this model cannot be captured in a CUDA graph, so it generates slowly: {cause}", stacklevel=2
            )
        else:
            self._graph = replay, fixed, outputs[0]

    def _make_room(self) -> None:
        """For the next token, whose mask transformers makes before it calls the model."""
        self._length = self._length + 1 if self._slots else int(self._cache.get_seq_length())
        if self._length >= self._slots:
            self._slots = round_up(self._length * 5 // 4 + 32, _SLOTS_AT_ONCE)
            layers = self._cache.layers
            self._own_layers = self._own_layers or list(layers)
            for number, layer in enumerate(layers):
                if not isinstance(layer, _UNMOVING_LAYERS):
                    layers[number] = _FixedLayer(layer, self._length, self._slots)
                    layer.keys = layer.values = None

    def restore_cache(self) -> None:
        for number, (own, fixed) in enumerate(zip(self._own_layers, self._cache.layers, strict=False)):
            if own is not fixed:
                length = int(fixed.cumulative_length)
                first = max(0, length - own.sliding_window + 1) if own.is_sliding else 0
                own.keys, own.values = fixed.keys[:, :, first:length], fixed.values[:, :, first:length]
                if own.is_sliding:
                    own.cumulative_length = length
                self._cache.layers[number] = own
