import io
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st

from sass_patch import elf, fatbin, hooks
from sass_patch import instructions as isa
from sass_patch.cubin import Cubin
from sass_patch.errors import ImageError
from sass_patch.hooks import Kind, patch
from sass_patch.kernels import EXIT_OFFSETS, read_kernels
from tests.support.cubins import (
    find_kernel,
    get_code,
    get_cubin,
    get_listing,
    get_reports,
    hook_image,
)
from tests.support.toolkit import (
    PACKINGS,
    compile_file,
    corrupt_bytes,
    find_program,
    pack_images,
    seeded,
)
from tools.benchmark.workloads import sass
from tools.survey.sass import ADDRESS, find_discrepancies

TARGETS = [(80, 7), (90, 7), (80, 8), (90, 8), (120, 8)]
each_target = pytest.mark.parametrize(("arch", "abi"), TARGETS)


def hook_modified_kernel(name, index, instruction):
    """The report of the kernel `name`, after replacing its instruction at `index`."""
    cubin, image = Cubin(get_cubin()), bytearray(get_cubin())
    start = cubin.get_offset(find_kernel(image, name).section) + 16 * index
    image[start : start + 16] = isa.assemble([instruction])
    return get_reports(hook_image(image))[name]


@each_target
def test_sites_are_found_and_declined(arch, abi):
    reports = get_reports(hook_image(get_cubin(arch, abi), arch))
    for name, kinds in {
        "nothing": {Kind.EXIT},
        "guarded": {Kind.EXIT},
        "works": {Kind.EXIT},
        "calls": {Kind.EXIT, Kind.BARRIER},
        "asserts": {Kind.EXIT, Kind.BARRIER},
        "waits": {Kind.EXIT, Kind.SPIN},
        "hangs": {Kind.SPIN},
    }.items():
        assert {site.kind for site in reports[name].sites} == {Kind.ENTRY, *kinds}, name
        assert not reports[name].declined, name
    reasons = {"votes": "result", "numbered": "register", "stacked": "stack", "allocates": "stack"}
    for name, reason in (reasons | ({"asynchronous": "mbarrier"} if arch >= 90 else {})).items():
        assert reports[name].sites[0].kind is Kind.ENTRY
        assert {reason in site.declined for site in reports[name].declined} == {True}, name


@each_target
def test_nvdisasm_finds_only_the_hooked_instructions_moved(arch, abi):
    patched = hook_image(get_cubin(arch, abi), arch)
    before, after = get_listing(get_cubin(arch, abi)), get_listing(patched.image)
    for report in patched.kernels:
        assert find_discrepancies(report, before[report.name], after[report.name]) == []
        assert not any("?" in line or "INVALID" in line for line in after[report.name])
    for kernel in read_kernels(Cubin(patched.image)):
        listed = [offset for a in kernel.attributes if a.id == EXIT_OFFSETS for offset in a.words]
        exits = [16 * i for i, line in enumerate(after[kernel.name]) if line.endswith("EXIT")]
        assert listed == exits
        assert kernel.registers == get_reports(patched)[kernel.name].registers_after


@each_target
def test_other_sections_and_segments_are_unchanged(arch, abi):
    images = get_cubin(arch, abi), hook_image(get_cubin(arch, abi), arch).image
    before, after = (ELFFile(io.BytesIO(image)) for image in images)
    for old, new in zip(before.iter_sections(), after.iter_sections(), strict=True):
        if not old.name.startswith((".text.", ".nv.info.", ".symtab")):
            assert (old.name, old.data()) == (new.name, new.data())

    def describe_segments(file):
        sections = list(file.iter_sections())
        return [
            [s.name for s in sections if 0 <= s["sh_offset"] - p["p_offset"] < p["p_filesz"]]
            + [p["p_memsz"] - p["p_filesz"], p["p_offset"] == file["e_phoff"]]
            for p in file.iter_segments()
        ]

    assert describe_segments(before) == describe_segments(after)
    for symbol in after.get_section_by_name(".symtab").iter_symbols():
        if symbol.name == "calls" or "$calls$" in symbol.name:
            end = symbol["st_value"] + symbol["st_size"]
            size = len(after.get_section(symbol["st_shndx"]).data())
            assert symbol["st_info"]["type"] != "STT_FUNC" or end == size


def test_the_entry_level_hooks_nothing_else():
    for report in hook_image(get_cubin(), level="entry").kernels:
        assert [site.kind for site in report.sites + report.declined] == [Kind.ENTRY]


@pytest.mark.parametrize("packing", PACKINGS)
def test_only_the_devices_entry_of_a_fatbin_changes(packing, tmp_path):
    image = pack_images([(80, get_cubin(80)), (90, get_cubin()), (120, get_cubin(120))], packing)
    result = hook_image(image).image
    old, new = fatbin.list_entries(image), fatbin.list_entries(result)
    assert [a.stored == b.stored for a, b in zip(old, new, strict=True)] == [True, False, True]
    (tmp_path / "m.fatbin").write_bytes(result)
    cuobjdump = find_program("nvidia-cuda-cuobjdump", "cuobjdump")
    subprocess.run([cuobjdump, "-xelf", "all", "m.fatbin"], cwd=tmp_path, check=True)
    assert next(tmp_path.glob("*sm_90*")).read_bytes() == hook_image(get_cubin()).image


def test_a_fatbin_of_ptx_is_unchanged():
    image = pack_images([(90, compile_file("sass_hooks.cu")[0])])
    assert hook_image(image) == hooks.Patched(image, [])


def assert_unchanged(image, patched, reason):
    assert patched.image == image
    assert patched.kernels
    for report in patched.kernels:
        assert not report.sites
        assert all(reason in site.declined for site in report.declined)


def test_an_architecture_is_off_until_it_has_been_tried(monkeypatch):
    monkeypatch.setattr(hooks, "TESTED_ARCHITECTURES", frozenset({80}))
    assert_unchanged(get_cubin(), patch(get_cubin(), 90, ADDRESS), "not been tried on sm_90")
    assert_unchanged(get_cubin(80), patch(get_cubin(80), 86, ADDRESS), "not been tried on sm_86")
    assert patch(get_cubin(80), 80, ADDRESS) == hook_image(get_cubin(80), 80)


def test_an_unsupported_cubin_is_unchanged():
    assert_unchanged(get_cubin(75), hook_image(get_cubin(75), 75), "not known")
    relocatable = compile_file("sass_hooks.cu", 90, "-rdc=true")[1]
    assert_unchanged(relocatable, hook_image(relocatable), "linked")
    once = hook_image(get_cubin()).image
    assert_unchanged(once, hook_image(once), "does not start")


def test_an_instruction_named_by_an_unknown_attribute_is_declined():
    image = bytearray(get_cubin())
    kernel = find_kernel(get_cubin(), "guarded")
    exits = next(a for a in kernel.attributes if a.id == EXIT_OFFSETS)
    image[exits.offset - 3] = 0xEE
    (site,) = get_reports(hook_image(image))["guarded"].declined
    assert site.offset == exits.words[-1]


@pytest.mark.parametrize(
    ("instruction", "reason"), [(isa.move_uniform(3, 0), "below UR4"), (isa.move(1, 0), "stack")]
)
def test_a_kernel_that_uses_the_scratch_registers_gets_only_an_entry_hook(instruction, reason):
    report = hook_modified_kernel("guarded", 1, instruction)
    assert [site.kind for site in report.sites] == [Kind.ENTRY]
    assert reason in report.declined[0].declined


def test_a_conditional_exit_is_not_a_site():
    lines = get_listing(get_cubin())["guarded"]
    assert any(line.startswith("@") and line.endswith("EXIT") for line in lines)
    sites = get_reports(hook_image(get_cubin()))["guarded"].sites
    assert [lines[site.offset // 16] for site in sites[1:]] == ["EXIT"]


@pytest.mark.parametrize(
    ("index", "instruction", "entry"),
    [(3, isa.PADDING, 16), (3, isa.encode_branch(90, -32), 0), (1, isa.encode_branch(90, 32), 0)],
)
def test_the_second_instruction_stays_if_it_branches_or_is_branched_to(index, instruction, entry):
    report = hook_modified_kernel("guarded", index, instruction)
    assert report.sites[0] == hooks.Site(Kind.ENTRY, entry)


def test_a_stack_pointer_load_without_a_scoreboard_allows_only_an_entry_hook():
    without_scoreboard = get_code(get_cubin(), "asserts")[0] | isa.NO_SCOREBOARD << 110
    report = hook_modified_kernel("asserts", 0, without_scoreboard)
    assert [site.kind for site in report.sites] == [Kind.ENTRY]
    assert "cannot be waited for" in report.declined[0].declined


@pytest.mark.parametrize("address", [0, -4, 0x1002, 1 << 64])
def test_a_bad_control_address_is_refused(address):
    with pytest.raises(ValueError, match=r"control_address .* aligned 32-bit word"):
        patch(get_cubin(), 90, address)


def test_code_that_overlaps_other_code_or_a_table_is_refused():
    cubin, image = Cubin(get_cubin()), bytearray(get_cubin())
    first, second, *_ = (kernel.section for kernel in read_kernels(cubin))
    tables = cubin.find_sections(elf.SHT_SYMTAB) + cubin.find_sections(elf.SHT_STRTAB)
    for offset in 0, cubin.header.sections_offset, *map(cubin.get_offset, [first, *tables]):
        struct.pack_into("<Q", image, cubin.header.sections_offset + 64 * second + 24, offset)
        with pytest.raises(ImageError, match="overlaps"):
            hook_image(image)


def assert_refused_or_still_readable(image):
    try:
        patched = hook_image(image)
    except ImageError as error:
        assert str(error).startswith("offset 0x")
    else:
        assert len(patched.image) >= len(image)
        assert list(get_reports(hook_image(patched.image))) == list(get_reports(patched))


@seeded(max_examples=200)
@given(st.data())
def test_overlapping_sections_never_corrupt_the_result(data):
    cubin, image = Cubin(get_cubin()), bytearray(get_cubin())
    table = cubin.header.sections_offset
    locations = [
        32,
        *(table + 64 * n + field for n in range(len(cubin.sections)) for field in (24, 32)),
    ]
    values = [*cubin.sections["offset"].tolist(), table, cubin.header.segments_offset, 2**64 - 16]
    struct.pack_into(
        "<Q", image, *(data.draw(st.sampled_from(each)) for each in (locations, values))
    )
    assert_refused_or_still_readable(image)


@seeded(max_examples=100)
@given(st.data())
def test_corrupt_input_is_patched_or_raises_image_error(data):
    cubin = Cubin(get_cubin())
    tables = [
        range(64),
        range(cubin.header.sections_offset, len(get_cubin())),
        range(len(get_cubin())),
    ]
    assert_refused_or_still_readable(data.draw(corrupt_bytes(get_cubin(), tables)))


def test_the_gpu_check_has_every_site_hooked():
    reports = get_reports(hook_image(sass.compile_source(90)))
    assert not any(report.declined for report in reports.values())
    assert Kind.SPIN in {site.kind for site in reports["hang_on_flag"].sites}
    assert Kind.SPIN not in {site.kind for site in reports["hang_at_barrier"].sites}
