import re

import pytest
from support import FLOAT_FORMATS, MY3, ROOT, UNLIKE, every_format, format_from

import qgen
from qgen.cli.build import source_files
from qgen.codegen.targets.cuda.source import decoder_source
from qgen.codegen.targets.cuda.target import CUDA
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.cuda.gpus import typical_gpu


def test_no_source_names_a_format():
    names = re.compile(rf"\b({'|'.join(qgen.format_names())})\b", re.IGNORECASE)
    folders = [ROOT / name for name in ("codegen", "runtime", "templates", "qgen")]
    files = [
        path
        for folder in folders
        for path in folder.rglob("*")
        if path.suffix in (".py", ".cuh", ".h", ".j2", ".slang")
    ]
    assert len(files) > 50
    assert [path for path in files if names.search(path.read_text("utf-8"))] == []


def test_the_generated_folder_holds_exactly_what_build_writes():
    wanted = source_files([qgen.load_format(name) for name in qgen.format_names()], [typical_gpu("sm_90a")])
    folder = ROOT / "generated"
    paths = [path for path in folder.rglob("*") if path.is_file() and folder / "vulkan" not in path.parents]
    found = {path.relative_to(folder): path.read_text("utf-8") for path in paths}
    assert [path for path in sorted({*wanted, *found}) if wanted.get(path) != found.get(path)] == []


@every_format
@pytest.mark.parametrize("target", [CUDA, VULKAN], ids=["cuda", "vulkan"])
def test_tiles_are_little_larger_than_the_stored_blocks(fmt, target):
    stored_bits = fmt.bits_per_weight + 0.4 * bool(fmt.storage.trit_bytes)  # a trit becomes two bits
    assert 8 * target.lower(fmt).tile.size / (16 * 256) <= 1.079 * stored_bits


def test_the_short_list_of_formats_covers_every_strategy():
    def strategies(names):
        return {CUDA.lower(qgen.load_format(name)).strategy.title for name in names}

    assert strategies(UNLIKE) == strategies(qgen.format_names()) - set(FLOAT_FORMATS)


def test_a_specs_comments_stay_out_of_its_source(tmp_path):
    fmt = format_from(MY3.replace("An example.", "*/ #error {{ 1 }} \\"), tmp_path)
    assert decoder_source(fmt) == decoder_source(format_from(MY3, tmp_path))
