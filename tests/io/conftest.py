from pathlib import Path

import pytest

from prims.cli import main


def snapshot():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    """Checks that a command gives one line with the cause, and changes no file."""

    def check(line, cause, command="convert"):
        before = snapshot()
        assert main([command, *line.split()]) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert cause in message
        assert snapshot() == before

    return check
