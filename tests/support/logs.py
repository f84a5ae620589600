"""Writes and checks log pages whose contents follow from a page number and a version."""

import os
import subprocess

import numpy as np
import pytest
import xxhash

from concordia.log import PAGE, Log, LogFull

KIB, MIB = 1 << 10, 1 << 20
SPARSE_PAGES = np.arange(200) * 4001  # so far apart that a base takes several steps
BUDGET = 2 * MIB


def create_payload(pages, version):
    """Bytes that differ for each page and version. Version 0 is all zeros."""
    version = np.broadcast_to(np.asarray(version, np.uint64), len(pages))
    tags = np.where(version, version << np.uint64(32) | np.asarray(pages, np.uint64), 0)
    return tags[:, None] * np.arange(1, PAGE // 4, 2, dtype=np.uint64)


def compute_fingerprints(rows, seed):
    digests = [xxhash.xxh3_128_intdigest(row, seed) for row in rows]
    return np.array([(digest % 2**64, digest >> 64) for digest in digests], np.uint64).reshape(
        -1, 2
    )


def append_pages(log, pages, version):
    rows = create_payload(pages, version)
    log.append(np.array(pages, np.uint64), compute_fingerprints(rows, log.seed), rows)


def read_pages(log, pages):
    out = np.ones((len(pages), PAGE // 8), np.uint64)
    log.read(np.array(pages, np.uint64), out)
    return out


def has_version(log, pages, version):
    return np.array_equal(read_pages(log, pages), create_payload(pages, version))


def compact_fully(log):
    step_count = 1
    while log.compact():
        step_count += 1
        assert step_count < 10_000
    return step_count


def get_written_indices(number):
    return np.random.default_rng(number).choice(len(SPARSE_PAGES), 24, replace=False)


def commit_next(log):
    """Makes the next commit, whose contents follow from its number alone."""
    number = log.committed + 1
    pages = SPARSE_PAGES[get_written_indices(number)]
    append_pages(log, pages[:12], number)
    append_pages(log, pages[12:22], number)
    log.append_zeros(pages[22:].astype(np.uint64))
    log.commit(number, b"%d" % number * 1000)


def assert_consistent(log):
    versions = np.zeros(len(SPARSE_PAGES), np.uint64)
    for number in range(max(1, log.committed - 300), log.committed + 1):
        indices = get_written_indices(number)
        versions[indices[:22]], versions[indices[22:]] = number, 0
    assert has_version(log, SPARSE_PAGES, versions)
    assert log.meta == (b"%d" % log.committed * 1000 if log.committed else b"")
    log.verify()


def write_forever(fd):
    log = Log(fd, BUDGET)
    while True:
        commit_next(log)
        os.write(1, b"%d\n" % log.committed)
        compact_fully(log)


def read_file(fd):
    return os.pread(fd, os.fstat(fd).st_size, 0)


def write_file(fd, image):
    os.ftruncate(fd, 0)
    os.pwrite(fd, image, 0)


def fill_small_tmpfs(directory):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", directory], check=True)
    log = Log(os.open(f"{directory}/log", os.O_RDWR | os.O_CREAT), 16 * MIB)
    append_pages(log, range(100), 1)
    log.commit(1)
    size = log.size
    with pytest.raises(LogFull, match="No space left"):
        append_pages(log, range(2500), 2)
    log.abort()
    assert log.size == size
    assert has_version(log, range(100), 1)
    append_pages(log, range(100), 3)
    log.commit(2)
    assert has_version(log, range(100), 3)
