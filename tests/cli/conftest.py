import pytest
from support import MY3

from qgen.cli import main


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
