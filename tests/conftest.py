import os
from functools import cache
from importlib.util import find_spec

import pytest
from support import MY3, open_or_skip

import qgen
from qgen.cli import main
from qgen.runtime.devices import open_device

collect_ignore = [] if find_spec("torch") and find_spec("transformers") else ["calibration", "models", "pytorch"]


def pytest_configure(config):
    """Kernels are kept between runs, but apart from the user's."""
    os.environ.setdefault("QGEN_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))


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
    folder = tmp_path_factory.mktemp("tuning")
    monkeypatch.setenv("QGEN_TUNING_DIR", str(folder))
    return folder


def _devices(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("cuda")) for name in names]


@pytest.fixture(params=_devices("emulator", "cuda"))
def device(request):
    return open_or_skip(*request.param.split("/"))


@pytest.fixture(params=_devices("emulator", "emulator/sm_75", "cuda", "cuda/sm_75", "cuda/sm_80"))
def any_device(request):
    """With the older architectures' kernels too."""
    return open_or_skip(*request.param.split("/"))


@pytest.fixture(params=_devices("cpu", "cuda"))
def place(request):
    """A torch device."""
    return request.param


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
