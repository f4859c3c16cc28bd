"""What a GGUF model launches, found without a GPU and without reading its weights.

Only `launches_of` imports torch. Without torch, a model is its file's matrices.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.gguf.file import GgufFile, Tensor
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.step import ahead
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.problem import Problem


class Products(NamedTuple):
    """The products of one token, in a model that the fused step cannot run."""

    problems: list[Problem]
    reason: str


def quantized_matrices(file: GgufFile) -> list[tuple[Tensor, Format]]:
    """The tensors that can be multiplied."""
    known = [tensor for tensor in file.values() if tensor.is_known and 0 not in tensor.shape and len(tensor.shape) > 1]
    return [(tensor, tensor.format) for tensor in known if tensor.format]


def plain_products(matrices: list[tuple[Tensor, Format]]) -> list[Problem]:
    """One token times each matrix or stack of experts, with nothing fused."""
    return list(dict.fromkeys(_product(fmt, tensor.shape) for tensor, fmt in matrices if len(tensor.shape) <= 3))


def launches_of(file: GgufFile) -> Transformer | Products:
    try:
        import qgen.torch  # noqa: F401 (it says which extra is missing)
        from qgen.models.generation.places import Nowhere, Unfit
        from qgen.models.generation.structure import Structure
        from qgen.models.loading import build_model

        model = build_model(file, "meta", None, packed=True)
    except Error as error:
        return Products(plain_products(quantized_matrices(file)), str(error))
    try:
        return Structure(model, Nowhere()).transformer
    except Unfit as reason:
        return Products(list(dict.fromkeys(_products_in(model, model.config))), str(reason))


def model_kernels(file: GgufFile, launches: Transformer | Products, gpu: Gpu) -> list[Kernel]:
    """All that loading the model and generating with it can launch."""
    formats = [fmt for _, fmt in quantized_matrices(file)]
    if isinstance(launches, Transformer):
        running = ahead.generating_kernels(gpu, launches)
    else:
        running = [kernels.GATHER, *map(kernels.dequantize, formats), *ahead.product_kernels(gpu, launches.problems)]
    return list(dict.fromkeys([*ahead.loading_kernels(formats), *running]))


def _products_in(module: Any, config: Any) -> Iterator[Problem]:
    from qgen.torch.layers import Experts, GatedMlp, Linear

    if isinstance(module, Linear):
        yield _product(module.packed.format, module.packed.shape)
    elif isinstance(module, Experts):
        yield from _gated(module.gate, module.up, module.activation, config.num_experts_per_tok)
        down = _product(module.down.format, module.down.shape, config.num_experts_per_tok)
        yield down._replace(operands=frozenset(["ids", "mix"]))
    elif isinstance(module, GatedMlp) and isinstance(module.gate_proj, Linear) and isinstance(module.up_proj, Linear):
        yield from _gated(module.gate_proj.packed, module.up_proj.packed, module.activation)
        yield from _products_in(module.down_proj, config)
    else:
        for child in module.children():
            yield from _products_in(child, config)


def _gated(gate: Any, up: Any, activation: str, top_k: int = 1) -> list[Problem]:
    """A gate of the same format shares its matrix's launch."""
    apart = [_product(packed.format, packed.shape, top_k) for packed in (gate, up)]
    return [apart[1]._replace(activation=activation)] if gate.format is up.format else apart


def _product(fmt: Format, shape: tuple[int, ...], top_k: int = 1) -> Problem:
    *experts, rows, columns = shape
    return Problem(fmt, rows, columns, tokens=top_k, experts=sum(experts), top_k=top_k)
