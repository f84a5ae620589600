"""Hypothesis strategies for the steps that `programs/script.py` runs.

A script has no races: before a buffer passes from one stream to another, or to the host, the
script orders the two in one of the ways that CUDA offers. So every legal schedule prints the same.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from hypothesis import strategies as st

from tests.fakes import fake_driver

PROGRAM = Path(__file__).parents[1] / "programs" / "script.py"
SMALL_WORDS = (1, 64, 1024, 1500, 20_000)
LARGE_WORDS = (1 << 19, 800_000)
MAX_BUFFERS = 8
SEEDS = st.integers(0, 2**32 - 1)
STYLES = ("params", "extra", "kernel", "ex")
WORK = ("mix", "mix", "mix", "fill", "memset", "copy", "upload", "download")
ACTIONS = (
    *WORK,
    *("alloc", "free", "pinned_upload", "pinned_download", "pinned_relay", "free_pinned"),
    *("create_stream", "destroy_stream", "sync", "sleep", "stall"),
    *("capture", "launch_graph", "thread"),
    *("copy_batch", "signal_word", "capture_transfers", "capture_external_events"),
)


class ScriptWriter:
    """Writes one thread's steps. Each public method is an action, which may emit no step."""

    def __init__(self, draw, streams, buffers):
        self.draw = draw
        self.steps = []
        self.streams = streams  # name: whether it is blocking
        self.buffers = buffers  # name: words
        self.pinned = {}
        self.graphs = {}  # name: the buffers that it uses
        self.last_streams = {}  # by buffer, until the host has synchronized with that stream
        self.thread_buffers = {}  # buffers that the second thread has
        self.name_counter = itertools.count()

    def _choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def _create_name(self, prefix):
        return f"{prefix}{next(self.name_counter)}"

    def _emit(self, *step):
        self.steps.append(list(step))

    def _record(self, stream):
        event = self._choose(["e0", "e1"])  # few, so that they are recorded again while in use
        self._emit("record", stream, event)
        return event

    def _synchronize_stream(self, stream):
        method = self._choose(["sync_stream", "poll_stream", "sync_event", "poll_event"])
        self._emit(method, self._record(stream) if method.endswith("event") else stream)
        self.last_streams = {
            name: last_stream
            for name, last_stream in self.last_streams.items()
            if last_stream != stream
        }

    def _synchronize_buffer(self, name):
        if name in self.last_streams:
            self._synchronize_stream(self.last_streams[name])

    def _order_streams(self, first, second):
        implicit = "legacy" in (first, second) and self.streams[first] and self.streams[second]
        method = self._choose(["implicit"] * 2 * implicit + ["event", "host"])
        if method == "host":
            self._synchronize_stream(first)
        elif method == "event":
            self._emit("wait", second, event := self._record(first))
            if self.draw(st.booleans()):
                self._emit("destroy_event", event)

    def _choose_stream(self, *names, may_be_sync=False):
        """Chooses a stream, and orders it after the last work on the buffers in `names`."""
        stream = self._choose(self.streams)
        for last_stream in sorted(
            {self.last_streams.get(name, stream) for name in names} - {stream}
        ):
            self._order_streams(last_stream, stream)
        self.last_streams |= dict.fromkeys(names, stream)
        return None if may_be_sync and stream == "legacy" and self.draw(st.booleans()) else stream

    def _choose_ranges(self, *names):
        """An offset in each buffer, then a length that fits them all."""
        sizes = [(self.buffers | self.pinned)[name] for name in names]
        words = self.draw(st.just(min(sizes)) | st.integers(1, min(sizes)))
        offsets = [self.draw(st.integers(0, size - words)) for size in sizes]
        return *map(list, zip(names, offsets, strict=True)), words

    def _choose_two_buffers(self):
        first = self._choose(self.buffers)
        return first, self._choose(name for name in self.buffers if name != first)

    def _ensure_buffers(self, count):
        while len(self.buffers) < count:
            self._alloc()

    def _alloc(self):
        name, words = self._create_name("b"), self._choose(SMALL_WORDS + LARGE_WORDS)
        self.buffers[name] = words
        self._emit("alloc", name, words)
        self._emit(
            "launch", self._choose_stream(name), "fill", [[name, 0], words, self.draw(SEEDS)]
        )

    def _create_mix_step(self, stream, destination, source):
        arguments = [*self._choose_ranges(destination, source), self.draw(SEEDS)]
        return ["launch", stream, "mix", arguments, self._choose(STYLES)]

    def _copy(self, destination, source):
        stream = self._choose_stream(destination, source, may_be_sync=True)
        self._emit(
            "copy", stream, *self._choose_ranges(destination, source), self.draw(st.booleans())
        )

    def _choose_pinned(self):
        name = self._choose(["p0", "p1"])
        if name not in self.pinned:
            self.pinned[name] = self._choose(SMALL_WORDS + LARGE_WORDS[:1])
            self._emit("alloc_pinned", name, self.pinned[name])
            self._emit("write_pinned", name, self.draw(SEEDS))
        return name

    def _list_created_streams(self):
        return [name for name in self.streams if name not in ("legacy", "per-thread")]

    def _choose_created_streams(self):
        while len(self._list_created_streams()) < 2:
            self.create_stream()
        return self.draw(st.permutations(self._list_created_streams()))[:2]

    def _destroy_graphs(self, buffer):
        for graph in [graph for graph, used in self.graphs.items() if buffer in used]:
            del self.graphs[graph]
            self._emit("destroy_graph", graph)

    def _capture(self, stream, steps, *buffers):
        name = self._create_name("g")
        self.graphs[name] = buffers
        self._emit("capture", name, stream, steps)
        return name

    def alloc(self):
        if len(self.buffers) < MAX_BUFFERS:
            self._alloc()

    def free(self):
        name = self._choose(self.buffers)
        self._synchronize_buffer(name)
        self._destroy_graphs(name)
        del self.buffers[name]
        self._emit("free", name)
        self._ensure_buffers(2)

    def mix(self):
        names = self._choose_two_buffers()
        self._emit(*self._create_mix_step(self._choose_stream(*names), *names))

    def fill(self):
        name = self._choose(self.buffers)
        arguments = [*self._choose_ranges(name), self.draw(SEEDS)]
        self._emit("launch", self._choose_stream(name), "fill", arguments, self._choose(STYLES))

    def memset(self):
        name = self._choose(self.buffers)
        stream = self._choose_stream(name, may_be_sync=True)
        self._emit(
            "memset",
            stream,
            *self._choose_ranges(name),
            self._choose([8, 16, 32]),
            self.draw(SEEDS),
        )

    def copy(self):
        self._copy(*self._choose_two_buffers())

    def upload(self):
        name = self._choose(self.buffers)
        stream = self._choose_stream(name, may_be_sync=True)
        self._emit("upload", stream, *self._choose_ranges(name), self.draw(SEEDS))

    def download(self):
        name = self._choose(self.buffers)
        self._emit(
            "download", self._choose_stream(name, may_be_sync=True), *self._choose_ranges(name)
        )

    def pinned_upload(self):
        name = self._choose_pinned()
        self._copy(self._choose(self.buffers), name)
        if self.draw(st.booleans()):
            self._synchronize_buffer(name)
            self._emit("write_pinned", name, self.draw(SEEDS))

    def pinned_download(self):
        name = self._choose_pinned()
        self._copy(name, self._choose(self.buffers))
        self._synchronize_buffer(name)
        self._emit("read_pinned", name)

    def pinned_relay(self):
        """An upload whose source is filled by a download that may still be queued."""
        name = self._choose_pinned()
        self._copy(name, self._choose(self.buffers))
        self._copy(self._choose(self.buffers), name)

    def free_pinned(self):
        if self.pinned:
            name = self._choose(self.pinned)
            self._synchronize_buffer(name)
            self._destroy_graphs(name)
            del self.pinned[name]
            self._emit("free_pinned", name)

    def create_stream(self):
        name = self._create_name("s")
        self.streams[name] = self.draw(st.booleans())
        self._emit("create_stream", name, self.streams[name])

    def destroy_stream(self):
        """Its work may still be queued: the legacy stream takes over its buffers by an event."""
        if created := self._list_created_streams():
            name = self._choose(created)
            self._emit("wait", "legacy", self._record(name))
            self.last_streams = {
                key: "legacy" if each == name else each for key, each in self.last_streams.items()
            }
            del self.streams[name]
            self._emit("destroy_stream", name)

    def sync(self):
        self.last_streams.clear()
        self._emit("sync")

    def sleep(self):
        self._emit("sleep", self._choose([1, 5, 20]))

    def stall(self):
        self._emit("launch", self._choose(self.streams), "sleep", [self._choose([200, 2000])])

    def capture(self):
        main, side = self._choose_created_streams()
        self._ensure_buffers(3)
        a, b, c = self.draw(st.permutations(list(self.buffers)))[:3]
        steps = [
            self._create_mix_step(main, c, a),
            ["record", main, "fork"],
            ["wait", side, "fork"],
            self._create_mix_step(main, a, c),
            ["copy", side, *self._choose_ranges(b, c)],
            self._create_mix_step(side, b, c),
            ["record", side, "join"],
            ["wait", main, "join"],
            self._create_mix_step(main, a, b),
        ]
        self._capture(main, steps, a, b, c)
        self.launch_graph()

    def capture_transfers(self):
        """A graph that uploads from a pinned buffer, downloads to it, and reuses the source."""
        stream, _ = self._choose_created_streams()
        host, (a, b) = self._choose_pinned(), self._choose_two_buffers()
        steps = [
            ["copy", stream, *self._choose_ranges(a, host)],
            self._create_mix_step(stream, b, a),
            ["copy", stream, *self._choose_ranges(host, b)],
            self._create_mix_step(stream, b, a),
        ]
        name = self._capture(stream, steps, host, a, b)
        self._emit("launch_graph", self._choose_stream(host, a, b), name)
        self._emit("launch_graph", stream := self._choose(self.streams), name)  # CUDA orders it
        self.last_streams |= dict.fromkeys([host, a, b], stream)
        if self.draw(st.booleans()):
            self._synchronize_buffer(host)
            self._emit("read_pinned", host)
            self._emit("write_pinned", host, self.draw(SEEDS))

    def capture_external_events(self):
        """Two graphs on different streams, which only an external event orders."""
        first, second = self._choose_created_streams()
        (a, b), event = self._choose_two_buffers(), self._create_name("e")
        producer_steps = [self._create_mix_step(first, a, b), ["record_external", first, event]]
        consumer_steps = [["wait", second, event, True], self._create_mix_step(second, b, a)]
        producer = self._capture(first, producer_steps, a, b)
        consumer = self._capture(second, consumer_steps, a, b)
        self._emit("launch_graph", self._choose_stream(a, b), producer)
        self._emit("launch_graph", second, consumer)
        self.last_streams |= dict.fromkeys([a, b], second)

    def copy_batch(self):
        """An upload, a download and a device copy that do not depend on each other."""
        self._ensure_buffers(3)
        a, b, c = self.draw(st.permutations(list(self.buffers)))[:3]
        hosts = {self._choose_pinned(), self._choose_pinned()}
        pairs = [(a, c), *zip([min(hosts), b], [c, max(hosts)][: len(hosts)], strict=False)]
        if (stream := self._choose_stream(a, b, c, *hosts)) != "legacy":
            self._emit("copy_batch", stream, [list(self._choose_ranges(*pair)) for pair in pairs])

    def signal_word(self):
        """Passes two buffers to another stream, which waits for a word of its own."""
        (a, b), flag = self._choose_two_buffers(), self._create_name("w")
        self._emit("alloc", flag, 1)
        self._emit("memset", None, [flag, 0], 1, 32, 0)
        self._emit("sync_stream", "legacy")
        self._emit(*self._create_mix_step(producer := self._choose_stream(a, b), a, b))
        self._emit("write_word", producer, [flag, 0], 7)
        self._emit("wait_word", consumer := self._choose(self.streams), [flag, 0], 7)
        self._emit(*self._create_mix_step(consumer, b, a))
        self.last_streams |= dict.fromkeys([a, b], consumer)

    def launch_graph(self):
        if ready := [
            name for name, used in self.graphs.items() if not self.thread_buffers.keys() & used
        ]:
            name = self._choose(ready)
            self._emit("launch_graph", self._choose_stream(*self.graphs[name]), name)

    def thread(self):
        """Starts a second thread with two buffers of its own, or joins it."""
        if self.thread_buffers:
            self._emit("join")
            self.buffers |= self.thread_buffers
            self.thread_buffers = {}
            return
        self._ensure_buffers(4)
        for name in self._choose_two_buffers():
            self._synchronize_buffer(name)
            self.thread_buffers[name] = self.buffers.pop(name)
        other = ScriptWriter(self.draw, {"per-thread": True}, self.thread_buffers)
        other._run_actions(WORK, 1, 6)
        self._emit("spawn", [*other.steps, ["sync_stream", "per-thread"]])

    def _run_actions(self, actions, min_count, max_count):
        for _ in range(self.draw(st.integers(min_count, max_count))):
            getattr(self, self._choose(actions))()


@st.composite
def generate_scripts(draw, excluded=(), max_actions=40):
    """Race-free scripts. `excluded` names members of `ACTIONS` to leave out."""
    writer = ScriptWriter(draw, {"legacy": True, "per-thread": True}, {})
    writer.create_stream()
    writer.create_stream()
    writer._ensure_buffers(2)
    writer._run_actions([action for action in ACTIONS if action not in excluded], 0, max_actions)
    if writer.thread_buffers:
        writer.thread()
    return writer.steps


@st.composite
def insert_faults(draw, steps, max_count=1):
    """`steps` with transient faults that overwrite a buffer first, anywhere but in a capture."""
    steps, number = list(steps), st.integers(0, MAX_BUFFERS)
    for _ in range(draw(st.integers(1, max_count))):
        from_end = draw(st.integers(0, len(steps)))
        steps.insert(len(steps) - from_end, ["fault", draw(number), draw(number)])
    return steps


def run_script(steps, seed=0, prefix=(), **environment):
    """Run a script on the fake, under the command `prefix`."""
    fake_settings = {"LD_LIBRARY_PATH": str(fake_driver.build()), "FAKE_SEED": str(seed)}
    return subprocess.run(
        [*prefix, sys.executable, "-S", PROGRAM],
        input=json.dumps(steps),
        env=os.environ | fake_settings | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
