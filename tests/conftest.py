import gc
import os
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock
from support import MY3, open_or_skip

import qgen
from qgen.cli import main
from qgen.runtime.devices import open_device

_NEED_TORCH = ["calibration", "models", "pytorch", "serving"]
collect_ignore = [] if find_spec("torch") and find_spec("transformers") else _NEED_TORCH


def pytest_configure(config):
    """Kernels are kept between runs, but apart from the user's."""
    if config.getoption("numprocesses", None):  # threads of torch and BLAS spin while they wait for one with no core
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe then compiles faster
    os.environ.setdefault("QGEN_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))


def pytest_collection_finish():
    """The collector then no longer walks through all that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_workers():
    """Starting the workers of `qgen quantize` takes longer than a test's model. Their own tests ask for them."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("qgen.convert.slabs.CORES", 1)
        yield


@cache
def _why_no_gpu():
    try:
        open_device("cuda")
    except qgen.Error as error:
        return str(error).partition(";")[0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path_factory, monkeypatch):
    folder = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))  # `mktemp` would list all folders before it
    monkeypatch.setenv("QGEN_TUNING_DIR", str(folder))
    return folder


def _devices(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("cuda")) for name in names]


_DEVICES = {  # those of CUDA, and those of Vulkan
    "device": (("emulator", "cuda"), ("vulkan:0",)),
    "any_device": (("emulator", "emulator/sm_75", "cuda", "cuda/sm_75", "cuda/sm_80"), ("vulkan:0", "vulkan:0/dots")),
}


def pytest_generate_tests(metafunc):
    """A test gets CUDA's devices, and with the mark `every_back_end` Vulkan's too, unless it names its own."""
    named = {mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")}
    for fixture in _DEVICES.keys() & set(metafunc.fixturenames) - named:
        cuda, vulkan = _DEVICES[fixture]
        names = cuda + vulkan * bool(metafunc.definition.get_closest_marker("every_back_end"))
        metafunc.parametrize(fixture, _devices(*names), indirect=True)


@pytest.fixture
def device(request):
    return open_or_skip(*request.param.split("/"))


@pytest.fixture
def any_device(request):
    """With the lesser architectures' kernels too."""
    return open_or_skip(*request.param.split("/"))


@pytest.fixture(params=_devices("cpu", "cuda"))
def place(request):
    """A torch device."""
    return request.param


@pytest.fixture(scope="session")
def converted(tmp_path_factory, worker_id):
    """Gives the file of one of `families.CASES`, in float32 or in a format. All workers share the files."""
    from families import convert_all

    folder = tmp_path_factory.getbasetemp()
    folder = (folder if worker_id == "master" else folder.parent) / "converted"
    folder.mkdir(exist_ok=True)

    def file_of(case, format=None):
        plain, quantized = folder / f"{case}.gguf", folder / f"{case}-{format}.gguf"
        with FileLock(folder / "lock"):
            if not (folder / "mixtral").exists():  # so that it is tried once
                convert_all(folder)
            if format and not quantized.exists():
                assert main(["quantize", str(plain), str(quantized), "--format", format, "--threads", "1"]) == 0
        return quantized if format else plain

    return file_of


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder; gives what it printed, with runs of spaces made one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.quant").write_text(MY3)

    def run(*words, status=0):
        returned, printed = main([*map(str, words)]), capsys.readouterr()
        assert returned == status, printed.err
        return " ".join((printed.out + printed.err).split())

    return run
