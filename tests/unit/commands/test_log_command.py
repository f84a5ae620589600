"""`concordia log`, on directories that a Session wrote."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

from concordia import Session
from concordia.commands.main import app
from concordia.log import StateDirectory
from concordia.log.directory import LOG_NAME

NAME = "[red]kv\x1b[2J"
PAGES = 2048


def create_pages():
    return np.random.default_rng(0).integers(1, 256, (PAGES, 4096), np.uint8)


@pytest.fixture
def directory(tmp_path):
    data = create_pages()
    with Session(tmp_path / "state", budget="64MiB") as session:
        session.register(NAME, data)
        for step in range(4):  # each leaves a few of its pages live
            data[np.arange(PAGES) % 5 > step] ^= 0xFF
            session.checkpoint({"step": step, "text": "\x1b[2J" + "x" * 5000}).wait()
    return tmp_path / "state"


@pytest.fixture
def log(capfd):
    def log(*arguments):
        result = CliRunner().invoke(app, ["log", *map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.stdout + capfd.readouterr().err

    return log


def restore_state(directory):
    data = np.zeros((PAGES, 4096), np.uint8)
    with Session(directory) as session:
        session.register(NAME, data)
        return session.restore(), data.tobytes()


def test_inspect_shows_the_checkpoint_as_plain_text(directory, log):
    status, output = log("inspect", directory)
    assert status == 0
    assert all(part in output for part in ("checkpoint 4", "[red]kv\\x1b[2J", "[2048, 4096]"))
    assert "\x1b" not in output
    assert len(output) < 1000


def test_the_directory_above_and_the_file_itself_name_the_same_log(directory, log):
    (output,) = {
        log("inspect", "--json", path)
        for path in (directory, directory.parent, directory / LOG_NAME)
    }
    facts = json.loads(output[1])
    assert (facts["meta"]["step"], facts["regions"][0]["name"]) == (3, NAME)


def test_verify_finds_a_flipped_bit_and_changes_nothing(directory, log):
    assert log("verify", directory)[0] == 0
    file = directory / LOG_NAME
    before = bytearray(file.read_bytes())
    at = before.index(create_pages()[0].tobytes())
    before[at] ^= 1
    file.write_bytes(before)
    status, output = log("verify", directory)
    assert (status, f"at byte {at}" in output) == (1, True)
    assert file.read_bytes() == before


def test_compact_gives_storage_back_and_keeps_the_checkpoint(directory, log):
    expected, before = restore_state(directory), (directory / LOG_NAME).stat().st_blocks
    assert log("compact", directory)[0] == 0
    assert (directory / LOG_NAME).stat().st_blocks < before * 0.9
    assert restore_state(directory) == expected


def test_compact_leaves_a_newer_format_alone(directory, log):
    with StateDirectory(directory) as state:
        state.commit(b'{"format":2}')
    before = (directory / LOG_NAME).read_bytes()
    status, output = log("compact", directory)
    assert (status, "newer than format 1" in output) == (1, True)
    assert (directory / LOG_NAME).read_bytes() == before


@pytest.mark.parametrize("command", ["inspect", "verify", "compact"])
def test_what_cannot_be_read_is_named_and_left_alone(directory, log, command):
    (empty := directory.parent / "empty").mkdir()
    with Session(directory):
        for path, cause in [
            (directory, f"in use by process {os.getpid()}"),
            (empty, "holds no named state"),
            (empty / "missing", "No such file"),
        ]:
            status, output = log(command, path)
            assert (status, cause in output) == (1, True)
    assert not any(empty.iterdir())
