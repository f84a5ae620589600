"""Hooks at load time, through the real shim and supervisor, as the fake driver sees them."""

import subprocess
import time

import pytest

from concordia.supervisor.hooks.cache import Cache
from tests.conftest import wait_until
from tests.programs.script import IMAGE
from tests.support.console_sources import create_ptx
from tests.support.toolkit import compile_file, pack_images

CHECK_MODULE_AND_LIBRARY = (
    "has_hooks(load_module({0!r})), has_hooks(load_wrapped_library({0!r}), True)"
)


def compile_cubin():
    return compile_file("sass_hooks.cu")[1]


@pytest.fixture
def start_with_hooks(start_program, tmp_path):
    def start_with_hooks(level="all", **environment):
        settings = {"CONCORDIA_HOOKS": level, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        program = start_program(**settings | environment)
        program.execute("from tests.programs.module_loads import *")
        return program

    return start_with_hooks


@pytest.fixture
def save_image(tmp_path):
    def save_image(image, name=None):
        path = tmp_path / (name or f"image{len(list(tmp_path.iterdir()))}")
        path.write_bytes(image)
        return str(path)

    return save_image


def wait_for_not_hooked(program, reason):
    return wait_until(lambda: [e for e in program.events("not_hooked") if reason in e["reason"]])


@pytest.mark.parametrize("level", ["entry", "all"])
def test_every_load_call_gets_hooks_that_survive_recoveries(start_with_hooks, save_image, level):
    protected = start_with_hooks(level)
    images = [
        create_ptx(),
        compile_cubin(),
        pack_images([(90, compile_cubin()), (90, create_ptx())]),
        pack_images([(90, create_ptx())], "lz4"),
    ]
    protected.execute("loaded = []")
    for path in map(save_image, images):
        protected.execute(f"""
            path = {path!r}; image = Path(path).read_bytes(); name = path.encode()
            loaded += [
                (load_module(path), False),
                (cuda.new("cuModuleLoad", name), False),
                (cuda.new("cuModuleLoadFatBinary", image), False),
                (cuda.new("cuModuleLoadDataEx", image, 0, None, None), False),
                (link_module(name), False),
                (load_library(image), True),
                (cuda.new("cuLibraryLoadFromFile", name, None, None, 0, None, None, 0), True),
            ]
        """)
    protected.execute(f"loaded.append((load_wrapped_library({save_image(images[2])!r}), True))")
    for disruption in (None, "inject", "inject-memory-loss", "suspend"):
        protected.checkpoint()
        for operation in filter(None, [disruption, disruption == "suspend" and "resume"]):
            protected.operate(operation)
        assert protected("[has_hooks(*each) for each in loaded]") == [True] * 29
    assert protected(f"has_hooks(load_module({save_image(create_ptx('later'))!r}))") is True
    assert protected.status.recoveries == 2
    assert not protected.events("refused", "unprotected")


def test_by_default_nothing_is_hooked_or_cached(start_with_hooks, save_image, tmp_path):
    protected = start_with_hooks("")
    assert protected(f"has_hooks(load_module({save_image(compile_cubin())!r}))") is False
    assert not protected.events("hooked", "not_hooked")
    assert not (tmp_path / "cache/concordia/hooks").exists()


def test_the_original_image_loads_after_any_hooking_failure(start_with_hooks, save_image):
    protected = start_with_hooks()
    for image, reason in [
        (create_ptx("refuses_hooks"), "does not accept"),
        (create_ptx("frugal"), "threads fit"),
        (create_ptx("nvjet_tst_128x64"), "closed libraries"),
        (create_ptx() + b"}", "line 5"),
        (compile_file("sass_hooks.cu", 80)[1], "not been tried on sm_80"),
        (pack_images([(120, compile_file("sass_hooks.cu", 120)[1])]), "no PTX or cubin for sm_90"),
    ]:
        path = save_image(image)
        assert protected(CHECK_MODULE_AND_LIBRARY.format(path)) == [0, 0]
        wait_for_not_hooked(protected, reason)
    rejected_path = save_image(compile_cubin().replace(b"asynchronous\0", b"refuses_hooks"))
    assert protected(f"has_hooks(load_wrapped_library({rejected_path!r}), True)") is False
    assert protected("fault(); has_hooks(cuda.module)") is False
    assert not protected.events("hooked", "refused", "unprotected")


def test_a_bad_call_gets_the_drivers_own_error(start_with_hooks):
    protected = start_with_hooks()
    malformed_elf = b"\x7fELF" + bytes(36) + (1 << 45).to_bytes(8, "little") + b"\1" * 16
    assert protected(f"cuda.new('cuModuleLoadData', {malformed_elf})") == {"error": 200}
    assert protected("cuda.new('cuModuleLoadData', None)") == {"error": 1}
    assert protected("cuda.new('cuModuleLoad', b'no such file')") == {"error": 301}


def test_the_control_word_stays_mapped_after_protection_ends(start_with_hooks, save_image):
    protected = start_with_hooks()
    protected.execute(f"module = load_module({save_image(compile_cubin())!r})")
    protected.execute("cuda.new('cuMemAllocManaged', 4, 1)")
    protected.wait_for("unprotected")
    assert protected(
        f"has_hooks(module), has_hooks(load_module({save_image(compile_cubin())!r}))"
    ) == [True, False]


def test_a_library_has_no_hooks_if_another_gpu_cannot_read_the_control_word(
    start_with_hooks, save_image
):
    protected, path = (
        start_with_hooks(FAKE_DEVICES="2"),
        save_image(pack_images([(90, compile_cubin())])),
    )
    assert protected(CHECK_MODULE_AND_LIBRARY.format(path)) == [1, 0]
    wait_for_not_hooked(protected, "every visible GPU")


def test_proprietary_libraries_are_detected_as_containers_callers_and_link_inputs(
    start_with_hooks, save_image, tmp_path
):
    protected, image = start_with_hooks(), create_ptx()

    def build_library(name, extra=""):
        source = f"""
            const char image[] = {{{",".join(map(str, image))}, 0}};
            int call(int (*load)(void *, void *), void *out, void *in) {{ return load(out, in); }}
            {extra}"""
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
        return str(tmp_path / name)

    for path, is_image_hooked, is_call_hooked in [
        (build_library("libmine.so"), True, True),
        (build_library("libcudart.so.13"), False, True),
        (build_library("libcublasLt.so.13"), False, False),
        (build_library("libstatic.so", "void cudnnCreate(void) {}"), False, False),
    ]:
        assert protected(f"""
            binary, module = ctypes.CDLL({path!r}), ctypes.c_uint64()
            loader = ctypes.c_void_p(cuda.address("cuModuleLoadData"))
            binary.call(loader, ctypes.byref(module), {image})
            has_hooks(cuda.new("cuModuleLoadData", binary.image)), has_hooks(module.value)
        """) == [is_image_hooked, is_call_hooked]
    assert (
        protected(f"has_hooks(link_module({save_image(image, 'libcufft_static.a').encode()}))")
        is False
    )


def test_a_second_run_uses_the_cache_unless_the_entry_is_corrupt(
    start_with_hooks, save_image, tmp_path
):
    source = f"has_hooks(load_module({save_image(compile_cubin())!r}))"

    def load_and_list_cache(level="all"):
        assert start_with_hooks(level)(source) is True
        files = (tmp_path / "cache/concordia/hooks").iterdir()
        return {
            file: file.stat().st_ino for file in files if file.stat().st_size > len(compile_cubin())
        }

    first = load_and_list_cache()
    assert load_and_list_cache() == first
    (file,) = first
    original = file.read_bytes()
    file.unlink()
    file.write_bytes(original[:999] + b"\xff" * 999 + original[1998:])
    load_and_list_cache()
    assert file.read_bytes() == original
    assert len(load_and_list_cache("entry")) == 2


def test_hooks_need_no_cache(start_with_hooks, save_image):
    assert (
        start_with_hooks(XDG_CACHE_HOME=save_image(b"a file"))(
            f"has_hooks(load_module({save_image(compile_cubin())!r}))"
        )
        is True
    )


def test_the_cache_evicts_the_least_recently_used_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = Cache(max_bytes=250_000)
    for key in range(3):
        cache.put(key, {"key": key}, bytes(100_000))
        time.sleep(0.02)  # longer than a tick of the file system's clock
        assert (cache.get(0).metadata, cache.get(0).size) == ({"key": 0}, 100_000)
    assert [bool(cache.get(key)) for key in range(3)] == [True, False, True]


def test_a_library_that_is_loaded_before_any_context_does_not_block_checkpoints(start_program):
    protected = start_program()
    protected.execute(f"""
        cuda.cuInit(0); cuda.new("cuLibraryLoadData", {IMAGE}, None, None, 0, None, None, 0)
        time.sleep(1); cuda.start(); buffer(1)
    """)
    assert protected.wait_for("checkpoint")["number"] >= 1
