import subprocess
import sys

import pytest

import qgen
from qgen.codegen.targets.cuda import kernels
from qgen.runtime.cache import cached
from qgen.runtime.cuda.compilers import Nvrtc, cuda_compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_later_process_compiles_nothing():
    binary = cuda_compiler("nvrtc").build(kernels.GATHER, "sm_80")
    program = (
        "import sys; from qgen.codegen.targets.cuda.kernels import GATHER;"
        "from qgen.runtime.cuda.compilers import Nvrtc, cuda_compiler;"
        "Nvrtc.compile = None; sys.stdout.buffer.write(cuda_compiler('nvrtc').build(GATHER, 'sm_80'))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == binary


def test_format_architecture_flags_and_compiler_version_each_change_the_key(folder, monkeypatch):
    monkeypatch.setattr(Nvrtc, "compile", lambda *_: b"code")
    compiler, first, second = cuda_compiler("nvrtc"), qgen.load_format("Q4_0"), qgen.load_format("Q5_0")
    for fmt, arch in ((first, "sm_80"), (first, "sm_80"), (second, "sm_80"), (first, "sm_86")):
        compiler.build(kernels.dequantize(fmt), arch)
    for name, value in (("flags", ("-G",)), ("version", "99")):
        setattr(compiler, name, value)
        compiler.build(kernels.dequantize(first), "sm_80")
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]])
def test_a_damaged_entry_is_made_again(folder, damage):
    cached(["key"], lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["key"], lambda: b"second") == b"second"
    assert cached(["key"], lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file stands in its place")
    with pytest.warns(UserWarning, match="set QGEN_CACHE_DIR"):
        assert cached(["key"], lambda: b"code") == b"code"
