"""The log against a dictionary, and its bounds on space."""

import os

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from concordia.log import PAGE, PAGE_LIMIT, Log, LogFull
from concordia.syscalls import create_memfd
from tests.support.logs import (
    KIB,
    MIB,
    append_pages,
    compact_fully,
    compute_fingerprints,
    create_payload,
    has_version,
    read_pages,
)
from tests.support.toolkit import seeded

RUNS = [(0, 20), (500, 24), (PAGE_LIMIT - 16, 16)]
ALL_PAGES = [page for first, count in RUNS for page in range(first, first + count)]
page_lists = st.lists(st.sampled_from(ALL_PAGES), unique=True, max_size=30)


class LogModel(RuleBasedStateMachine):
    @initialize(budget=st.sampled_from([256 * KIB, 400 * KIB, 4 * MIB]))
    def create(self, budget):
        self.fd, self.budget = create_memfd("log"), budget
        self.log = Log(self.fd, budget)
        self.committed, self.pending = {}, {}
        self.version, self.last_commit = 0, (0, b"")

    def teardown(self):
        if hasattr(self, "log"):
            self.log.verify()
            self.log.close()
            os.close(self.fd)

    @rule(pages=page_lists, commit=st.booleans())
    def append(self, pages, commit):
        self.version += 1
        try:
            append_pages(self.log, pages, self.version)
        except LogFull:
            assert self.budget < MIB
            return
        self.pending.update(dict.fromkeys(pages, self.version))
        if commit:
            self.commit(0)

    @rule(pages=page_lists)
    def append_zeros(self, pages):
        self.log.append_zeros(np.array(pages, np.uint64))
        self.pending = {page: v for page, v in self.pending.items() if page not in pages}

    @rule(bounds=st.tuples(*[st.sampled_from([*ALL_PAGES, PAGE_LIMIT])] * 2).map(sorted))
    def discard(self, bounds):
        self.log.discard(bounds[0], bounds[1] - bounds[0])
        self.pending = {page: v for page, v in self.pending.items() if page not in range(*bounds)}

    @rule(meta_bytes=st.sampled_from([0, 3, 9000, 40_000]))
    def commit(self, meta_bytes):
        number = self.last_commit[0] + 1
        meta = bytes([number]) * meta_bytes
        try:
            self.log.commit(number, meta)
        except LogFull:
            assert self.budget < MIB
            return
        self.committed, self.last_commit = dict(self.pending), (number, meta)

    @rule(page_count=st.integers(1, 60), has_limit=st.booleans())
    def reserve_space(self, page_count, has_limit):
        self.log.set_limit(self.budget // 2 if has_limit else None)
        had_space = self.log.has_free_space(page_count)
        try:
            self.log.reserve_space(page_count)
        except LogFull:
            assert not had_space
        else:
            assert self.log.has_free_space(page_count)
            assert self.log.live + page_count * PAGE < self.budget // (2 if has_limit else 1)
        self.log.set_limit(None)

    @rule()
    def abort(self):
        self.log.abort()
        self.pending = dict(self.committed)

    @rule(steps=st.integers(1, 5))
    def compact(self, steps):
        for _ in range(steps):
            self.log.compact()

    @rule()
    def reopen(self):
        self.log.close()
        self.log = Log(self.fd, self.budget)
        self.pending = dict(self.committed)

    @invariant()
    def check_last_commit(self):
        log = self.log
        expected = create_payload(ALL_PAGES, [self.committed.get(page, 0) for page in ALL_PAGES])
        assert np.array_equal(read_pages(log, ALL_PAGES), expected)
        fingerprints = np.concatenate([log.get_fingerprints(*run) for run in RUNS])
        assert np.array_equal(fingerprints, compute_fingerprints(expected, log.seed))
        assert (log.committed, log.meta) == self.last_commit
        assert log.live == len(self.committed) * PAGE
        assert os.fstat(self.fd).st_blocks * 512 <= log.size <= self.budget


TestModel = LogModel.TestCase
TestModel.settings = seeded(max_examples=40, stateful_step_count=50)


def test_large_unordered_commit_survives_reopening(fd):
    pages = np.random.default_rng(0).permutation(50_000)[:40_000] + 12_345
    log = Log(fd, 1 << 30)
    append_pages(log, pages, 1)
    log.commit(7, b"meta")
    log.close()
    reopened = Log(fd, 1 << 30)
    assert (reopened.committed, reopened.meta, reopened.seed) == (7, b"meta", log.seed)
    assert has_version(reopened, pages, 1)
    assert has_version(reopened, range(2048), 0)
    assert np.array_equal(reopened.get_fingerprints(0, 1)[0], reopened.zero_fingerprint)
    reopened.verify()


def test_base_that_is_interrupted_by_commits_and_reopening_loses_nothing(fd):
    rng = np.random.default_rng(1)
    pages = np.arange(400) * 70_001  # so far apart that a base takes seven steps
    versions = np.ones(len(pages), np.uint64)
    log = Log(fd, 4 * MIB)
    append_pages(log, pages, 1)
    for number in range(2, 150):
        written, zeroed = rng.choice(len(pages), (2, 6), replace=False)
        append_pages(log, pages[written], number)
        log.append_zeros(pages[zeroed[:1]].astype(np.uint64))
        log.commit(number, bytes(20_000))
        versions[written], versions[zeroed[:1]] = number, 0
        log.compact()
        log.compact()
        if number % 5 == 0:
            log.close()
            log = Log(fd, 4 * MIB)
            assert log.committed == number
            assert has_version(log, pages, versions)


def test_compaction_bounds_the_size_and_leaves_long_lived_pages_in_place(fd):
    rng = np.random.default_rng(2)
    budget, segment = 32 * MIB, 512 * KIB
    log = Log(fd, budget)
    weights = range(10_000, 11_024)
    append_pages(log, weights, 1)
    log.commit(1)
    before = os.pread(fd, os.fstat(fd).st_size, 0)
    start = before.find(create_payload(weights, 1).tobytes())
    assert start > 0
    for number in range(2, 200):
        append_pages(log, rng.choice(1500, 100, replace=False), number)
        log.commit(number)
        compact_fully(log)
        assert os.fstat(fd).st_blocks * 512 <= log.size <= 2 * log.live + 12 * segment
    assert os.pread(fd, len(weights) * PAGE, start) == create_payload(weights, 1).tobytes()
    log.verify()

    log.discard(0, PAGE_LIMIT)
    log.commit(200)
    compact_fully(log)
    assert log.live == 0
    assert os.fstat(fd).st_blocks * 512 <= log.size <= 12 * segment


def test_many_tiny_commits_stay_within_the_budget(fd):
    log = Log(fd, 256 * KIB)
    for number in range(1, 8000):
        log.commit(number, b"x" * 50)
    assert log.size <= 256 * KIB
    log.close()
    assert Log(fd, 256 * KIB).committed == 7999


def test_append_compacts_to_stay_within_the_budget(fd):
    rng = np.random.default_rng(3)
    log = Log(fd, 2 * MIB)
    versions = np.ones(380, np.uint64)  # three quarters of the budget
    append_pages(log, range(380), 1)
    log.commit(1)
    for number in range(2, 150):
        pages = rng.choice(380, 20, replace=False)
        append_pages(log, pages[:10], number)
        append_pages(log, pages[10:], number)
        log.commit(number)
        versions[pages] = number
        assert log.size <= 2 * MIB
    assert has_version(log, range(380), versions)


def test_full_log_keeps_its_commit_and_can_be_emptied(fd):
    log = Log(fd, MIB)
    with pytest.raises(LogFull, match=f"budget of {MIB} bytes"):
        for page in range(256):
            append_pages(log, [page], 1)
            log.commit(page + 1)
    log.abort()
    assert log.committed == page > 200
    assert has_version(log, range(page), 1)
    log.discard(0, 100)
    log.commit(1000)
    append_pages(log, range(90), 2)
    log.commit(1001)
    assert has_version(log, range(90), 2)


def test_budget_can_change_between_openings(fd):
    log = Log(fd, MIB)
    append_pages(log, range(200), 1)
    log.commit(1)
    log.close()
    log = Log(fd, 64 * KIB)
    assert has_version(log, range(200), 1)
    with pytest.raises(LogFull):
        append_pages(log, [0], 2)
    log.close()
    log = Log(fd, 4 * MIB)
    append_pages(log, range(600), 2)
    log.commit(2)
    assert has_version(log, range(600), 2)


@pytest.mark.parametrize(
    ("pages", "fingerprints", "size", "message"),
    [
        ([3, 4, 3], 3, 3 * PAGE, "page 3 is given twice"),
        ([PAGE_LIMIT], 1, PAGE, "not within"),
        ([3, 4], 1, 2 * PAGE, "fingerprints of shape"),
        ([3, 4], 2, PAGE, "the buffer has 4096"),
    ],
)
def test_invalid_append_is_rejected_and_changes_nothing(fd, pages, fingerprints, size, message):
    log = Log(fd, MIB)
    append_pages(log, [3], 1)
    with pytest.raises(ValueError, match=message):
        log.append(np.array(pages, np.uint64), np.zeros((fingerprints, 2), np.uint64), bytes(size))
    log.commit(1)
    assert has_version(log, [3, 4], [1, 0])
