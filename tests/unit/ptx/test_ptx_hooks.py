import pytest

from ptx_rewriter import Control, Kind, hazards, instrument
from tests.support.ptx_interpreter import ROTATE, Gpu, TrapError, compute_rotate_result
from tests.support.toolkit import HEADER, assemble, compile_cuda, create_ptx, read_kernel

ADDRESS = 0x7F12_0000_0000
STORE = "ld.param.u64 d0, [out]; st.global.u32 [d0], 7;"


def list_sites(body, preamble=""):
    """Each site after the entry, in order: its kind if it was hooked, else the reason."""
    (report,) = instrument(create_ptx(body.replace(";", ";\n"), preamble), ADDRESS).kernels
    sites = sorted(report.sites + report.declined, key=lambda site: site.line)
    return [site.declined or site.kind for site in sites if site.kind is not Kind.ENTRY]


def launch_hooked(ptx, *arguments, blocks=1, threads=4, command=Control.RUN, level="all", seed=1):
    gpu = Gpu(seed)
    control, out = gpu.allocate(4), gpu.allocate(bytes(16 * blocks))
    gpu.write_word(control, command)
    hooked = instrument(ptx, control, level).ptx
    return gpu, control, out, gpu.launch(hooked, "k", [blocks], [threads], out, *arguments)


@pytest.mark.parametrize("options", [(), ("-lineinfo",), ("-G",)])
def test_ptxas_accepts_hooked_compiler_output(options):
    hooked = instrument(compile_cuda(read_kernel("ptx_syntax.cu"), *options), ADDRESS)
    (report,) = hooked.kernels
    assert {(site.kind, site.function) for site in report.sites} == {
        (Kind.ENTRY, "k"),
        (Kind.BARRIER, "k"),
        (Kind.EXIT, "k"),
        (Kind.BARRIER, "_Z5twicei"),
    }
    assert not report.declined
    assert assemble(hooked.ptx)


def test_a_target_with_no_nanosleep_still_assembles():
    old = create_ptx("bar.sync 0;").replace("8.0", "3.2").replace("sm_90a", "sm_35")
    hooked = instrument(old, ADDRESS)
    assert len(hooked.kernels[0].sites) == 3
    assert assemble(hooked.ptx, "sm_90")


def test_a_bom_crlf_and_non_ascii_comments_give_loadable_ptx():
    clean = create_ptx("bar.sync 0; // large\nret;")
    saved = ("\ufeff" + clean.replace("large", "größe").replace("\n", "\r\n") + "\0").encode()
    assert instrument(saved, ADDRESS).kernels == instrument(clean, ADDRESS).kernels
    assert assemble(instrument(saved, ADDRESS).ptx) == assemble(instrument(clean, ADDRESS).ptx)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("@p ret; @!p exit; ret;", ["exit"] * 3),
        ("", ["exit"]),
        ("@p bra out_; trap; out_:", ["exit"]),
        ("trap;", []),
        ("bar.sync 1, 64; bar.red.or.pred p, 0, q; { barrier.sync 0; } trap;", ["barrier"] * 3),
        ("bar.warp.sync -1; bar.arrive 1, 64; /* bar.sync 0 */ trap;", []),
        ("a: ld.volatile.u32 r0, [d0]; ld.acquire.gpu.u32 r0, [d0]; bra a;", ["spin"]),
        ("ld.volatile.u32 r0, [d0]; a: ld.u32 r0, [d0]; bra a;", []),
    ],
)
def test_sites(body, expected):
    assert list_sites(body) == expected
    assert assemble(instrument(create_ptx(body), ADDRESS).ptx)


def test_the_entry_level_hooks_nothing_else():
    source = create_ptx("bar.sync 0;")
    (site,) = instrument(source, ADDRESS, "entry").kernels[0].sites
    assert site.kind == "entry"
    with pytest.raises(ValueError, match="'entry' or 'all'"):
        instrument(source, ADDRESS, "ALL")


WGMMA = "wgmma.fence.sync.aligned; wgmma.commit_group.sync.aligned;"
WAIT = "wgmma.wait_group.sync.aligned"
BULK = "cp.async.bulk.global.shared::cta.bulk_group [d0], [r0], 16;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"bar.sync 0; {WGMMA} bar.sync 0; {WAIT} 0;", ["barrier", hazards.WGMMA, "exit"]),
        (f"a: bar.sync 0; {WGMMA} {WAIT} 1; @p bra a; {WAIT} 0;", [hazards.WGMMA, "exit"]),
        (f"{WGMMA} @p {WAIT} 0;", [hazards.WGMMA]),
        (f"{BULK} bar.sync 0; cp.async.bulk.wait_group 0;", [hazards.BULK_COPY, "exit"]),
        (f"{BULK} cp.async.wait_group 0;", [hazards.BULK_COPY]),
        ("@p mbarrier.init.shared.b64 [r0], 1; bar.sync 0;", [hazards.MBARRIER] * 2),
        (
            "barrier.cluster.arrive; bar.sync 0; barrier.cluster.wait;",
            ["barrier", hazards.CLUSTER, "exit"],
        ),
        (
            f"t: .branchtargets x, y; {WGMMA} brx.idx r0, t; z: ret; x: trap; y: ret;",
            ["exit", hazards.WGMMA],
        ),
    ],
)
def test_asynchronous_regions_are_declined(body, expected):
    assert list_sites(body) == expected


def test_asynchronous_regions_reach_through_calls():
    callees = ".func inner() { bar.sync 0; ret; } .func outer() { call inner; ret; }"
    assert list_sites(f"{WGMMA} call outer; {WAIT} 0;", callees) == [hazards.CALLER, "exit"]
    assert list_sites("call outer;", callees) == ["barrier", "exit"]
    callees = f".func inner() {{ {WGMMA} ret; }} .func outer() {{ call inner; ret; }}"
    assert list_sites("bar.sync 0; call outer;", callees) == ["barrier", hazards.CALLEE]


@pytest.mark.parametrize(
    ("body", "prevents_fusion"),
    [
        ("mul.f32 f0, f1, f2; bar.sync 0; add.f32 f3, f0, f4;", True),
        ("div.full.f32 f0, f1, f2; bar.sync 0; neg.f32 f5, f0; sub.f32 f3, f4, f5;", True),
        ("mul.f32 f0, f1, f2; mov.b32 r0, f0; bar.sync 0; add.f32 f3, r0, f4;", True),
        ("a: add.f32 f3, f0, f3; mul.f32 f0, f1, f2; bar.sync 0; @p bra a;", True),
        ("a: mul.f32 f0, f1, f2; add.f32 f3, f0, f3; bar.sync 0; @p bra a;", False),
        ("mul.rn.f32 f0, f1, f2; bar.sync 0; add.f32 f3, f0, f4;", False),
        ("mul.f32 f0, f1, f2; bar.sync 0; add.rn.f32 f3, f0, f4;", False),
    ],
)
def test_a_hook_never_separates_a_multiply_from_its_add(body, prevents_fusion):
    assert list_sites(body) == [hazards.FUSION if prevents_fusion else "barrier", "exit"]


def test_an_unsupported_module_is_unchanged_and_reports_the_reason():
    hooked = instrument(create_ptx("ret;"), ADDRESS).ptx
    with_32_bit_addresses = create_ptx("ret;").replace(HEADER, HEADER.replace("64", "32"))
    for source, reason in (hooked, "hooks already"), (with_32_bit_addresses, "64-bit"):
        result = instrument(source, ADDRESS)
        assert result.ptx == source
        assert not result.kernels[0].sites
        assert reason in result.kernels[0].declined[0].declined


@pytest.mark.parametrize("address", [0, -4, ADDRESS + 2, 1 << 64])
def test_a_bad_control_address_is_refused(address):
    with pytest.raises(ValueError, match=r"control_address .* aligned 32-bit word"):
        instrument(create_ptx("ret;"), address)


@pytest.mark.parametrize("seed", range(3))
def test_a_block_pauses_at_one_barrier_and_resumes_to_the_same_result(seed):
    gpu, control, out, launch = launch_hooked(compile_cuda(ROTATE), 60, blocks=2, seed=seed)
    assert not launch.run(200 + 50 * seed)
    gpu.write_word(control, Control.PAUSE)
    launch.run(300)
    barrier_counts = [{thread.barrier_count for thread in block} for block in launch.blocks]
    assert not launch.run(1000)
    assert barrier_counts == [{thread.barrier_count for thread in block} for block in launch.blocks]
    assert [len(counts) for counts in barrier_counts] == [1, 1]
    gpu.write_word(control, Control.RUN)
    assert launch.run()
    assert gpu.read(out, 32) == compute_rotate_result(2, 60)


def test_a_launch_made_while_paused_does_nothing_until_resumed():
    gpu, control, out, launch = launch_hooked(
        create_ptx(STORE), command=Control.PAUSE, level="entry"
    )
    assert not launch.run(500)
    assert gpu.read(out, 1)[0] == 0
    gpu.write_word(control, Control.RUN)
    assert launch.run()
    assert gpu.read(out, 1)[0] == 7


@pytest.mark.parametrize("hang", ["bar.sync 0;", "ld.volatile.global.u32 r0, [d0];"])
@pytest.mark.parametrize("paused_first", [False, True])
def test_a_hung_kernel_is_ended_by_a_trap(hang, paused_first):
    gpu, control, _, launch = launch_hooked(create_ptx(f"{STORE} again: {hang} bra again;"))
    assert not launch.run(100)
    gpu.write_word(control, Control.PAUSE if paused_first else Control.RUN)
    assert not launch.run(300)
    gpu.write_word(control, Control.END)
    with pytest.raises(TrapError):
        launch.run(300)


def test_a_guarded_exit_keeps_its_meaning():
    body = f"mov.u32 r0, %tid.x; setp.lt.u32 p, r0, 9; @!p ret; {STORE} @p ret; trap;"
    gpu, _, out, launch = launch_hooked(create_ptx(body))
    assert launch.run()
    assert gpu.read(out, 1)[0] == 7


def test_few_threads_of_a_short_kernel_make_an_uncached_read():
    gpu, _, _, launch = launch_hooked(create_ptx(STORE), blocks=400, threads=1)
    assert launch.run()
    assert 0 < gpu.volatile_read_count < 400 / 8
