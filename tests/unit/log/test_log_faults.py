"""The log after a killed writer, a truncation, a flipped bit and a full file system."""

import os
import random
import signal
import struct
import subprocess
import sys
import time

import pytest

from concordia.log import PAGE, Log, LogDamaged, LogTooNew
from concordia.syscalls import create_memfd
from tests.conftest import ROOT
from tests.support.logs import (
    BUDGET,
    KIB,
    append_pages,
    assert_consistent,
    commit_next,
    compact_fully,
    fill_small_tmpfs,
    has_version,
    read_file,
    write_file,
    write_forever,
)


def create_command(function, *arguments):
    """Returns the command that calls a function of tests/support/logs.py in a new process."""
    code = f"from tests.support.logs import *; {function.__name__}(*{arguments!r})"
    return [sys.executable, "-c", code]


def test_killed_writer_leaves_at_least_its_acknowledged_commit(fd):
    rng = random.Random(0)
    for _ in range(6):
        command = create_command(write_forever, fd)
        with subprocess.Popen(command, cwd=ROOT, pass_fds=[fd], stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        assert writer.returncode == -signal.SIGKILL
        log = Log(fd, BUDGET)
        assert log.committed in (acknowledged, acknowledged + 1)
        assert_consistent(log)
        log.close()


def test_torn_root_write_leaves_a_consistent_commit(fd, monkeypatch):
    log = Log(fd, BUDGET)
    for _ in range(20):
        commit_next(log)
        compact_fully(log)
    copy, pwrite, torn_offsets = create_memfd("copy"), os.pwrite, []

    def check_then_write(target, data, offset):
        if target == fd:
            write_file(copy, read_file(fd))
            pwrite(copy, data[: len(data) // 2 + 20], offset)
            reopened = Log(copy, BUDGET)
            assert reopened.committed in (log.committed, log.committed + 1)
            assert_consistent(reopened)
            reopened.close()
            torn_offsets.append(offset)
        return pwrite(target, data, offset)

    monkeypatch.setattr(os, "pwrite", check_then_write)
    for _ in range(10):
        commit_next(log)
        compact_fully(log)
    os.close(copy)
    assert len(torn_offsets) > 2 * 10  # compaction's roots were torn too


SMALL_BUDGET = 160 * KIB


@pytest.fixture
def image(fd):
    """A small log with two commits, records that span segments, and an unfinished transaction."""
    log = Log(fd, SMALL_BUDGET)
    append_pages(log, [5, 900], 1)
    log.commit(1, bytes(17_000))
    append_pages(log, [5], 2)
    log.discard(800, 200)
    log.commit(2, b"two")
    append_pages(log, [5, 6], 3)
    log.close()
    return read_file(fd)


def get_open_error(fd):
    """Returns None if the log has the last commit of `image`, and otherwise the error message."""
    try:
        log = Log(fd, SMALL_BUDGET)
        log.verify()
    except LogDamaged as error:
        return str(error)
    assert (log.committed, log.meta) == (2, b"two")
    assert has_version(log, [5, 6, 900], [2, 0, 0])
    log.close()
    return None


def test_truncation_at_any_offset_gives_the_last_commit_or_an_error(fd, image):
    committed_bytes = image.rindex(b"two") + len(b"two") + 8
    for size in (len(image) - 1, committed_bytes + PAGE, committed_bytes):
        write_file(fd, image[:size])
        assert get_open_error(fd) is None
    for size in range(committed_bytes - 1, 0, -1):
        # Every offset in the header and the records; a sample in payloads and filler.
        if size % 61 and not (
            size < 128 or 0 <= size - 16 * KIB < 256 or size > committed_bytes - 256
        ):
            continue
        os.ftruncate(fd, size)
        assert f"ends at byte {size}" in get_open_error(fd)
        assert read_file(fd) == image[:size]


def test_flipped_bit_is_harmless_or_an_error_that_names_its_offset(fd, image):
    rng = random.Random(0)
    end = image.rindex(b"two") + len(b"two") + 8
    roots = [*range(120), *range(2048, 2048 + 120, 7)]
    records = [*range(16 * KIB, 16 * KIB + 128), *range(32 * KIB - 16, 32 * KIB)]
    records += range(end - 160, end)
    live_page = range(32 * KIB + 2 * PAGE, 32 * KIB + 3 * PAGE, 199)
    for offset in [*roots, *records, *live_page, *rng.sample(range(len(image)), 100)]:
        write_file(fd, image)
        os.pwrite(fd, bytes([image[offset] ^ 1 << rng.randrange(8)]), offset)
        error = get_open_error(fd)
        if offset in roots:
            assert error is None
        elif offset in live_page:
            assert error.startswith(f"page 5, at byte {live_page.start} ")
        elif offset in records:
            assert "at byte" in error


def test_records_past_the_root_are_a_torn_tail(fd, image):
    log = Log(fd, SMALL_BUDGET)
    append_pages(log, [6], 3)
    log.commit(3)
    log.close()
    os.pwrite(fd, image[:PAGE], 0)
    assert get_open_error(fd) is None


def test_newer_version_is_rejected(fd, image):
    for offset in (8, 2048 + 8):
        os.pwrite(fd, struct.pack("<Q", 2), offset)
    before = read_file(fd)
    with pytest.raises(LogTooNew, match="format 2, newer than format 1"):
        Log(fd, SMALL_BUDGET)
    assert read_file(fd) == before


def test_non_log_file_is_rejected_and_unchanged(fd):
    write_file(fd, b"notes\n" * 1000)
    with pytest.raises(LogDamaged, match="not a Concordia log"):
        Log(fd, SMALL_BUDGET)
    assert read_file(fd) == b"notes\n" * 1000


def test_full_file_system_is_an_error_and_loses_nothing(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not available")
    subprocess.run(
        [*unshare, *create_command(fill_small_tmpfs, str(tmp_path))], cwd=ROOT, check=True
    )
