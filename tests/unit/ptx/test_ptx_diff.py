import json
import re
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given

from concordia import proprietary_libraries
from concordia.commands.ptx_diff import command, inputs, toolkit
from concordia.errors import RequestRejectedError
from ptx_rewriter import instrument
from ptx_rewriter.parser import MAX_SIZE
from sass_patch import fatbin
from sass_patch.hooks import patch
from tests.conftest import ROOT
from tests.support.cubins import get_cubin
from tests.support.toolkit import build_library, compile_file, corrupt_bytes, pack_images, seeded

ADDRESS = 0x7F12_3456_7800
PTX = """\
.version 8.0
.target sm_90
.address_size 64
.func wait()
{
\tbar.sync 0;
\tret;
}
.visible .entry first()
{
\tcall wait;
\tret;
}
.visible .entry second() { call wait; ret; }
"""


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def modules(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)["modules"]

    @property
    def kernels(self):
        return {each["name"]: each for module in self.modules for each in module["kernels"]}

    def is_refused(self, reason):
        return (self.status, self.stdout) == (1, "") and reason in self.stderr


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    """Runs the command on a path, or on a file of these contents."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(file, *options):
        if isinstance(file, bytes):
            (tmp_path / "input").write_bytes(file)
            file = "input"
        with pytest.raises(SystemExit) as exit:
            command.app([str(file), *options])
        return Result(exit.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def no_tools(monkeypatch):
    monkeypatch.setattr(toolkit, "find_nvidia_binary_utility", lambda name: None)


def get_diff_lines(output, signs):
    return [line[11:].strip() for line in output.splitlines() if re.match(f"[{signs}]  ", line)]


def test_the_ptx_diff_is_exactly_what_the_rewriter_does(run, no_tools):
    stdout = run(PTX.encode(), "--control-address", hex(ADDRESS)).stdout
    diff = "\n".join(line for line in stdout.splitlines() if re.match(r"[-+]|\s+\d+  ", line))

    def get_sorted_lines(text):
        return sorted(line.strip() for line in text.splitlines() if line.strip())

    for signs, text in ("- ", PTX), ("+ ", instrument(PTX, ADDRESS).ptx):
        # Only the three header lines are outside the context of every hook.
        shown = sorted(filter(None, get_diff_lines(diff, signs)))
        assert shown == get_sorted_lines(text.split("\n", 3)[3])
    assert get_diff_lines(diff, "-") == [".visible .entry second() { call wait; ret; }"]
    assert "barrier at line 6 in wait" in stdout
    assert stdout.endswith("kernels: 2, sites hooked: 6, sites declined: 0\n")


def test_ptx_registers_come_from_ptxas(run):
    text, binary = compile_file("sass_hooks.cu")
    by_ptx, by_cubin = run(text, "--json").kernels, run(binary, "--json").kernels
    assert by_ptx.keys() == by_cubin.keys()
    for name, kernel in by_ptx.items():
        assert kernel["registers_before"] == by_cubin[name]["registers_before"], name
    assert by_ptx["nothing"]["registers_after"] > by_ptx["nothing"]["registers_before"]
    assert "mbarrier" in by_ptx["asynchronous"]["declined"][0]["declined"]


@pytest.mark.parametrize(
    ("target", "options", "used"),
    [("sm_52", [], "sm_75"), ("sm_90a", [], "sm_90a"), ("sm_80", ["--arch", "8.9"], "sm_89")],
)
def test_ptx_is_assembled_for_a_compatible_target(run, target, options, used):
    text = f"// sm_70\n{PTX}".replace("sm_90", target)
    (module,) = run(text.encode(), "--json", *options).modules
    assert module["notes"] == [f"registers are those that ptxas allocates for {used}"]


def test_ptx_that_ptxas_rejects_still_has_a_diff(run):
    result = run(PTX.replace("call wait;", "frobnicate;").encode())
    assert result.status == 0
    assert re.search("note: registers are not known: .*line 11.*frobnicate", result.stdout)
    assert "registers: ? before, ? after" in result.stdout


@pytest.mark.parametrize(
    "text", [PTX.replace("\n", "\r\n"), f"\ufeff{PTX}", f"{PTX}\0\0", f"{PTX}// größe ✓"]
)
def test_encodings_and_line_endings_give_the_same_diff(run, no_tools, text):
    assert run(text.encode(), "--json").kernels == run(PTX.encode(), "--json").kernels
    diff, expected = (get_diff_lines(run(each.encode()).stdout, "-+") for each in (text, PTX))
    assert diff == expected


def test_the_sass_diff_shows_each_site_and_its_stub(run):
    stdout = run(get_cubin(), "--kernel", "[cv]*s").stdout
    assert re.findall("^kernel (.*)", stdout, re.MULTILINE) == ["votes", "calls"]
    assert re.search("declined: barrier at 0x....: a later instruction fetches", stdout)
    calls = stdout[stdout.index("kernel calls") :]
    entry, second, *displaced = get_diff_lines(calls, "-")
    assert entry.startswith("LDC R1,")
    assert [text.partition(".")[0] for text in displaced] == ["EXIT", "BAR"]
    assert {second, *displaced, "LDC RZ,c[0x0][0x210]"} < set(get_diff_lines(calls, "+"))
    assert "not been tried" not in stdout


def test_without_nvdisasm_instructions_are_hexadecimal(run, no_tools):
    stdout = run(get_cubin(), "--kernel", "guarded", "--level", "entry").stdout
    assert "pip install nvidia-cuda-nvdisasm" in stdout
    assert [len(text) for text in get_diff_lines(stdout, "-")] == [32, 32]


def test_a_fatbin_gives_every_module_or_those_of_one_gpu(run, no_tools):
    image = pack_images([(80, get_cubin(80)), (90, get_cubin()), (90, PTX.encode())])

    def list_modules(*options):
        return sorted((m["form"], m["arch"]) for m in run(image, "--json", *options).modules)

    assert list_modules() == [("cubin", 80), ("cubin", 90), ("ptx", 90)]
    assert list_modules("--arch", "sm_86") == [("cubin", 80)]
    assert list_modules("--arch", "120") == [("ptx", 90)]
    assert run(image, "--arch", "75").is_refused("no PTX or cubin that runs on sm_75")
    assert run(get_cubin(80), "--arch", "90").is_refused("no PTX or cubin that runs on sm_90")


def test_output_is_the_whole_module_with_hooks(run, no_tools, tmp_path):
    def write_output(image, glob):
        options = "--output", "out", "--control-address", str(ADDRESS), "--kernel", glob
        assert run(image, *options)[::2] == (0, "")
        return (tmp_path / "out").read_bytes()

    text = instrument(PTX, ADDRESS).ptx.encode()
    binary = patch(get_cubin(), 90, ADDRESS, untried=True).image
    assert write_output(PTX.encode(), "first") == text
    assert write_output(get_cubin(), "calls") == binary
    payloads = {}
    output = write_output(pack_images([(90, get_cubin()), (90, PTX.encode())]), "calls")
    for entry in fatbin.list_entries(output):
        with entry.open_payload() as payload:
            payloads[entry.header.kind] = payload
    assert payloads[fatbin.CUBIN].startswith(binary)
    assert payloads[fatbin.PTX].count(b"trap") == text.count(b"trap")
    assert payloads[fatbin.PTX].endswith(b"\0")
    assert "placeholder" in run(get_cubin(), "--output", "out").stderr


def test_the_fatbins_of_a_host_binary_are_listed_and_selected(run, no_tools, tmp_path):
    images = [pack_images([(90, PTX.encode())]), pack_images([(90, get_cubin())])]
    path = build_library(tmp_path, images)
    first, second = run(path, "--json").modules
    assert second["offset"] == path.read_bytes().index(images[1]) + 16 > first["offset"]
    assert run(path, "--output", "out").is_refused("there are 2: choose with --kernel")
    assert run(path, "--output", "out", "--kernel", "calls", "--json").status == 0
    assert "calls" in run("out", "--json").kernels
    assert run(build_library(tmp_path, [])).is_refused("it holds no PTX or cubin")


CLOSED_LIBRARY_MESSAGE = "NVIDIA's closed libraries"


@pytest.mark.parametrize(
    "name",
    ["libcublas.so.13", "libcublasLt-1a2b.so.11", "libcudnn_ops.so.9", "libcufft.7.sm_90.cubin"],
)
def test_a_closed_library_is_refused_by_name(run, tmp_path, name):
    (tmp_path / name).write_bytes(get_cubin())
    (tmp_path / "link").symlink_to(name)
    assert run(name).is_refused(CLOSED_LIBRARY_MESSAGE)
    assert run("link", "--output", "out").is_refused(CLOSED_LIBRARY_MESSAGE)
    assert not (tmp_path / "out").exists()


def test_a_closed_library_is_refused_when_renamed_or_linked_in(run, no_tools, tmp_path):
    open_image, proprietary_image = (
        pack_images([(90, PTX.replace("first", n).encode())]) for n in ("a", "nvjet_tst")
    )
    renamed = build_library(tmp_path, [open_image], "", "-Wl,-soname,libcusparse.so.12")
    assert run(renamed).is_refused("linked as libcusparse.so.12")
    definition = "void cublasCreate_v2(void) {}"
    static = build_library(tmp_path, [open_image], definition, "-fvisibility=hidden")
    assert run(static).is_refused("defines cublasCreate_v2")
    mixed = build_library(tmp_path, [open_image, proprietary_image])
    assert run(mixed, "--kernel", "a").is_refused("kernel nvjet_tst")
    caller = "void cublasCreate_v2(void); void start(void) { cublasCreate_v2(); }"
    assert run(build_library(tmp_path, [open_image], caller)).status == 0


def test_names_that_only_mention_a_closed_library_pass(tmp_path):
    proprietary_libraries.check_kernels(
        ["like_cublas", "ampere_sgemm", "_Z4seedP24curandStatePhilox4_32_10"]
    )
    for name in ("libtorch_cuda.so", "libnccl.so.2", "libcuda_ops.so", "cublas_test.ptx"):
        proprietary_libraries.check_path(tmp_path / name)
    for name in ("ampere_sgemm_128x64_nn", "sm90_xmma_gemm_bf16", "_ZN5cudnn9bn_fw_infEv"):
        with pytest.raises(RequestRejectedError, match=name):
            proprietary_libraries.check_kernels([name])


def test_bad_input_is_reported_and_never_overwritten(run, no_tools, tmp_path):
    assert run("missing.ptx").is_refused("missing.ptx: No such file")
    assert run(tmp_path).is_refused("not a regular file")
    assert run(b"").is_refused("empty")
    assert run(b"!<arch>\n").is_refused("archive")
    assert run(PTX[:-4].encode()).is_refused("line 14")
    assert run(PTX.encode("utf-16")).is_refused("UTF-16")
    assert run(get_cubin()[:1000]).is_refused("offset 0x")
    assert run(pack_images([(90, get_cubin())])[:-9]).is_refused("runs past the end")
    assert run(PTX.encode(), "--kernel", "wait").is_refused("no kernel matches 'wait'")
    assert run(PTX.encode(), "--json", "--output", "no/out").is_refused("no/out: No such file")
    assert run(PTX.encode(), "--output", "./input").is_refused("overwrite the input")
    assert (tmp_path / "input").read_text() == PTX
    for option, value in (
        ("--arch", "H100"),
        ("--control-address", "2"),
        ("--control-address", "zz"),
        ("--level", "off"),
    ):
        assert run("input", option, value).status == 2


def test_corrupt_images_never_crash(run, no_tools):
    image = pack_images([(90, compile_file("sass_variables.cu")[1]), (90, PTX.encode())], "plain")

    @seeded(max_examples=60, suppress_health_check=HealthCheck)
    @given(corrupt_bytes(image))
    def check(data):
        result = run(data)
        assert result.status == 0 or result.stderr.startswith("concordia: input: ")

    check()


def test_markup_and_escape_sequences_in_the_input_are_escaped(tmp_path):
    (tmp_path / "in.ptx").write_text(PTX.replace("bar.sync 0;", "bar.sync 0; // [red]\x1b[2J"))
    stdout = subprocess.check_output(
        [sys.executable, "-m", "concordia.commands.ptx_diff", tmp_path / "in.ptx"],
        env={"FORCE_COLOR": "1", "TERM": "xterm"},
        cwd=ROOT,
        text=True,
    )
    assert "\x1b[32m+" in stdout
    assert "\x1b[31m-" in stdout
    assert r"// [red]\x1b[2J" in stdout


def test_oversize_ptx_is_refused_before_it_is_read(tmp_path):
    with (path := tmp_path / "large.ptx").open("w") as file:
        file.write(PTX)
        file.truncate(MAX_SIZE + 1)
    tracemalloc.start()
    try:
        with pytest.raises(RequestRejectedError, match="larger than the limit of 256 MiB"):
            inputs.find_modules(path, None)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1 << 20
