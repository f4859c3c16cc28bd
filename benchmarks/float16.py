"""With float16 in and out, at 4096 x 14336: one format, Humming's int4-g32 (humming-kernels) and dense cuBLAS."""

import argparse
import copy
from collections.abc import Callable

import torch
from humming.layer import HummingLayer

import qgen
from qgen.cli.terminal import print_table
from qgen.runtime.cuda.graphs import microseconds
from qgen.runtime.verify.bench import synthetic_weights

ROWS, COLUMNS, COPIES = 4096, 14336, 12


def timed(product: Callable[[int], object]) -> float:
    product(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for n in range(COPIES):
            product(n)
    return microseconds(graph.replay, torch.cuda.current_stream().cuda_stream) / COPIES


def humming_layer(values: torch.Tensor) -> HummingLayer:
    config = {"dtype": "int4", "group_size": 32}
    layer = HummingLayer(shape_n=ROWS, shape_k=COLUMNS, weight_config=config, torch_dtype=torch.float16).cuda()
    layer.load_from_unquantized(values)
    layer.transform()
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format")
    fmt = qgen.load_format(parser.parse_args().format)
    first = qgen.Weights(fmt, synthetic_weights(fmt, ROWS, COLUMNS))
    packed, dense = [copy.deepcopy(first) for _ in range(COPIES)], torch.randn(4, ROWS, COLUMNS, device="cuda").half()
    layers = [humming_layer(dense[n % 4]) for n in range(COPIES)]

    def row(tokens: int) -> list[object]:
        x = torch.randn(COPIES, tokens, COLUMNS, device="cuda", dtype=torch.float16)
        ours, cublas = timed(lambda n: qgen.matmul(x[n], packed[n])), timed(lambda n: x[n] @ dense[n % 4].T)
        humming = min(timed(lambda n, pdl=pdl: layers[n](x[n], use_pdl=pdl)) for pdl in (None, True))
        return [tokens, f"{ours:.1f}", f"{humming:.1f}", f"{cublas:.1f}"]

    print_table(("tokens", "qgen", "Humming", "cuBLAS"), [row(n) for n in (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)])


if __name__ == "__main__":
    main()
