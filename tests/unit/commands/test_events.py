import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from concordia.events import Events
from concordia.settings import SettingError, Settings

ERROR = "CUDA_ERROR_ILLEGAL_ADDRESS"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def events(path):
    with closing(Events(Settings(events=path))) as events:
        yield events


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_events_are_appended_to_what_the_file_holds(path):
    path.write_text('{"event": "earlier"}\n')
    with closing(Events(Settings(events=path))) as events:
        events.emit("gap", 7, reason="two\nlines \udcff")
    earlier, gap = read_records(path)
    assert earlier == {"event": "earlier"}
    assert gap.pop("time") == pytest.approx(time.time(), abs=600)
    assert gap == {"event": "gap", "pid": 7, "reason": "two\nlines \udcff"}


def test_lines_from_many_threads_stay_whole(events, path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: events.emit("checkpoint", 1, number=n), range(500)))
    assert sorted(record["number"] for record in read_records(path)) == list(range(500))


@pytest.mark.parametrize(
    ("event", "fields", "shown"),
    [
        ("fault", {"error": ERROR, "call": "cuMemcpy"}, f"{ERROR} in cuMemcpy"),
        ("recovered", {"total_ms": 41.2, "replayed": 6066}, "recovered in 41 ms"),
        ("refused", {"error": ERROR, "reason": "twice", "kernel": "k"}, "in kernel k: twice"),
        ("refused", {"error": ERROR, "reason": "a gap", "kernel": None}, f"{ERROR}: a gap"),
        ("unprotected", {"reason": "\x1b[2J\nna\u00efve\udcff"}, "\\x1b[2J\\nna\u00efve\\udcff"),
        ("engine_restarted", {"reason": "killed"}, "killed"),
    ],
)
def test_people_get_one_plain_line(events, capfd, event, fields, shown):
    events.emit(event, 7, **fields)
    out, err = capfd.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("concordia: process 7: ")
    assert shown in line
    assert not out


def test_routine_events_and_quiet_runs_reach_only_the_file(events, path, capfd):
    events.emit("protected", 7)
    events.emit("gap", 7, reason="loading")
    events.emit("checkpoint", 7, number=1)
    with closing(Events(Settings(events=path, quiet=True))) as quiet:
        quiet.emit("unprotected", 7, reason="why")
    assert capfd.readouterr().err == ""
    assert len(read_records(path)) == 4


def test_no_gpu_is_said_once(events, path, capfd):
    events.emit("no_gpu", reason="first")
    events.emit("no_gpu", 7, reason="second")
    assert capfd.readouterr().err.count("no GPU") == len(read_records(path)) == 1


def test_a_path_that_cannot_be_opened_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "unread")
    for bad in (tmp_path, tmp_path / "missing/events", tmp_path / "unread"):
        with pytest.raises(SettingError, match=f"CONCORDIA_EVENTS.*{bad.name}"):
            Events(Settings(events=bad))


def test_a_full_disk_is_mentioned_once(capfd):
    with closing(Events(Settings(events=Path("/dev/full")))) as events:
        events.emit("protected", 7)
        events.emit("protected", 8)
    assert capfd.readouterr().err.count("No space left") == 1


@pytest.mark.parametrize("stderr_state", ["closed", "unread", "broken"])
def test_a_failing_stderr_neither_raises_nor_blocks(stderr_state):
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    script = "import os; from concordia.events import print_message; "
    script += (
        "os.close(2); print_message('x')" if stderr_state == "closed" else "print_message('x')"
    )
    with os.fdopen(reader) as read_end, os.fdopen(writer, "w") as write_end:
        if stderr_state == "broken":
            read_end.close()
        done = subprocess.run([sys.executable, "-c", script], stderr=write_end, timeout=60)
    assert done.returncode == 0


@pytest.mark.parametrize("rotation", ["rename", "rename_and_create", "remove", "truncate"])
def test_events_go_to_the_new_file_after_rotation(events, path, rotation):
    events.emit("protected", 1)
    if rotation.startswith("rename"):
        path.rename(path.with_suffix(".1"))
    if rotation == "remove":
        path.unlink()
    if rotation in ("rename_and_create", "truncate"):
        path.write_text("")
    events.emit("protected", 2)
    assert [record["pid"] for record in read_records(path)] == [2]
