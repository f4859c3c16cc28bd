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
from qgen.runtime.cuda.gpus import BFLOAT16_CAPABILITY, Gpu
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

    if isinstance(module, OutputLayer):  # it adds its bias itself if it keeps outliers apart
        for biases in {(), _present(bias=module.bias)}:
            yield _product(module.packed.format, module.packed.shape, "float32", biases)
    elif isinstance(module, Linear):
        yield _product(module.packed.format, module.packed.shape, dtype, _present(bias=module.bias))
    elif isinstance(module, Experts):
        gate_bias, bias, down_bias = module.biases or (None, None, None)
        top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
        yield from _gated(module, module.gate, module.up, dtype, _present(bias=bias, gate_bias=gate_bias), top_k)
        for mix in {dtype, "float32"}:  # routers differ in that
            yield _product(module.down.format, module.down.shape, dtype, _present(bias=down_bias), top_k, mix=mix)
    elif isinstance(module, GatedMlp) and isinstance(module.gate_proj, Linear) and isinstance(module.up_proj, Linear):
        gate, up = module.gate_proj, module.up_proj
        yield from _gated(module, gate.packed, up.packed, dtype, _present(bias=up.bias, gate_bias=gate.bias))
        yield from _products_in(module.down_proj, config, dtype)
    else:
        for child in module.children():
            yield from _products_in(child, config, dtype)


def _present(**operands: object) -> tuple[str, ...]:
    return tuple(name for name, operand in operands.items() if operand is not None)


def _gated(block: Any, gate: Any, up: Any, dtype: str, biases: tuple[str, ...], top_k: int = 1) -> Iterator[Problem]:
    """A gate of the same format shares its matrix's launch."""
    if gate.format is not up.format:
        yield _product(gate.format, gate.shape, dtype, (), top_k)
        biases = (*biases, "gate_sums")
    yield _product(up.format, up.shape, dtype, biases, top_k)._replace(activation=block.activation)


def _product(
    fmt: Format, shape: tuple[int, ...], dtype: str, others: tuple[str, ...] = (), top_k: int = 1, mix: str = ""
) -> Problem:
    """`others` are operands of x's dtype, and `mix` is the dtype of that operand, if there is one."""
    *experts, rows, columns = shape
    dtypes = dict.fromkeys(others, dtype) | ({"ids": "int64"} if experts else {}) | ({"mix": mix} if mix else {})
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
