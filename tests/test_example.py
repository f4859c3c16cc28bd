"""examples/multiply.cu, against the committed generated/ folder."""

import shutil
import subprocess

import numpy as np
import pytest
from support import ROOT, assert_close

import qgen
from qgen.codegen import cases

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


def compiled(name, folder, arch):
    includes = [f"-I{ROOT / 'generated' / part}" for part in ("include", name)]
    command = ["nvcc", "-std=c++17", "--fmad=false", f"-arch={arch}", *includes, ROOT / "examples" / "multiply.cu"]
    done = subprocess.run([*command, "-o", folder / "multiply"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "multiply"


def test_it_compiles_and_states_its_usage(tmp_path):
    assert (
        "usage: multiply"
        in subprocess.run([compiled("IQ2_KS", tmp_path, "sm_75")], capture_output=True, text=True).stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q4_K", "IQ2_KS", "IQ3_XXS"])
def test_it_multiplies(name, tmp_path):
    fmt = qgen.load_format(name)
    packed = cases.ordinary_weights(fmt, 133, 1280)
    packed.tofile(tmp_path / "weights")
    printed = subprocess.check_output([compiled(name, tmp_path, "native"), tmp_path / "weights", "133", "1280"])
    assert_close(np.array(printed.split(), float), fmt.dequantize(packed) @ np.sin(np.arange(1280)))
