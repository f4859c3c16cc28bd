"""One step of Flux with random weights: by diffusers' own GGUF layers, by qgen's, and dense in bfloat16."""

import argparse
import copy
import statistics
import time
from functools import cache
from typing import Any

import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter, dequantize_gguf_tensor
from gguf import GGMLQuantizationType
from torch import Tensor, nn

import qgen
from qgen.codegen.cases import ordinary_weights
from qgen.torch import pack_gguf_layers

DTYPE = torch.bfloat16
DISTINCT_ROWS = 128
BLOCKS = "transformer_blocks.", "single_transformer_blocks."  # published files quantize only the layers in these


@cache
def random_rows(fmt: qgen.Format, columns: int) -> Tensor:
    """Packed rows with random codes, whose float scales are such that a product keeps the size of its input."""
    packed = ordinary_weights(fmt, DISTINCT_ROWS, columns)
    factor = 1 / (float(fmt.dequantize(packed).std()) * columns**0.5)
    fields = fmt.unpack(packed)
    for name in (name for name, field in fmt.fields.items() if field.type == "f16"):
        fields[name] = (factor * fmt.fields[name].value(fields[name])).astype(np.float16).view(np.uint16)
    return torch.from_numpy(fmt.pack(fields))


def as_gguf_layer(dense: nn.Linear, fmt: qgen.Format) -> GGUFLinear:
    """What diffusers makes of a quantized tensor in a file."""
    device, (rows, columns) = dense.weight.device, dense.weight.shape
    packed = random_rows(fmt, columns).to(device)[torch.randint(DISTINCT_ROWS, (rows,), device=device)]
    layer = GGUFLinear(columns, rows, compute_dtype=DTYPE, device="meta")
    layer.weight, layer.bias = GGUFParameter(packed, quant_type=GGMLQuantizationType(fmt.id)), dense.bias
    return layer


def models(options: argparse.Namespace) -> dict[str, nn.Module]:
    """The same model three times."""
    with torch.device("meta"):
        sizes = {"num_layers": options.double, "num_single_layers": options.single}
        dense = FluxTransformer2DModel(**sizes, num_attention_heads=options.heads, guidance_embeds=True)
    dense = nn.Module.to(dense, DTYPE).to_empty(device=options.device).eval().requires_grad_(False)
    for name, values in dense.named_parameters():
        is_gain = values.ndim == 1 and name.endswith("weight")
        values.normal_(mean=float(is_gain), std=values.shape[-1] ** -0.5)
    fmt, layers = qgen.load_format(options.format), {}
    for name, layer in dense.named_modules():
        if name.startswith(BLOCKS) and isinstance(layer, nn.Linear):
            layers[id(layer)] = quantized = as_gguf_layer(layer, fmt)
            layer.weight.copy_(dequantize_gguf_tensor(quantized.weight))
    theirs, ours = (copy.deepcopy(dense, memo=dict(layers)) for _ in range(2))  # the memo puts in the GGUF layers
    start = time.perf_counter()
    pack_gguf_layers(ours)
    print(f"pack_gguf_layers took {time.perf_counter() - start:.1f} s for {len(layers)} layers in {fmt.name}")
    return {"diffusers' GGUF": theirs, "qgen": ours, "bfloat16": dense}


def inputs(options: argparse.Namespace) -> dict[str, Tensor]:
    side = torch.arange(options.pixels // 16)  # a token is 16 x 16 pixels
    tensors = {
        "hidden_states": torch.randn(1, len(side) ** 2, 64),
        "encoder_hidden_states": torch.randn(1, options.text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": torch.zeros(options.text, 3),
    }
    return {name: tensor.to(options.device, DTYPE) for name, tensor in tensors.items()}


def milliseconds(model: nn.Module, arguments: dict[str, Any]) -> float:
    """The time until a step's result is on the host."""
    start = time.perf_counter()
    model(**arguments).sample[0, 0, 0].item()
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="Q4_K", help="one that diffusers reads")
    parser.add_argument("--double", type=int, default=19, help="blocks that keep the image and the text apart")
    parser.add_argument("--single", type=int, default=38, help="blocks that join them")
    parser.add_argument("--heads", type=int, default=24, help="of 128 columns each")
    parser.add_argument("--pixels", type=int, default=1024, help="of the image's side")
    parser.add_argument("--text", type=int, default=512, help="tokens")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of qgen's and the dense step")
    options = parser.parse_args()
    torch.manual_seed(0)
    ways, arguments = models(options), inputs(options)
    outputs = {name: model(**arguments).sample.float().cpu() for name, model in ways.items()}  # compiles the kernels
    rounds = [{name: milliseconds(model, arguments) for name, model in ways.items()} for _ in range(options.rounds)]
    for name, output in outputs.items():
        median = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["bfloat16"] for times in rounds)
        difference = (output - outputs["bfloat16"]).norm() / outputs["bfloat16"].norm()
        print(f"{name:<16} {median:7.1f} ms   {ratio:.3f} of bfloat16's time   output differs by {difference:.4f}")
    for name in ("qgen", "bfloat16") if options.profile else ():
        with torch.profiler.profile() as profile:
            milliseconds(ways[name], arguments)
        print(name, profile.key_averages().table(sort_by="self_device_time_total", row_limit=16), sep="\n")


if __name__ == "__main__":
    main()
