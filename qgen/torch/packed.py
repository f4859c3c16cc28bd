"""The module that holds a packed tensor. Layers that share weights share one of these."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.runtime.device import Buffer
from qgen.runtime.weights import Weights, packed_shape
from qgen.torch.identity import format_of, identity_of
from qgen.torch.operators.backends import Stored
from qgen.torch.operators.keys import format_key


class Packed(nn.Module):
    """uint8 [..., rows, row_bytes] in a format. A change of dtype leaves it alone; a move to a GPU repacks it."""

    data: Tensor
    like: Tensor  # empty; it follows the model's dtype
    is_offloaded = False  # if so, its tiles wait in the CPU's memory as they are, for their next turn on a GPU

    def __init__(
        self, format: Format, packed: Array | Tensor, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if isinstance(packed, Tensor):
            packed, device = packed.detach().cpu().numpy(), packed.device if device is None else device
        self.format, self.shape, self._key = format, packed_shape(format, packed), format_key(format)
        self.register_buffer("like", torch.empty(0, device=device, dtype=dtype), persistent=False)
        self.register_buffer("data", self._placed(packed, self.like.device))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle never holds tiles: their layout may change, and only a GPU can read them."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": {"like": self.like}, "data": self.packed()} if self.data.ndim == 1 else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state.pop("data", None)
        super().__setstate__(state | {"_key": format_key(state["format"])})  # type: ignore[no-untyped-call]
        if packed is not None:
            self.register_buffer("data", self._placed(packed, self.like.device))

    def extra_repr(self) -> str:
        return f"{self.format.name}, {' x '.join(map(str, self.shape))}"

    def operands(self) -> tuple[Tensor, str, tuple[int, ...]]:
        """What the operators in `torch.ops.qgen` take for these weights."""
        data: Any = self._buffers["data"]  # as an attribute, a module's buffer takes a microsecond
        if data.is_cuda != (data.ndim == 1):  # accelerate moves buffers without asking their modules
            self._hold(self._placed(self.packed(), data.device))
            data = self.data
        return data, self._key, self.shape

    def offload_from(self, device: torch.device) -> None:
        """Puts the bytes in the CPU's memory, in the order that `device` reads. A plain copy then brings them there."""
        self.is_offloaded = True
        if (device.type == "cuda") != (self.data.ndim == 1):
            self._hold(self._placed(self.packed(), device))
        self._hold(self.data.cpu())
        self.like.data = self.like.cpu()

    def _hold(self, data: Tensor) -> None:
        if self.is_offloaded:  # what offloads a buffer may know it by its identity
            self.data.data = data
        else:
            self.data = data

    def packed(self) -> Array:
        """The bytes in GGUF's order."""
        if self.data.is_meta:
            raise Error("the weights are on the meta device, and have no bytes")
        if self.data.ndim > 1:
            return self.data.cpu().numpy()
        tiles = self.data.cuda() if not self.data.is_cuda else self.data
        torch.cuda.synchronize(tiles.device)
        return Stored(tiles, self._key, self.shape).weights().packed()

    def dequantize(self) -> Tensor:
        return torch.from_numpy(self.format.dequantize(self.packed())).to(self.like)

    def _placed(self, packed: Array, device: torch.device) -> Tensor:
        if device.type not in ("cpu", "cuda", "meta"):
            raise Error(f"packed weights can be on the CPU or on a CUDA GPU, not on {device}")
        if device.type != "cuda":
            return torch.from_numpy(np.array(packed, order="C")).to(device)
        with torch.inference_mode(False):
            tiles = torch.empty(Weights.bytes_needed(self.format, self.shape, device), dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)  # work that is still queued may use the memory's last owner
        Weights(self.format, packed, tiles.device, buffer=Buffer(tiles.data_ptr(), len(tiles)))
        return tiles

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(self.like)
        if self.data.is_meta or like.is_meta:
            self.data = torch.zeros(self._stored_shape, dtype=torch.uint8, device=like.device)
        elif like.device != self.data.device:
            keeps_tiles = self.is_offloaded and self.data.ndim == 1 and (like.is_cpu or like.is_cuda)
            self._hold(self.data.to(like.device) if keeps_tiles else self._placed(self.packed(), like.device))
        self.like = like
        return self

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.format.row_bytes(self.shape[-1])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}data"] = self.data if self.data.is_meta else torch.from_numpy(self.packed())
        destination[f"{prefix}format"] = identity_of(self.format)

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = [f"{prefix}data", f"{prefix}format"]
        missing += [key for key in keys if key not in state]
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        if keys[0] not in state:
            return
        try:
            self._load(state[keys[0]], state.get(keys[1]))
        except Error as error:
            raise Error(f"cannot load {keys[0]}: {error}") from None

    def _load(self, data: Tensor, identity: Tensor | None) -> None:
        if identity is None:
            raise Error("the state dict does not say which format it is in")
        if not (fmt := format_of(identity)).means_the_same(self.format):
            other = "another format of that name" if fmt.name == self.format.name else self.format.name
            raise Error(f"it is in {fmt.name}, but this layer holds {other}")
        if (data.shape, data.dtype) != (self._stored_shape, torch.uint8):
            raise Error(f"it is {data.dtype} {list(data.shape)}, but this layer holds uint8 {list(self._stored_shape)}")
        device = data.device if self.data.is_meta else self.data.device
        has_waiting_tiles = self.data.is_cpu and self.data.ndim == 1
        placed = self._placed(data.cpu().numpy(), torch.device("cuda") if has_waiting_tiles else device).to(device)
        if placed.shape != self.data.shape or self.data.is_meta or self.data.is_inference():
            self.data, self.like = placed, placed.new_empty(0, dtype=self.like.dtype)
            return
        self.data.copy_(placed)  # in place, so that captured graphs see it
        if placed.is_cuda:
            torch.cuda.synchronize(placed.device)  # kernels read weights before they wait for the work ahead of them


def packed_in(model: nn.Module) -> set[Packed]:
    return {module for module in model.modules() if isinstance(module, Packed)}
