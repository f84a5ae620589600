"""The archive of KV records, and the transfer that reads them ahead."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from concordia.record_cache import archive as archive_module
from concordia.record_cache.archive import MAX_PENDING, NO_PARENT, Archive, compute_digest
from concordia.record_cache.record_transfer import RecordTransfer
from tests.support.stores import flip_bit_in_logs


def test_archive_evicts_the_oldest_to_stay_in_budget(tmp_path):
    size, budget, lost_keys = 100_000, 2 << 20, []
    for numbers in (range(60), range(60, 65)):
        archive = Archive(tmp_path, {}, size, budget, on_loss=lost_keys.append)
        for number in numbers:
            archive.put(compute_digest(number), np.full(size, number, np.uint8))
        kept_numbers = [number for number in range(65) if compute_digest(number) in archive]
        assert len(kept_numbers) >= 15
        assert lost_keys + archive.keys() == [
            compute_digest(number) for number in range(numbers.stop)
        ]
        assert kept_numbers == list(range(kept_numbers[0], numbers.stop))
        assert all((archive.get(compute_digest(number)) == number).all() for number in kept_numbers)
        archive.close()
        assert (archive.path / "concordia.log").stat().st_blocks * 512 <= budget


def put_prefix(archive, name, chunk_count):
    keys = [compute_digest([name, index]) for index in range(chunk_count)]
    for parent, key in zip([NO_PARENT, *keys], keys, strict=False):
        archive.put(key, np.ones(archive.size, np.uint8), parent=parent)
    return keys


@pytest.mark.parametrize("is_reopened", [False, True])
def test_eviction_shortens_a_prefix_from_its_end(tmp_path, is_reopened):
    archive = Archive(tmp_path, {}, 100_000, 2 << 20)
    old_keys = put_prefix(archive, "old", 12)
    if is_reopened:
        archive.close()
        archive = Archive(tmp_path, {}, 100_000, 2 << 20)
    new_keys = put_prefix(archive, "new", 12)
    kept_keys = archive.keys()
    archive.close()
    assert 12 < len(kept_keys) < 24
    assert kept_keys == old_keys[: len(kept_keys) - 12] + new_keys


def test_prefix_longer_than_the_budget_keeps_its_start(tmp_path):
    lost_keys = []
    archive = Archive(tmp_path, {}, 100_000, 2 << 20, on_loss=lost_keys.append)
    keys = put_prefix(archive, "long", 40)
    kept_keys = archive.keys()
    archive.close()
    assert 15 <= len(kept_keys) < 40
    assert kept_keys + lost_keys == keys


def fill_archive(state_dir, model, rank=0, budget=2 << 20, chunk_count=12):
    archive = Archive(state_dir, {"model": model, "rank": rank}, 100_000, budget)
    keys = put_prefix(archive, "prefix", chunk_count)
    assert archive.keys() == keys
    archive.close()
    return archive.path


def set_free_bytes(monkeypatch, get_free_bytes):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=get_free_bytes())
    )


def test_unused_log_is_named_and_kept_whatever_the_new_budget(tmp_path):
    other_rank = fill_archive(tmp_path, "large", rank=1)
    large = fill_archive(tmp_path, "large", budget=32 << 20, chunk_count=60)
    with pytest.warns(RuntimeWarning, match=f"{large.name}' is not used, .* differs in model$"):
        small = fill_archive(tmp_path, "small")
    assert set(tmp_path.iterdir()) == {other_rank, large, small}


@pytest.mark.filterwarnings("ignore:.*is not used")
@pytest.mark.parametrize("is_full_at_open", [True, False])
def test_full_file_system_removes_only_the_oldest_unused_log(
    tmp_path, monkeypatch, is_full_at_open
):
    other_rank = fill_archive(tmp_path, "a", rank=1)
    oldest, newer = fill_archive(tmp_path, "a"), fill_archive(tmp_path, "b")
    if not is_full_at_open:
        fill_archive(tmp_path, "c", chunk_count=0)
    set_free_bytes(monkeypatch, lambda: 0 if oldest.exists() else 1 << 30)
    with pytest.warns(RuntimeWarning, match=f"{oldest.name}' is removed"):
        newest = fill_archive(tmp_path, "c")
    assert set(tmp_path.iterdir()) == {other_rank, newer, newest}


@pytest.mark.filterwarnings("ignore:.*is not used")
def test_unused_log_on_tmpfs_is_removed_before_memory_runs_out(tmp_path, monkeypatch):
    unused = fill_archive(tmp_path, "a")
    monkeypatch.setattr(archive_module, "is_in_memory", lambda fd: True)
    monkeypatch.setattr(archive_module, "get_available_memory", lambda: 512 << 20)
    with pytest.warns(RuntimeWarning, match=f"{unused.name}' is removed"):
        newest = fill_archive(tmp_path, "b")
    assert list(tmp_path.iterdir()) == [newest]


def test_log_of_a_newer_format_is_never_removed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive_module, "FORMAT", archive_module.FORMAT + 1)
        log_path = fill_archive(tmp_path, "a") / "concordia.log"
    contents = log_path.read_bytes()
    set_free_bytes(monkeypatch, lambda: 0)
    with pytest.warns(RuntimeWarning, match=f"{log_path.parent.name}' is not used, .* newer than"):
        fill_archive(tmp_path, "b")
    assert log_path.read_bytes() == contents


@pytest.mark.timeout(60)
def test_put_after_close_raises_every_time(tmp_path):
    archive = Archive(tmp_path, {}, 10)
    archive.close()
    for _ in range(MAX_PENDING + 1):
        with pytest.raises(RuntimeError, match="after shutdown"):
            archive.put(compute_digest(0), np.ones(10, np.uint8))


def test_failed_write_warns_and_later_writes_succeed(tmp_path):
    lost_keys = []
    archive, record = Archive(tmp_path, {}, 10, on_loss=lost_keys.append), np.ones(10, np.uint8)
    archive.put(compute_digest(0), record)
    with pytest.warns(RuntimeWarning, match="not protected"):
        archive.put(compute_digest(1), record, lambda: os.close(-1))
        archive.flush()
    archive.put(compute_digest(2), record)
    assert [compute_digest(number) in archive for number in range(3)] == [True, False, True]
    assert lost_keys == [compute_digest(1)]
    archive.close()


@pytest.mark.parametrize(
    ("damage", "cause", "kept_numbers"),
    [
        (lambda file: os.truncate(file, 0), "is recreated", []),
        (lambda file: os.truncate(file, 5000), "is recreated", []),
        (lambda file: flip_bit_in_logs(file.parents[1], b'"slots"'), "is recreated", []),
        (
            lambda file: flip_bit_in_logs(file.parents[1], compute_digest(0)),
            "record is damaged",
            [1],
        ),
    ],
)
def test_damaged_log_opens_with_a_warning_and_works_again(tmp_path, damage, cause, kept_numbers):
    archive, record = Archive(tmp_path, {}, 10), np.ones(10, np.uint8)
    for number in range(2):
        archive.put(compute_digest(number), record)
    archive.close()
    damage(archive.path / "concordia.log")
    with pytest.warns(RuntimeWarning, match=cause):
        archive = Archive(tmp_path, {}, 10)
    archive.put(compute_digest(2), record)
    archive.close()
    archive = Archive(tmp_path, {}, 10)
    assert archive.keys() == [compute_digest(number) for number in [*kept_numbers, 2]]
    assert (archive.get(compute_digest(2)) == record).all()
    archive.close()


def test_record_transfer_reads_further_ahead_as_it_delivers(tmp_path, monkeypatch):
    archive, numbers = Archive(tmp_path, {}, 5000), range(12)
    for number in numbers[:-1]:
        archive.put(compute_digest(number), np.full(5000, number, np.uint8))
    reads, read_into = [], archive.read_into
    monkeypatch.setattr(
        archive, "read_into", lambda *arguments: reads.append(1) or read_into(*arguments)
    )
    transfer = RecordTransfer(archive, torch.device("cpu"))
    read_results = transfer.prefetch((compute_digest(number), 5000) for number in numbers)
    read_ahead_counts = []
    for number in numbers[:-1]:
        read_ahead_counts.append(len(reads) - number)
        assert next(read_results) > 0 and (transfer.get_buffer() == number).all()
    assert list(read_results) == [None]
    assert (read_ahead_counts[0], max(read_ahead_counts)) == (1, MAX_PENDING)
    archive.close()
