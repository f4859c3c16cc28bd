"""A router: the small dense product that chooses each token's experts."""

import math
from typing import Any, TypeVar

from qgen.codegen.arguments import FLOAT_TYPES, MAX_EXPERTS, TYPE
from qgen.codegen.errors import Error
from qgen.codegen.step_arguments import DENSE, WEIGHTING
from qgen.runtime.arrays import Layout, kind_of
from qgen.runtime.devices import open_device
from qgen.runtime.launcher import copy_contiguous
from qgen.runtime.operations import views
from qgen.runtime.problem import round_up
from qgen.runtime.signatures import check_eps, check_floats, check_tokens, count

ArrayT = TypeVar("ArrayT")


def choose_experts(
    x: ArrayT,
    router: ArrayT,
    top_k: int,
    *,
    norm: ArrayT | None = None,
    eps: float = 1e-5,
    weighting: str = "softmax_of_chosen",
    device: object = "cuda",
    stream: Any = None,
) -> tuple[ArrayT, ArrayT]:
    """The `ids` and the `mix` that `matmul_experts` takes, int32 and float32 [..., top_k], in one launch.

    The logits are x @ router.T, where `router` is plain floats [experts, columns], and `norm` is as in `matmul`.
    The highest come first. `weighting` turns them into the mix: "softmax_of_chosen", "softmax" or "sigmoid".
    """
    kind, place = kind_of(x), open_device(device)
    with place:
        handle = kind.stream(place, stream)
        pointers, named, _owners = views(kind, place, {"x": x, "matrix": router, "norm": norm})
        layouts = dict(named)
        experts, columns = _check(layouts, top_k, weighting)
        check_eps(eps)
        shape, tokens = (*layouts["x"].shape[:-1], top_k), count("tokens", layouts["x"].shape[:-1])
        (ids, ids_pointer), (mix, mix_pointer) = (kind.empty(x, shape, name, place) for name in ("int32", "float32"))
        arguments = DENSE(ids=ids_pointer, mix=mix_pointer, rows=experts, columns=columns, tokens=tokens, top_k=top_k)
        arguments.y_stride, arguments.weighting, arguments.eps = (
            round_up(experts, 4),
            WEIGHTING.values.index(weighting),
            eps,
        )

        # Scratch memory holds the counters, the logits, and a copy of each array that is not contiguous and aligned.
        sizes = {"counters": 4 * tokens, "y": 4 * tokens * arguments.y_stride}
        for (name, layout), pointer in zip(named, pointers, strict=True):
            setattr(arguments, name, pointer)
            setattr(arguments, "type" if name == "x" else f"{name}_type", TYPE.values.index(layout.dtype))
            if layout != Layout.contiguous(layout.shape, layout.dtype):
                sizes[name] = math.prod(layout.shape) * layout.item_bytes
        if tokens:
            scratch = kind.take_scratch(place, sum(round_up(size, 256) for size in sizes.values()), handle)
            try:
                at = scratch
                for name, size in sizes.items():
                    if name in layouts:
                        copy_contiguous(place, getattr(arguments, name), layouts[name], at, handle)
                    setattr(arguments, name, at)
                    at += round_up(size, 256)
                place.fill(arguments.counters, 0, sizes["counters"], handle)
                place.choose_experts(arguments, handle)
            finally:
                kind.release_scratch(place, scratch, handle)
        return kind.finish(ids, place), kind.finish(mix, place)


def _check(layouts: dict[str, Layout], top_k: int, weighting: str) -> tuple[int, ...]:
    """Returns the router's shape."""
    router = layouts.get("matrix")
    if (
        not router
        or router.dtype not in FLOAT_TYPES
        or len(router.shape) != 2
        or not router.shape[1]
        or router.shape[1] % 8
    ):
        found = f"{router.dtype} {list(router.shape)}" if router else None
        raise Error(f"the router must be floats [experts, columns], with a multiple of 8 columns, not {found}")
    experts, columns = router.shape
    check_tokens(layouts["x"], columns)
    if "norm" in layouts:
        check_floats("norm", layouts["norm"], (columns,))
    if not isinstance(top_k, int) or not 1 <= top_k <= experts <= MAX_EXPERTS:
        raise Error(f"cannot choose {top_k!r} of {experts} experts; there can be 1 to {MAX_EXPERTS}")
    if weighting not in WEIGHTING.values:
        raise Error(f"unknown weighting {weighting!r}; there are {', '.join(WEIGHTING.values)}")
    return router.shape
