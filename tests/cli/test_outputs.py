"""No command loses a file, or leaves a draft or a process behind."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from models import write_model
from support import MY3

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.runtime.files import replacing

MATRIX = (0.02 * gaussian_tokens(40, 256)).astype(np.float16)
QUANTIZE = ("quantize", "in.gguf", "out.gguf", "--format", "Q4_0")
COMMAND = (sys.executable, "-m", "qgen", *QUANTIZE)


@pytest.fixture(autouse=True)
def model(tmp_path):
    write_model(tmp_path / "in.gguf", {"w.weight": MATRIX})


def test_swapped_arguments_lose_nothing(run):
    original = Path("in.gguf").read_bytes()
    run(*QUANTIZE)
    assert "in.gguf exists; --force" in run("quantize", "out.gguf", "in.gguf", "--format", "Q4_0", status=1)
    assert Path("in.gguf").read_bytes() == original
    again = ("quantize", "out.gguf", "again.gguf", "--format", "Q3_K")
    assert "out.gguf is quantized already" in run(*again, status=1)
    assert "from Q4_0" in run(*again, "--force")


@pytest.mark.parametrize("option", ["--plot", "--save-imatrix"])
def test_compare_overwrites_nothing(run, option):
    Path("old.svg").write_text("old")
    assert "old.svg exists" in run("compare", "in.gguf", "Q4_0", "--text", "my.quant", option, "old.svg", status=1)


def test_a_links_target_is_written_and_keeps_its_mode(run):
    Path("store").mkdir()
    (target := Path("store/blob")).write_text("old")
    target.chmod(0o640)
    Path("out.gguf").symlink_to(target)
    run(*QUANTIZE, "--force")
    assert Path("out.gguf").is_symlink()
    assert (qgen.read_gguf(target)["w.weight"].type_name, target.stat().st_mode & 0o777) == ("Q4_0", 0o640)


def test_what_even_force_does_not_overwrite(run):
    os.mkfifo("pipe")
    Path("locked").touch(0o400)
    Path("loop").symlink_to("loop")
    Path("specs").mkdir()
    Path("specs/steps.txt").write_text("-63\n-40\n-23\n-10\n1\n13\n28\n47\n")
    Path("specs/my.quant").write_text(re.sub(r"\[-63.*\]", '"steps.txt"', MY3))
    causes = {"pipe": "not a plain file", "locked": "read-only", "loop": "links", "specs/steps.txt": "is an input"}
    for output, cause in causes.items():
        before = os.lstat(output).st_ino
        assert cause in run("quantize", "in.gguf", output, "--format", "specs/my.quant", "--force", status=1)
        assert cause in run("bench", "specs/my.quant", "--tsv", output, "--force", status=1)
        assert os.lstat(output).st_ino == before


def test_a_file_that_appears_during_the_work_stays(tmp_path):
    with pytest.raises(FileExistsError), replacing(path := tmp_path / "out", overwrite=False) as draft:
        draft.write_text("second")
        path.write_text("first")
    assert path.read_text() == "first"


def test_a_draft_in_use_and_a_users_folder_are_not_swept_away(tmp_path):
    (tmp_path / ".qgen-notes").mkdir()
    with replacing(tmp_path / "slow") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "fast") as fast:
            fast.write_text("fast")
    assert sorted(os.listdir(tmp_path)) == [".qgen-notes", "fast", "in.gguf", "slow"]


def living_processes(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, own_session = path.read_text().rpartition(")")[2].split()[:4]
            found += [int(path.parent.name)] * (int(own_session) == session and state != "Z")
    return found


def default_signals():
    """A shell may have set them to be ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interruption_leaves_no_half_file_and_no_process(tmp_path, number):
    write_model(tmp_path / "in.gguf", {"w.weight": np.tile(MATRIX, (50, 32))})
    process = subprocess.Popen(COMMAND, cwd=tmp_path, preexec_fn=default_signals, start_new_session=True)
    while process.poll() is None and not any(path.stat().st_size > 1 << 16 for path in tmp_path.glob(".*/out.gguf")):
        time.sleep(0.02)
    assert len(living_processes(process.pid)) > 1
    process.send_signal(number)
    assert process.wait() == (-number if number == signal.SIGKILL else 130)
    patience = time.monotonic() + 60
    while (left := living_processes(process.pid)) and time.monotonic() < patience:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left
    if number == signal.SIGKILL:  # the next file that is written there takes the draft away
        with replacing(tmp_path / "in.gguf") as draft:
            draft.touch()
    assert os.listdir(tmp_path) == ["in.gguf"]


def test_a_disk_that_fills_up(tmp_path):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # noqa: E731
    done = subprocess.run(COMMAND, cwd=tmp_path, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "qgen: [Errno 27] File too large\n")
    assert os.listdir(tmp_path) == ["in.gguf"]
