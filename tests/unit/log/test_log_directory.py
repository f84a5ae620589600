"""The state directory: its files, its lock, its syncs, and power loss."""

import errno
import os
import random
import stat
import subprocess
import sys
import threading
import tracemalloc
import warnings

import pytest

from concordia.log import (
    PAGE,
    Log,
    LogDamaged,
    LogError,
    LogFull,
    LogInUse,
    LogTooNew,
    StateDirectory,
    View,
    directory,
    view,
)
from concordia.log.directory import LOCK_NAME, LOG_NAME
from concordia.syscalls import create_memfd
from tests.support.logs import (
    BUDGET,
    MIB,
    append_pages,
    assert_consistent,
    commit_next,
    compact_fully,
    has_version,
    read_file,
    write_file,
)


def test_files_are_owner_only_and_grow_on_demand(tmp_path):
    umask = os.umask(0)
    try:
        with StateDirectory(tmp_path / "state", budget=1 << 36) as state:
            append_pages(state.get_writer(), [1], 1)
            state.commit(b"")
    finally:
        os.umask(umask)
    assert stat.S_IMODE(state.path.stat().st_mode) == 0o700
    assert [stat.S_IMODE(each.stat().st_mode) for each in state.path.iterdir()] == [0o600] * 2
    assert (state.path / LOG_NAME).stat().st_size <= 12 * MIB


def test_exhausted_default_budget_names_the_file_system(tmp_path, monkeypatch):
    full = os.statvfs_result((PAGE, PAGE, 1000, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "fstatvfs", lambda fd: full)
    with StateDirectory(tmp_path) as state, pytest.raises(LogFull, match="file system is too full"):
        append_pages(state.get_writer(), range(5000), 1)


def test_symlink_as_the_log_is_not_followed(tmp_path):
    (tmp_path / "other").write_text("kept")
    (tmp_path / LOG_NAME).symlink_to("other")
    with pytest.raises(OSError, match="symbolic links"):
        StateDirectory(tmp_path)
    assert (tmp_path / "other").read_text() == "kept"


def test_readers_share_the_lock_create_nothing_and_block_a_writer(tmp_path):
    with pytest.raises(LogError, match="no named state"):
        StateDirectory(tmp_path, write=False)
    assert not list(tmp_path.iterdir())
    with StateDirectory(tmp_path), pytest.raises(LogInUse):
        StateDirectory(tmp_path, write=False)
    writer = threading.Thread(target=lambda: StateDirectory(tmp_path).close())
    with StateDirectory(tmp_path, write=False), StateDirectory(tmp_path, write=False):
        writer.start()
        writer.join(0.1)
        assert writer.is_alive()
    writer.join()


def test_failed_compaction_blocks_writes_until_rewind(tmp_path, monkeypatch):
    def fail_compaction(log):
        raise OSError(errno.EIO, "the disk is broken")

    with StateDirectory(tmp_path) as state:
        monkeypatch.setattr(Log, "compact", fail_compaction)
        assert not state.compact()
        with pytest.raises(OSError, match="broken"):
            state.get_writer()
        state.rewind()
        state.commit(b"")
        assert state.log.committed == 1


def test_lock_holds_after_its_file_is_removed(tmp_path):
    with StateDirectory(tmp_path):
        (tmp_path / LOCK_NAME).unlink()
        for write in (False, True):
            with pytest.raises(LogInUse, match="another process"):
                StateDirectory(tmp_path, write=write)
    StateDirectory(tmp_path).close()


def test_commit_costs_no_more_after_the_budget_has_grown(tmp_path):
    StateDirectory(tmp_path, budget=MIB).close()  # which fixes the smallest segments
    with StateDirectory(tmp_path, budget=1 << 36) as state:
        log = state.get_writer()
        tracemalloc.start()
        try:
            append_pages(log, range(9), 1)
            state.commit(b"")
            compact_fully(log)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < MIB
        assert has_version(log, range(9), 1)


def test_forked_child_does_not_hold_a_dead_writers_lock(tmp_path):
    code = f"""if True:
        import os, pathlib, concordia.log
        state = concordia.log.StateDirectory(pathlib.Path({str(tmp_path)!r}))
        if not os.fork():
            os.write(1, b"forked\\n")
            os.read(0, 1)
        os._exit(0)"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as parent:
        assert parent.stdout.readline() == b"forked\n"
        parent.wait()
        StateDirectory(tmp_path).close()


@pytest.mark.parametrize(
    ("policy", "at_commit", "at_close"), [("always", 1, 1), ("everysec", 0, 1), ("no", 0, 0)]
)
def test_each_fsync_policy_syncs_at_its_documented_points(
    tmp_path, monkeypatch, policy, at_commit, at_close
):
    monkeypatch.setattr(directory, "is_in_memory", lambda fd: False)
    monkeypatch.setattr(directory, "_SYNC_INTERVAL_SECONDS", 1000)
    synced = [0]
    with StateDirectory(tmp_path, fsync=policy) as state:
        log = state.get_writer()
        monkeypatch.setattr(os, "fdatasync", lambda fd: synced.append(log.committed))
        state.commit(b"")
        assert synced[-1] == at_commit
    assert synced[-1] == at_close


def test_everysec_syncs_an_idle_log(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "is_in_memory", lambda fd: False)
    monkeypatch.setattr(directory, "_SYNC_INTERVAL_SECONDS", 0.01)
    synced = threading.Event()
    with StateDirectory(tmp_path) as state:
        state.get_writer()
        monkeypatch.setattr(os, "fdatasync", lambda fd: synced.set())
        state.commit(b"")
        assert synced.wait(60)


def test_power_loss_loses_only_unsynced_commits(fd, monkeypatch):
    """Any page written since the last fdatasync may be on the disk in any of its versions."""
    rng, versions, disk = random.Random(0), [], create_memfd("disk")
    synced_commit, fallback_count = 0, 0

    def simulate_power_loss():
        nonlocal fallback_count
        images = [*versions, read_file(fd)]
        pages = (
            rng.choice(images)[offset : offset + PAGE] for offset in range(0, len(images[-1]), PAGE)
        )
        write_file(disk, b"".join(page.ljust(PAGE, b"\0") for page in pages))
        with (
            monkeypatch.context() as patch,
            warnings.catch_warnings(record=True) as caught_warnings,
        ):
            warnings.simplefilter("always")
            patch.setattr(view, "get_boot_id", lambda: 0)
            reopened = Log(disk, BUDGET)
        assert reopened.committed >= synced_commit
        assert_consistent(reopened)
        reopened.close()
        fallback_count += len(caught_warnings)

    def fdatasync(_):
        if versions:
            simulate_power_loss()
        versions[:] = [read_file(fd)]

    monkeypatch.setattr(os, "fdatasync", fdatasync)
    log = Log(fd, BUDGET, durable=True)
    for number in range(1, 50):
        commit_next(log)
        versions.append(read_file(fd))
        compact_fully(log)
        simulate_power_loss()
        if number % 12 == 0:
            log.sync()
            synced_commit = number
    os.close(disk)
    assert fallback_count > 10


def test_damaged_unsynced_commit_is_an_error_without_a_reboot(fd):
    log = Log(fd, MIB, durable=True)
    log.commit(1, b"marker")
    write_file(fd, read_file(fd).replace(b"marker", b"marked"))
    with pytest.raises(LogDamaged, match="checksum"):
        View(fd)


def test_thorough_compaction_shrinks_the_log_to_its_live_pages(fd):
    log = Log(fd, 8 * MIB, durable=True)
    append_pages(log, range(800), 1)
    log.commit(1)
    append_pages(log, range(0, 800, 3), 1)
    log.commit(2)
    while log.compact(thorough=True):
        pass
    assert os.fstat(fd).st_blocks * 512 <= log.live + 3 * MIB // 8 + PAGE
    assert has_version(View(fd), range(800), 1)


@pytest.mark.parametrize(
    ("meta", "error"), [(b'{"format":2}', LogTooNew), (b"\xff", LogDamaged), (b"[]", LogDamaged)]
)
def test_newer_or_invalid_manifest_is_rejected(tmp_path, meta, error):
    with StateDirectory(tmp_path) as state:
        state.commit(meta)
        with pytest.raises(error):
            _ = state.manifest
