"""What a GGUF model launches, found without a GPU and without reading its weights.

Only `launches_of` imports torch. Without torch, a model is its file's matrices.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.gguf.file import GgufFile, Tensor
from qgen.runtime.cuda.gpus import BFLOAT16_CAPABILITY, Gpu
from qgen.runtime.cuda.step import ahead
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.problem import Problem


class Products(NamedTuple):
    """The products of one token, in a model that the fused step cannot run."""

    problems: list[Problem]
    reason: str


class Routing(NamedTuple):
    """How a token names its experts: their number, the dtype of their ids, and that of any weights of their sum."""

    top_k: int
    ids: str
    mix: str | None


_USUAL_ROUTING = Routing(top_k=1, ids="int64", mix=None)


def quantized_matrices(file: GgufFile) -> list[tuple[Tensor, Format]]:
    """The tensors that can be multiplied."""
    known = [tensor for tensor in file.values() if tensor.is_known and 0 not in tensor.shape and len(tensor.shape) > 1]
    return [(tensor, tensor.format) for tensor in known if tensor.format]


def plain_products(matrices: list[tuple[Tensor, Format]]) -> list[Problem]:
    """One float32 token times each matrix or stack of experts, with nothing fused."""
    stacks = [(fmt, tensor.shape) for tensor, fmt in matrices if len(tensor.shape) <= 3]
    return list(dict.fromkeys(_product(fmt, shape, "float32") for fmt, shape in stacks))


def launches_of(file: GgufFile, gpu: Gpu) -> Transformer | Products:
    """With the dtype that the model gets on that GPU by default."""
    dtype = "bfloat16" if gpu.capability >= BFLOAT16_CAPABILITY and not gpu.is_emulated else "float32"
    try:
        import qgen.torch  # noqa: F401 (it says which extra is missing)
        from qgen.models.generation.places import Nowhere, Unfit
        from qgen.models.generation.structure import Structure
        from qgen.models.loading import build_model

        model = build_model(file, "meta", dtype, packed=True)
    except Error as error:
        return Products(plain_products(quantized_matrices(file)), str(error))
    try:
        return Structure(model, Nowhere()).transformer
    except Unfit as reason:
        return Products(list(dict.fromkeys(_products_in(model, model.config, dtype))), str(reason))


def model_kernels(file: GgufFile, launches: Transformer | Products, gpu: Gpu) -> list[Kernel]:
    """All that loading the model and generating with it can launch."""
    formats = [fmt for _, fmt in quantized_matrices(file)]
    if isinstance(launches, Transformer):
        running = ahead.generating_kernels(gpu, launches)
    else:
        running = [kernels.GATHER, *map(kernels.dequantize, formats), *ahead.product_kernels(gpu, launches.problems)]
    return list(dict.fromkeys([*ahead.loading_kernels(formats), *running]))


def _products_in(module: Any, config: Any, dtype: str) -> Iterator[Problem]:
    from qgen.torch.layers import Experts, GatedMlp, Linear, OutputLayer

    if isinstance(module, OutputLayer):
        yield from output_products(module.packed, module.bias)
    elif isinstance(module, Linear):
        yield linear_product([module.packed], dtype, module.bias)
    elif isinstance(module, Experts):
        top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
        for mix in {dtype, "float32"}:  # routers differ in that
            yield from expert_products(module, dtype, Routing(top_k, "int64", mix))
    elif isinstance(module, GatedMlp) and isinstance(module.gate_proj, Linear) and isinstance(module.up_proj, Linear):
        gate, up = module.gate_proj, module.up_proj
        yield from gated_products(gate.packed, up.packed, module.activation, dtype, up.bias, gate.bias)
        yield from _products_in(module.down_proj, config, dtype)
    else:
        for child in module.children():
            yield from _products_in(child, config, dtype)


# ---- One token's products with `Packed` weights. Of a bias, it matters only whether it is None.


def linear_product(matrices: Sequence[Any], dtype: str, bias: object) -> Problem:
    """The results of several matrices stand side by side."""
    first, *others = [_product(packed.format, packed.shape, dtype, _present(bias=bias)) for packed in matrices]
    is_ragged = any(product.is_ragged for product in (first, *others))
    return first._replace(beside=tuple(other.segments[0] for other in others), is_ragged=is_ragged)


def output_products(packed: Any, bias: object) -> list[Problem]:
    """The output layer adds its bias itself if it keeps outliers apart."""
    return [linear_product([packed], "float32", own) for own in (None, bias)]


def gated_products(
    gate: Any, up: Any, activation: str, dtype: str, bias: object, gate_bias: object, routing: Routing = _USUAL_ROUTING
) -> Iterator[Problem]:
    """A gate of the same format shares its matrix's launch."""
    others = _present(bias=bias, gate_bias=gate_bias)
    if gate.format is not up.format:
        yield _product(gate.format, gate.shape, dtype, (), routing)
        others = (*others, "gate_sums")
    yield _product(up.format, up.shape, dtype, others, routing)._replace(activation=activation)


def expert_products(experts: Any, dtype: str, routing: Routing) -> Iterator[Problem]:
    gate_bias, bias, down_bias = experts.biases or (None, None, None)
    unmixed = routing._replace(mix=None)
    yield from gated_products(experts.gate, experts.up, experts.activation, dtype, bias, gate_bias, unmixed)
    yield _product(experts.down.format, experts.down.shape, dtype, _present(bias=down_bias), routing)


def _present(**operands: object) -> tuple[str, ...]:
    return tuple(name for name, operand in operands.items() if operand is not None)


def _product(
    fmt: Format, shape: tuple[int, ...], dtype: str, others: tuple[str, ...] = (), routing: Routing = _USUAL_ROUTING
) -> Problem:
    """`others` are operands of x's dtype."""
    (*experts, rows, columns), (top_k, ids, mix) = shape, routing
    dtypes = dict.fromkeys(others, dtype) | ({"ids": ids} if experts else {}) | ({"mix": mix} if mix else {})
    return Problem(
        fmt,
        rows,
        columns,
        tokens=top_k,
        experts=sum(experts),
        operands=frozenset(dtypes),
        top_k=top_k,
        shares_inputs=top_k > 1 and not mix,
        dtypes=tuple(sorted((dtypes | {"x": dtype, "y": dtype}).items())),
        is_ragged=rows % 4 > 0,
    )
