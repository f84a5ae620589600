"""Runs the code blocks of the README and the manual, as they are written there.

A block is a fragment, so a function here gives it its surroundings and checks what it did. Shell
blocks get the fake driver. A new block needs such a function, or a line in `NOT_RUN`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conftest import ROOT, wait_until
from tests.fakes import fake_driver

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    (page.name, language, code)
    for page in PAGES
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)
]
# A pattern that is found in a block, and why that block cannot run here.
NOT_RUN = {
    r"^make |python -m tools\.": "the repository's own checks",
    r'device="cuda"|\.cuda\b|gpu=0': "a GPU",
    r"\btorchrun\b|\bsglang\b|\bvllm\b": "a GPU and a serving engine",
    r"^(docker|kubectl) ": "a container engine",
}
EXAMPLES = {}


def example(pattern):
    """Declares the check of the blocks in which `pattern` is found."""
    return lambda check: EXAMPLES.setdefault(pattern, check)


def find_matches(table, code):
    return [value for pattern, value in table.items() if re.search(pattern, code, re.M)]


def execute_code(code, **names):
    exec(code, names)
    return SimpleNamespace(**names)


@pytest.mark.filterwarnings("error:this generate")
@pytest.mark.parametrize(
    ("page", "language", "code"), BLOCKS, ids=[f"{page}-{kind}" for page, kind, _ in BLOCKS]
)
def test_block(page, language, code, request, tmp_path, monkeypatch):
    if language == "python":
        compile(code, page, "exec")
    checks = find_matches(EXAMPLES, code)
    if not checks and (needs := find_matches(NOT_RUN, code)):
        pytest.skip(f"it needs {needs[0]}")
    assert checks, f"tests/integration/test_docs.py has no check for this block of {page}:\n{code}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONCORDIA_STATE_DIR", str(tmp_path / "state"))
    for check in checks:
        check(code, request.getfixturevalue)


def test_every_check_has_a_block():
    unused = [each for each in EXAMPLES if not any(find_matches({each: 1}, b[2]) for b in BLOCKS)]
    assert unused == []


def test_every_link_has_its_target():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page, path)


def test_every_phony_make_target_has_a_rule():
    """Without one, make succeeds and does nothing."""
    makefile = (ROOT / "Makefile").read_text()
    targets = re.search(r"^\.PHONY:(.*)", makefile, re.M)[1].split()
    assert [each for each in targets if f"\n{each}:" not in makefile] == []


# Shell.

# generate.py and serve.py. It has one fault, and then waits for its input to end.
PROGRAM = """
import os, sys
from tests.programs.console import buffer, contents, cuda, fault
cuda.start(); a = buffer(1000); before = contents(a, 1000); fault(a, 4000)
print(contents(a, 1000) == before, os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def shell(tmp_path, endpoint):
    """Runs a block's lines. Each concordia-run stays in the background, as in another terminal."""
    directory = tmp_path / "bin"
    directory.mkdir()
    (directory / "python").symlink_to(sys.executable)  # the programs need no packages
    prefix = f"concordia-test-{uuid.uuid4().hex}"  # so that `inject` finds no other test's program
    for name, module, entry in [("concordia", "main", "app"), ("concordia-run", "run", "main")]:
        (directory / name).write_text(
            f"#!{sys.executable}\nfrom concordia import control\n"
            f"control._get_socket_prefix = lambda: {prefix!r}\n"
            f"from concordia.commands.{module} import {entry}\n{entry}()\n"
        )
        (directory / name).chmod(0o755)
    (directory / "vllm").write_text("#!/bin/sh\nexec python serve.py\n")
    (directory / "vllm").chmod(0o755)
    for name in ("generate.py", "serve.py"):
        (tmp_path / name).write_text(PROGRAM)
    environment = os.environ | {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "LD_LIBRARY_PATH": str(fake_driver.build()),
        "no_proxy": "localhost",
    }
    errors = tmp_path / "stderr"

    def run(code):
        lines = code.replace("9464", str(endpoint.port)).splitlines()
        printed = ""
        for line in (each for each in lines if not each.startswith("pip install")):
            if not shutil.which(name := line.split()[0], path=environment["PATH"]):
                assert not name.startswith("concordia"), line
                pytest.skip(f"{name} is not installed")
            if name == "concordia-run":
                options = {"stdin": -1, "stdout": -1, "stderr": stderr, "env": environment}
                run.job = stack.enter_context(subprocess.Popen(line, shell=True, **options))
                assert run.job.stdout.readline().startswith(b"True"), errors.read_text()
                run.wait_for_message("recovered in")
            else:
                line += " | head -n 2" * line.endswith("--watch")
                printed += subprocess.check_output(line, shell=True, env=environment, text=True)
        return printed

    run.wait_for_message = lambda text, count=1: wait_until(
        lambda: errors.read_text().count(text) >= count
    )
    with ExitStack() as stack:
        stderr = stack.enter_context(errors.open("a"))
        yield run


@example(r"^concordia inject")
def check_inject(code, fixture):
    assert "Injected a fault" in fixture("shell")(code)
    fixture("shell").wait_for_message("recovered in", 2)


@example(r"^concordia-run --restart(?!.*(vllm|sglang))")
def check_restart(code, fixture):
    shell = fixture("shell")
    (process,) = json.loads(shell(f"{code}concordia status --json"))
    os.kill(process["pid"], 9)
    assert shell.job.stdout.readline().startswith(b"True")


@example(r"^concordia-run --hooks")
def check_pause(code, fixture):
    fixture("monkeypatch").setenv("XDG_CACHE_HOME", str(fixture("tmp_path")))
    assert fixture("shell")(code).split()[::3] == ["Paused", "Resumed"]


@example(r"^concordia-run --events")
def check_events(code, fixture):
    assert float(fixture("shell")(code)) > 0


@example(r"^concordia-run --metrics")
def check_watch(code, fixture):
    health, _, row = fixture("shell")(code).splitlines()
    (process,) = json.loads(health)["processes"]
    assert (process["gpu"], row.split()[:2]) == ("ok", [str(process["pid"]), "protected"])


# JSON.


@example(r'^\{"ok":')
def check_health_report(code, fixture):
    from concordia.control import ProbeResult

    (process,) = json.loads(code)["processes"]
    assert ProbeResult(**process)._asdict() == process


@example(r'^\{"format":')
def check_manifest(code, fixture):
    from concordia.log import manifest

    assert manifest.decode(code.encode()).meta == json.loads(code)["meta"]


# Python.


@example(r"concordia\.Session\(")
def check_session(code, fixture):
    steps_done = []

    def advance(kv):
        steps_done.append(kv.fill(kv[0] + 1))

    for steps in (2, 5):
        kv = np.zeros(2000)
        execute_code(code, kv=kv, steps=steps, advance=advance)
    assert (len(steps_done), set(kv)) == (5, {5})


@example(r"concordia\.JobSession\(")
def check_job_session(code, fixture):
    import torch.distributed as dist

    import concordia

    fixture("monkeypatch").setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        runs = [execute_code(code, concordia=concordia, tensor=np.full(9, n)) for n in (7, 0)]
    finally:
        dist.destroy_process_group()
    assert [(run.meta, run.tensor[0]) for run in runs] == [(None, 7), ({"step": 1}, 7)]


@example(r"import resumable$")
def check_generation(code, fixture):
    import torch

    from tests.support.resumption import create_tiny_model, record_computed_positions

    model, prompt = create_tiny_model("cpu"), {"input_ids": torch.arange(1, 11)[None]}
    loader = SimpleNamespace(from_pretrained=lambda name: model)
    code = code.replace("max_new_tokens=500", "max_new_tokens=5")
    with record_computed_positions(model) as computed:
        execute_code(code, torch=torch, AutoModelForCausalLM=loader, name="tiny", prompt=prompt)
    assert computed == [10, 1, 1, 1, 1]


@example(r"import resumable_steps")
def check_training(code, fixture):
    import torch

    from tests.support.resumption import create_tiny_model

    model, tokens = create_tiny_model("cpu").train(), torch.arange(1, 11)[None]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    loader = [{"input_ids": tokens, "labels": tokens}] * 2
    execute_code(code, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    assert scheduler.last_epoch == 6


@example(r"with KVStore\(")
def check_kv_store(code, fixture):
    import torch

    class Decoder:
        """Its own cache, and true while it has more to generate."""

        def __init__(self):
            self.steps, self.read_chunks = 0, set()

        def __bool__(self):
            return self.steps < 2

        def step(self):
            self.steps += 1
            return [7] * 256

        def read(self, start, stop):
            self.read_chunks.add(start // 256)
            return torch.ones(1, 2, 256, 4, dtype=torch.bfloat16)

        def prefill(self, tokens, start, stop):
            assert (start, stop) == (0, 3)

    decoder = Decoder()
    one_rank = SimpleNamespace(new_group=lambda: None)
    names = {"cache": decoder, "generating": decoder, "step": decoder.step, "tokens": [1, 2, 3]}
    names["model"] = torch.nn.Linear(4, 4)
    execute_code(
        code.replace("/dev/shm/", ""), torch=torch, dist=one_rank, layers=1, head=4, **names
    )
    assert decoder.read_chunks == {0, 1}


@example(r"^from concordia\.parity import Code")
def check_shard_rebuild(code, fixture):
    shards = list(np.random.default_rng(0).integers(0, 256, (8, 4096), np.uint8))
    assert np.array_equal(execute_code(code, data=list(shards)).data, shards)


def solver():
    from tests.support.toolkit import compile_cuda

    return compile_cuda("""
        extern "C" __global__ void solve(float *x, int rounds) {
          for (int i = 0; i < rounds; i++) { x[threadIdx.x] += x[i]; __syncthreads(); }
        }
    """)


@example(r"^from ptx_rewriter import instrument")
def check_ptx_hooks(code, fixture):
    from tests.support.toolkit import assemble

    hooked = execute_code(code, ptx=solver(), control_address=1 << 40).hooked
    assert assemble(hooked.ptx) != assemble(solver())


@example(r"^from ptx_rewriter import checkpointable")
def check_kernel_checkpoint(code, fixture):
    assert (
        execute_code(code, ptx=solver(), blocks=2, threads=32, dynamic_shared=0).size > 2 * 32 * 4
    )


@example(r"^from sass_patch\.hooks import patch")
def check_sass_hooks(code, fixture):
    from tests.support.toolkit import compile_file

    patched = execute_code(code, image=compile_file("sass_hooks.cu")[1], word=1 << 40).patched
    assert any(kernel.sites for kernel in patched.kernels)


@example(r"^from sass_patch\.variables import")
def check_variables(code, fixture):
    from tests.support.toolkit import compile_file

    state = execute_code(code, image=compile_file("sass_variables.cu")[1]).state
    assert "counter" in {variable.name for variable in state.variables}
