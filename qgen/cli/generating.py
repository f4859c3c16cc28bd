"""`qgen bench --generate`: how many tokens a second a model reads and writes."""

from itertools import product

from qgen.cli.options import open_sources
from qgen.cli.terminal import print_table, say, tracked
from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile


def bench_generate(names: list[str], sequences: list[int], depths: list[int], device: str) -> None:
    files = [source for source in open_sources(names) if isinstance(source, GgufFile)] if names else []
    if not files or len(files) < len(set(names)):
        raise Error("--generate times whole models, so it needs GGUF files, and no formats")
    for file in files:
        _bench_model(file, sequences, depths, device)


def _bench_model(file: GgufFile, sequences: list[int], depths: list[int], device: str) -> None:
    import qgen.torch  # noqa: F401 (it says which extra is missing)
    import torch  # isort: skip

    from qgen.models.generation.engines import engine_of
    from qgen.models.generation.timing import WRITTEN, rates
    from qgen.models.loading import build_model

    model = build_model(file, device, None, packed=True)
    context = model.config.max_position_embeddings
    if not hasattr(model.config, "rope_parameters") and max(depths) + WRITTEN >= context:
        raise Error(f"{file.paths[0]} has {context} positions, and --depth must leave {WRITTEN + 1} of them to write")
    rows = []
    for count, depth in tracked(list(product(sequences, depths)), "Timing"):
        try:
            reading, writing = rates(model, count, depth)
        except torch.OutOfMemoryError:
            rows.append((count, depth, "out of memory", ""))
        else:
            rows.append((count, depth, f"{reading:.0f}", f"{writing:.1f}"))
    print_table(("sequences", "depth", "reading", "writing"), rows, text=())
    place = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    engine = engine_of(model)
    way = f"without the fused step, since {engine}" if isinstance(engine, str) else "on the fused step"
    say(f"\nTokens a second, of all sequences together, on the {place}. {file.paths[0].name} ran {way}.")
