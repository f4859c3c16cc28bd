"""What fitted tables gain on layers that they were not fitted to. docs/fitting.md has the figures.

Each format is fitted to the even layers of each model, and measured on the odd layers of every model.
"""

import argparse
from pathlib import Path

import qgen
from qgen.cli.layers import fitting, layers_of
from qgen.cli.terminal import print_table
from qgen.codegen.quantizer.fitting.learning import learn
from qgen.codegen.quantizer.fitting.samples import Rows
from qgen.codegen.quantizer.fitting.tables import Learnable
from qgen.codegen.quantizer.fitting.text import fitted_text
from qgen.convert.sampling import Sampled, sampled_errors, sampled_slabs
from qgen.gguf.imatrix import read_imatrix


class Model:
    def __init__(self, path: Path, imatrix: Path) -> None:
        self.name, self._layers, self._imatrix = path.stem, layers_of(qgen.read_gguf(path)), read_imatrix(imatrix)

    def fitted(self, fmt: qgen.Format) -> qgen.Format:
        slabs = sampled_slabs(fmt, self._half(fmt, 0), self._imatrix)
        learnt = learn(Learnable(fmt), (Rows(slab.name, slab.values, slab.importance) for slab in slabs))
        return qgen.parse_format(fitted_text(fmt, learnt.values, "FITTED", ""))

    def error(self, fmt: qgen.Format) -> float:
        return next(sampled_errors({fmt: self._half(fmt, 1)}, self._imatrix, "cpu", threads=1))

    def _half(self, fmt: qgen.Format, parity: int) -> list[Sampled]:
        return [tensor for tensor in fitting(fmt, self._layers) if int(tensor.name.split(".")[1]) % 2 == parity]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+")
    model_help = "a model and its importance matrix; can be repeated"
    parser.add_argument("--model", type=Path, nargs=2, action="append", required=True, help=model_help)
    arguments, rows = parser.parse_args(), []
    models = [Model(*paths) for paths in arguments.model]
    for fmt in map(qgen.load_format, arguments.formats):
        for source, own in {"": fmt, **{model.name: model.fitted(fmt) for model in models}}.items():
            rows.append((fmt.name, source, *(f"{model.error(own):.4f}" for model in models)))
    print_table(("format", "fitted to", *(f"error on {model.name}" for model in models)), rows, text=(0, 1))


if __name__ == "__main__":
    main()
