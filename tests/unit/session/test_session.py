"""Named state in host memory, as a program sees it."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from concordia import (
    LogDamaged,
    LogFull,
    LogInUse,
    MissedWrite,
    PagedKV,
    RegionMismatch,
    Session,
    SessionError,
)
from concordia.log import PAGE, Entry, StateDirectory, manifest
from concordia.log.directory import LOG_NAME
from concordia.session.region_group import RegionGroup
from concordia.settings import SettingError
from tools.fuzz import log as session_faults
from tools.fuzz import session as session_model

MIB = 1 << 20


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def save_arrays(directory, meta=None, **arrays):
    with Session(directory) as session:
        for name, array in arrays.items():
            session.register(name, array)
        session.checkpoint(meta)


def restore_arrays(directory, **arrays):
    with Session(directory) as session:
        for name, array in arrays.items():
            session.register(name, array)
        return session.restore()


def test_every_handler_matches_the_reference_model(tmp_path):
    assert session_model.run_random_program(tmp_path, [None], seed=1) == 8


def test_killed_writers_leave_at_least_their_acknowledged_checkpoints(tmp_path):
    code = f"from tools.fuzz.log import *; print(kill_writers(Path({str(tmp_path)!r}), 12))"
    assert "'whole restores': 12" in run_python(code)


def test_truncations_and_bit_flips_never_restore_wrong_data(tmp_path):
    assert set(session_faults.corrupt_log(tmp_path, stride=499)) == {
        f"{kind} {end}" for kind in ("cuts", "flips") for end in ("harmless", "refused")
    }


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float64", "complex64"])
def test_libraries_agree_on_dtypes(tmp_path, dtype):
    source = np.arange(30).astype(dtype).reshape(2, 3, 5)
    save_arrays(tmp_path, x=source)
    for wrap in (torch.from_numpy, OnlyDLPack):
        assert restore_arrays(tmp_path, x=wrap(target := np.zeros_like(source))) == {}
        assert np.array_equal(target, source)


def test_unusual_arrays_round_trip(tmp_path):
    def create_arrays(value):
        return {
            "bf16": torch.nn.Parameter(torch.full((3, 7), value, dtype=torch.bfloat16)),
            "fp8": torch.full((9,), value).to(torch.float8_e4m3fn),
            "scalar": torch.tensor(value),
            "empty": np.zeros((0, 4)),
            "record \n\u00e9": np.full(5, value, [("a", ">i2"), ("b", "f8")]),
        }

    save_arrays(tmp_path, {"nested": [1, {"big": 2**80}], "none": None}, **create_arrays(2.0))
    restored = create_arrays(0.0)
    assert restore_arrays(tmp_path, **restored) == {"nested": [1, {"big": 2**80}], "none": None}
    assert [each.tolist() for each in restored.values()] == [
        a.tolist() for a in create_arrays(2.0).values()
    ]


@pytest.mark.parametrize(
    ("array", "handler", "cause"),
    [
        ([1, 2], "dense", "not an array"),
        (np.zeros((4, 4)).T, "dense", "not contiguous"),
        (torch.zeros(8)[::2], "dense", "not contiguous"),
        (OnlyDLPack(np.zeros((4, 4))[:, :2]), "dense", "not contiguous"),
        (np.frombuffer(bytes(8)), "dense", "read-only"),
        (OnlyDLPack(np.frombuffer(bytes(8))), "dense", "cannot be shared"),
        (np.array([None]), "dense", "holds pointers"),
        (np.ma.array([1, 2], mask=[0, 1]), "dense", "mask would be lost"),
        (torch.zeros(2, device="meta"), "dense", "meta device"),
        (torch.zeros(2).to_sparse(), "dense", "sparse"),
        (np.zeros(4), "delta", "not one of fingerprint"),
        (np.zeros((4, 2)), PagedKV(np.zeros(3, bool)), "4 blocks but 3 dirty flags"),
        (np.zeros((4, 2)), PagedKV(np.zeros(4)), "must be bool"),
        (np.zeros((4, 2)), PagedKV(np.zeros(4, bool), np.zeros(4)), "int32 or int64"),
        (np.zeros((4, 2)), PagedKV(np.zeros(4, bool), axis=2), "no axis 2"),
    ],
)
def test_invalid_region_is_rejected_by_name(tmp_path, array, handler, cause):
    with Session(tmp_path) as session, pytest.raises((TypeError, ValueError), match=cause) as error:
        session.register("kv", array, handler)
    assert "'kv'" in str(error.value)


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({}, "'b' is saved but not registered"),
        ({"b": np.zeros(6), "c": np.zeros(1)}, "'c' is registered but not saved"),
        ({"b": np.zeros((2, 3))}, r"'b' has shape \(2, 3\) but was saved as \(6,\)"),
        ({"b": np.zeros(6, "i8")}, "'b' has dtype 'int64' but was saved as 'float64'"),
    ],
)
def test_mismatch_names_its_cause_and_changes_nothing(tmp_path, others, cause):
    save_arrays(tmp_path, a=np.ones(4), b=np.ones(6))
    before, a = (tmp_path / LOG_NAME).read_bytes(), np.zeros(4)
    with pytest.raises(RegionMismatch, match=cause):
        restore_arrays(tmp_path, a=a, **others)
    assert not a.any()
    assert (tmp_path / LOG_NAME).read_bytes() == before


def test_same_dtype_and_shape_in_another_number_of_bytes_is_a_mismatch(tmp_path):
    with StateDirectory(tmp_path) as state:
        regions = manifest.encode_regions([Entry("x", "uint8", (8,), 2 * PAGE, 0)])
        state.commit(manifest.encode(regions, "{}"))
    memory = np.ones(2 * PAGE, np.uint8)
    with pytest.raises(RegionMismatch, match="'x' has 8 bytes but was saved with 8192"):
        restore_arrays(tmp_path, x=memory[:8])
    assert memory.all()


def test_damage_in_one_region_leaves_all_arrays_unchanged(tmp_path):
    save_arrays(tmp_path, a=np.ones(4), b=np.frombuffer(bytearray(b"marker"), np.uint8))
    path, a = tmp_path / LOG_NAME, np.zeros(4)
    path.write_bytes(path.read_bytes().replace(b"marker", b"marked"))
    with pytest.raises(LogDamaged, match="does not match its fingerprint"):
        restore_arrays(tmp_path, a=a, b=np.zeros(6, np.uint8))
    assert not a.any()


@pytest.mark.parametrize("meta", [[1], {"x": np.zeros(1)}, {"x": [{1: 2}]}])
def test_meta_that_would_not_round_trip_is_rejected(tmp_path, meta):
    with pytest.raises(TypeError, match="meta must"):
        save_arrays(tmp_path, meta)
    assert restore_arrays(tmp_path) is None


def test_earlier_run_is_replaced_only_after_restore_or_reset(tmp_path):
    save_arrays(tmp_path, {"run": 1}, x=np.ones(3))
    with Session(tmp_path) as session:
        assert (session.saved["x"].shape, session.saved_meta) == ((3,), {"run": 1})
        session.register("x", np.ones(3))
        with pytest.raises(SessionError, match=r"restore\(\) first"):
            session.checkpoint()
        session.reset()
        assert session.restore() is None
        assert session.checkpoint({"run": 2}).wait().dirty == {"x": PAGE}
    assert restore_arrays(tmp_path, x=(x := np.zeros(3))) == {"run": 2}
    assert x.all()


def test_regions_can_be_added_removed_and_replaced(tmp_path):
    with Session(tmp_path) as session:
        session.register("gone", np.ones(PAGE))
        session.register("kept", np.ones(PAGE))
        session.checkpoint()
        session.unregister("gone")
        session.unregister("kept")
        session.register("kept", kept := np.ones(PAGE))
        kept[0] = 5
        assert session.checkpoint().wait().dirty == {"kept": PAGE}
        session.register("new", np.zeros(PAGE))  # in the pages that "gone" had
        assert session.checkpoint().wait().dirty == {}
    restored = {"kept": np.zeros(PAGE), "new": np.ones(PAGE)}
    restore_arrays(tmp_path, **restored)
    assert np.array_equal(restored["kept"], kept)
    assert not restored["new"].any()


def test_checkpoint_is_a_snapshot_and_restore_rolls_back(tmp_path):
    x, dirty = np.ones((8, PAGE)), np.zeros(8, bool)
    with Session(tmp_path) as session:
        session.register("x", x, PagedKV(dirty))
        session.register("y", y := np.ones(9), "shadow")
        session.checkpoint()
        x[:], y[:] = 2, 2
        session.restore()
        assert (x == 1).all() and (y == 1).all()
        y[:] = 2
        assert session.checkpoint().wait().dirty == {"y": PAGE}


@pytest.mark.parametrize("change", [torch.clone, torch.t, torch.flatten])
def test_tensor_with_new_storage_or_layout_is_an_error_and_not_a_checkpoint(tmp_path, change):
    with Session(tmp_path) as session:
        session.register("w", weight := torch.nn.Parameter(torch.ones(4, 4)))
        weight.data = change(weight.data)
        with pytest.raises(SessionError, match="'w' has new storage or a new layout"):
            session.checkpoint()


@pytest.mark.parametrize("call", [Session.checkpoint, Session.restore, Session.close])
def test_signal_handler_cannot_reenter_the_session(tmp_path, monkeypatch, call):
    before = signal.signal(signal.SIGUSR1, lambda *_: call(session))
    with Session(tmp_path) as session:
        session.register("x", x := np.ones(4))
        session.checkpoint({"n": 1})
        x[:] = 2
        try:
            with monkeypatch.context() as patch, pytest.raises(SessionError, match="in progress"):
                patch.setattr(
                    RegionGroup, "save_overflow", lambda *_: signal.raise_signal(signal.SIGUSR1)
                )
                session.checkpoint({"n": 2})
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert session.checkpoint({"n": 3}).wait().dirty == {"x": PAGE}


def test_staging_is_a_number_of_bytes(tmp_path):
    with pytest.raises(ValueError, match="staging is '8MiB', not a number"):
        Session(tmp_path, staging="8MiB")
    with Session(tmp_path, staging=8e6) as session:
        session.register("x", np.ones(4))
        assert session.checkpoint().wait().number == 1


@pytest.mark.parametrize("handler", ["immutable", PagedKV(np.zeros(20, bool))])
def test_rolling_audit_finds_a_missed_write_and_keeps_it(tmp_path, handler):
    x = np.zeros((20, MIB), np.uint8)
    with Session(tmp_path) as session:
        session.register("x", x, handler)
        session.checkpoint()
        x[19, 5] = 1
        with pytest.raises(MissedWrite, match=f"'x' changed .* from byte {19 * MIB},"):
            for _ in range(3):
                assert session.checkpoint(audit=False).wait().dirty == {}
        assert x[19, 5] == 1
        assert session.checkpoint().wait().dirty == {"x": PAGE}


@pytest.mark.parametrize("handler", ["immutable", PagedKV(np.zeros(20, bool))])
def test_default_checkpoint_never_commits_without_an_unmarked_write(tmp_path, handler):
    x = np.zeros((20, MIB), np.uint8)
    with Session(tmp_path) as session:
        session.register("x", x, handler)
        session.checkpoint({"n": 1})
        x[19, 5] = 1
        with pytest.raises(MissedWrite):
            session.checkpoint({"n": 2}).wait()
        assert session.saved_meta == {"n": 1}
        session.checkpoint({"n": 3})
    assert restore_arrays(tmp_path, x=(restored := np.zeros_like(x))) == {"n": 3}
    assert np.array_equal(restored, x)


@pytest.mark.parametrize("pages", [900, 2000])  # within the staging buffer, and beyond it
@pytest.mark.parametrize("limit", ["budget", "file system"])
def test_full_log_fails_one_checkpoint_and_loses_no_change(tmp_path, pages, limit):
    x, dirty = np.zeros((pages, PAGE), np.uint8), np.zeros(pages, bool)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Session(
        tmp_path, budget="2MiB" if limit == "budget" else "64MiB", staging=4 * MIB
    ) as session:
        session.register("x", x, PagedKV(dirty))
        x[0] = 1
        session.checkpoint({"n": 1}).wait()
        x[:], dirty[:] = 2, True
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, before[1]))
        try:
            with pytest.raises(LogFull, match=limit):
                session.checkpoint({"n": 2}).wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert (x == 2).all()
        assert session.saved_meta == {"n": 1}
        x[10:] = 0
        session.checkpoint({"n": 3})
    assert restore_arrays(tmp_path, x=(restored := np.ones_like(x))) == {"n": 3}
    assert np.array_equal(restored, x)


def test_unawaited_failure_is_raised_once_by_the_next_call(tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.EIO, "the disk is broken")

    with Session(tmp_path) as session:
        session.register("x", x := np.ones(4))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail_write)
            session.checkpoint({"n": 1})
            with pytest.raises(OSError, match="broken"):
                session.checkpoint({"n": 2})
        session.checkpoint({"n": 3})
    assert restore_arrays(tmp_path, x=x) == {"n": 3}
    with pytest.raises(LogFull), Session(tmp_path, budget="1MiB") as session:
        session.reset()
        session.register("big", np.ones(MIB))
        session.checkpoint()
    assert restore_arrays(tmp_path) is None


def test_wait_can_time_out_and_be_called_again(tmp_path, monkeypatch):
    release_event, commit = threading.Event(), StateDirectory.commit
    monkeypatch.setattr(
        StateDirectory, "commit", lambda *args: release_event.wait() and commit(*args)
    )
    with Session(tmp_path) as session:
        pending = session.checkpoint()
        try:
            with pytest.raises(TimeoutError):
                pending.wait(0)
        finally:
            release_event.set()
        assert pending.wait().number == 1


def test_program_that_never_closes_still_commits_its_last_checkpoint(tmp_path):
    code = f"""if True:
        import concordia, numpy
        session = concordia.Session({str(tmp_path)!r})
        session.register("x", numpy.ones(4 << 20))
        session.checkpoint(dict(n=1))"""
    run_python(code)
    assert restore_arrays(tmp_path, x=(x := np.zeros(4 << 20))) == {"n": 1}
    assert x.all()


def test_checkpoint_commits_and_syncs_when_no_sync_thread_can_start(tmp_path, monkeypatch):
    def start_unless_daemon(thread):
        if thread.daemon:
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start_thread(thread)

    start_thread, synced_commits = threading.Thread.start, []
    monkeypatch.setattr(threading.Thread, "start", start_unless_daemon)
    monkeypatch.setattr("concordia.log.directory.is_in_memory", lambda fd: False)
    monkeypatch.setattr("concordia.log.Log.sync", lambda log: synced_commits.append(log.committed))
    with Session(tmp_path) as session:
        session.checkpoint({"n": 1}).wait()
        assert synced_commits == [1]
    assert restore_arrays(tmp_path) == {"n": 1}


@pytest.mark.parametrize(("budget", "exit_status"), [("1MiB", 1), ("64MiB", 0)])
def test_multiprocessing_child_exit_status_reports_last_checkpoint(tmp_path, budget, exit_status):
    code = f"""if True:
        import concordia, multiprocessing, numpy
        def save():
            session = concordia.Session({str(tmp_path)!r}, budget={budget!r})
            session.register("x", numpy.ones(1 << 20))
            session.checkpoint()
        child = multiprocessing.get_context("fork").Process(target=save)
        child.start()
        child.join()
        print(child.exitcode)"""
    assert int(run_python(code)) == exit_status


@pytest.mark.parametrize(
    ("last_statement", "report_count"),
    [
        ("", 1),
        ("while not last.done(): pass", 1),
        ("del session, last", 1),
        ("with suppress(LogFull): last.wait()", 0),
    ],
)
def test_unraised_failure_is_reported_at_exit(tmp_path, last_statement, report_count):
    code = f"""if True:
        import atexit
        atexit.register(print, "cleanup ran")
        from contextlib import suppress
        from concordia import LogFull, Session
        import numpy
        session = Session({str(tmp_path)!r}, budget="1MiB")
        session.register("x", numpy.ones(1 << 20))
        last = session.checkpoint()
        {last_statement}"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (
        result.stderr.count("the last checkpoint was not saved: the log's budget") == report_count
    )
    assert (result.returncode, result.stdout) == (report_count, "cleanup ran\n")


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: (path / LOG_NAME).unlink()])
def test_checkpoint_recreates_a_removed_log(tmp_path, remove):
    with Session(tmp_path) as session:
        session.register("x", np.arange(5000), "immutable")
        session.checkpoint({"n": 1}).wait()
        remove(tmp_path)
        with pytest.warns(RuntimeWarning, match="was removed") as caught:
            session.checkpoint({"n": 2}).wait()
    assert caught[0].filename == __file__
    assert restore_arrays(tmp_path, x=(restored := np.zeros(5000, int))) == {"n": 2}
    assert np.array_equal(restored, np.arange(5000))


def test_checkpoint_does_not_overwrite_the_log_that_replaced_its_own(tmp_path):
    with Session(tmp_path) as session:
        shutil.rmtree(tmp_path)
        save_arrays(tmp_path, {"run": 2})
        with pytest.raises(SessionError, match="another run has replaced the log"):
            session.checkpoint({"run": 1})
    assert restore_arrays(tmp_path) == {"run": 2}


@pytest.mark.parametrize("budget", [None, "64GiB"])
def test_sessions_work_under_an_address_space_limit(tmp_path, budget):
    code = f"""if True:
        import os, resource
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # threads take address space
        resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
        import concordia, numpy
        sessions = [concordia.Session(f"{tmp_path}/{{name}}", budget={budget!r}) for name in "abc"]
        for session in sessions:
            session.register("x", x := numpy.zeros(1 << 20))
            session.restore()
            x += 1
            session.checkpoint().wait()
            print(x.sum() / len(x))"""
    outputs = [run_python(code) for _ in range(2)]
    assert outputs == ["1.0\n" * 3, "2.0\n" * 3]


def test_settings_give_the_directory_and_a_second_writer_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("CONCORDIA_STATE_DIR", raising=False)
    with pytest.raises(SessionError, match="CONCORDIA_STATE_DIR"):
        Session()
    monkeypatch.setenv("CONCORDIA_STATE_DIR", f' "{tmp_path}/a b"\r')
    with pytest.raises(SettingError, match=r"^fsync='often': expected always, everysec or no"):
        Session(fsync="often")
    with pytest.raises(SettingError, match=r"^budget='lots'"):
        Session(budget="lots")
    with Session() as session, pytest.raises(LogInUse, match=f"process {os.getpid()}"):
        Session(tmp_path / "a b")
    with pytest.raises(SessionError, match="closed"):
        session.checkpoint()


def test_importing_the_launcher_does_not_import_numpy():
    code = "import sys, concordia.commands.run; sys.exit('numpy' in sys.modules)"
    run_python(code)
