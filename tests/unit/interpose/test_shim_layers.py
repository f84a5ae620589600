"""The shim's layers, as docs/contributing.md describes them."""

import re
import subprocess
from graphlib import TopologicalSorter

import pytest

from interpose.build import SOURCES, compile_objects, get_compile_command, get_cuda_headers

# Lowest first. The last is nccl_shim/shim.
LAYERS = [
    *(
        "base",
        "ipc",
        "core",
        "clones",
        "journal",
        "memory",
        "objects",
        "record",
        "graphs",
        "recovery",
    ),
    *("control", "api", "nccl"),
]
# The tables of function pointers that core/ declares, and the layer that defines each.
CALLBACK_TABLES = {"core_callbacks": "api", "collective_ops": "nccl"}


def get_layer(path):
    return "nccl" if path.parent == SOURCES[1] else path.parent.name


def is_upward(user, provider):
    return LAYERS.index(get_layer(provider)) > LAYERS.index(get_layer(user))


def list_symbols(object_path, *options):
    listing = subprocess.check_output(["nm", *options, object_path], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shim")


@pytest.fixture(scope="module")
def objects(build_directory):
    """Unoptimized, so that no reference is optimized away."""
    return compile_objects(build_directory, ["-O0"], get_cuda_headers())


@pytest.fixture(scope="module")
def includes(build_directory, objects):
    """The headers that each file includes, generated files among them."""
    roots = [*SOURCES, build_directory]
    paths = {str(path.relative_to(root)): path for root in roots for path in root.rglob("*.[ch]")}
    return {
        path: {paths[name] for name in re.findall(r'#include "(.+)"', path.read_text())}
        for path in paths.values()
    }


@pytest.fixture(scope="module")
def definitions(objects):
    """The source that defines each global symbol."""
    return {
        symbol: source
        for source, object_path in objects.items()
        for symbol in list_symbols(object_path, "--defined-only", "--extern-only")
    }


@pytest.fixture(scope="module")
def references(objects, definitions):
    """The sources whose symbols each source uses, apart from CALLBACK_TABLES."""
    internal_symbols = definitions.keys() - CALLBACK_TABLES.keys()
    return {
        source: {definitions[name] for name in list_symbols(object_path, "-u") & internal_symbols}
        for source, object_path in objects.items()
    }


@pytest.mark.parametrize("graph_name", ["includes", "references"])
def test_no_file_depends_on_a_higher_layer(graph_name, request):
    graph = request.getfixturevalue(graph_name)
    assert {get_layer(path) for path, providers in graph.items() if providers} == set(LAYERS)
    edges = [(user, provider) for user, providers in graph.items() for provider in providers]
    assert [edge for edge in edges if is_upward(*edge)] == []


def test_modules_have_no_cycle(includes, references):
    """A module is a source file with its header, so this covers cycles that mix the two graphs."""
    sorter = TopologicalSorter()
    for user, providers in [*includes.items(), *references.items()]:
        module = user.with_suffix("")
        sorter.add(module, *({path.with_suffix("") for path in providers} - {module}))
    sorter.prepare()  # raises CycleError


def test_callback_tables_are_defined_in_their_layers(definitions):
    assert {name: get_layer(definitions[name]) for name in CALLBACK_TABLES} == CALLBACK_TABLES


def test_only_the_top_layers_define_exports(objects):
    for source, object_path in objects.items():
        table = subprocess.check_output(["readelf", "--syms", "--wide", object_path], text=True)
        exports = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", table)
        assert not exports or get_layer(source) in ("api", "nccl"), source


def test_each_header_compiles_alone(includes, build_directory):
    command = [
        *get_compile_command(build_directory, get_cuda_headers()),
        "-Werror",
        "-fsyntax-only",
    ]
    for header in (path for path in includes if path.suffix == ".h"):
        source = f'#include "{header}"\n'
        subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True)
