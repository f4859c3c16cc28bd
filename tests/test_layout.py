"""The project's folders, and what importing it may load."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

LAYERS = ("codegen", "runtime")  # each may import those before it; everything else in qgen may import both
ELSEWHERE = """
import os, signal, sys
for module, names in ((os, "sched_getaffinity fork"), (signal, "SIGHUP SIGKILL SIGPIPE")):
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys("fcntl resource cuda pycuda cupy torch numba vulkan slangpy".split()))
import qgen.cli
qgen.cli.main(["--help"])
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (name.name for name in node.names)


@pytest.mark.parametrize("rank", range(len(LAYERS)), ids=LAYERS)
def test_imports_run_one_way(rank):
    used = {name for path in (ROOT / LAYERS[rank]).rglob("*.py") for name in imports(path) if name.startswith("qgen")}
    assert {name.split(".")[1] for name in used} == set(LAYERS[: rank + 1])


@pytest.mark.parametrize(("back_end", "others"), [("cuda", {"gpu.py"}), ("vulkan", set())])
def test_only_its_folders_and_the_choice_of_a_device_know_of_a_back_end(back_end, others):
    """The quantizer's gpu.py goes through Numba, and not through a back end."""
    paths = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py") if back_end not in path.parts[-3:]]
    found = {path.name for path in paths if any(back_end in name.split(".") for name in imports(path))}
    assert found == {"devices.py", *others}


def test_the_package_and_its_help_need_neither_cuda_nor_linux():
    quiet = "ignore:only soft file lock"  # Windows has a lock of its own, which this pretence lacks
    done = subprocess.run([sys.executable, "-W", quiet, "-c", ELSEWHERE], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("usage: qgen")
