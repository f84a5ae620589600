"""The options of `concordia-ptx-diff`, and its loop over a file's modules."""

import json
import re
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from concordia.commands import report
from concordia.commands.ptx_diff import inputs, render
from concordia.commands.ptx_diff.preview import Request, preview_module
from concordia.errors import RequestRejectedError
from concordia.events import print_message
from sass_patch.errors import ImageError

_PLACEHOLDER_ADDRESS = 0x7F00_0000_0000

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Level(StrEnum):
    entry = "entry"
    all = "all"


def _parse_architecture(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)[af]?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!a} is not an architecture such as 90, 9.0 or sm_90")
    return int(match[1] + match[2])


def _parse_address(text: str) -> int:
    try:
        address = int(text, 0)
    except ValueError:
        raise typer.BadParameter(
            f"{text!a} is not a number such as {_PLACEHOLDER_ADDRESS:#x}"
        ) from None
    if not 0 < address < 1 << 64 or address % 4:
        raise typer.BadParameter(f"{address:#x} is not the address of an aligned 32-bit word")
    return address


@app.command()
def diff(
    file: Annotated[
        Path, typer.Argument(help="PTX, a cubin, a fatbin, or a program or library with fatbins.")
    ],
    kernel: Annotated[
        str, typer.Option(metavar="GLOB", help="Show the kernels whose mangled names match.")
    ] = "*",
    arch: Annotated[
        int | None,
        typer.Option(
            parser=_parse_architecture, metavar="SM", help="Take only what this GPU loads."
        ),
    ] = None,
    level: Annotated[Level, typer.Option(help="Which sites to hook.")] = Level.all,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the sites and registers as JSON, with no diff.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the module with its hooks.")
    ] = None,
    control_address: Annotated[
        int | None,
        typer.Option(
            parser=_parse_address, metavar="ADDRESS", help="The device word that hooks read."
        ),
    ] = None,
) -> None:
    """Show what Concordia's hooks would change in a CUDA module. Needs no GPU."""
    request = Request(
        kernel, arch, level.value, control_address or _PLACEHOLDER_ADDRESS, not as_json
    )
    try:
        _preview_file(file, request, output)
    except (RequestRejectedError, ImageError) as error:
        print_message(f"{file}: {error}")
        raise typer.Exit(1) from None
    except BrokenPipeError:
        raise  # typer exits without a message
    except OSError as error:
        print_message(f"{error.filename or output or file}: {error.strerror}")
        raise typer.Exit(1) from None
    if output and not control_address:
        print_message(
            f"the hooks in {output} read the placeholder address {_PLACEHOLDER_ADDRESS:#x}: "
            "give --control-address for a module that is to run"
        )


def _preview_file(file: Path, request: Request, output: Path | None) -> None:
    if output and output.exists() and output.samefile(file):
        raise RequestRejectedError("--output would overwrite the input")
    console = report.create_console()
    counts = Counter({"kernels": 0, "sites hooked": 0, "sites declined": 0})
    records, hooked = [], []
    for module in _select_modules(
        inputs.find_modules(file, request.arch), request, whole_container=bool(output)
    ):
        result = preview_module(module, request)
        if output:
            hooked.append((module, result.image))
        for kernel in result.kernels:
            counts["kernels"] += 1
            counts["sites hooked"] += len(kernel.sites)
            counts["sites declined"] += len(kernel.declined)
        if result.kernels and request.diff:
            for text in render.format_text(result):
                console.print(text, soft_wrap=True)
        elif result.kernels:
            records.append(render.format_json(result))
    if not counts["kernels"] and request.glob != "*":
        raise _create_no_match_error(request)
    if output:
        output.write_bytes(inputs.rebuild_container(hooked))
    if request.diff:
        console.print(render.format_totals(counts), soft_wrap=True)
    else:
        print(json.dumps({"modules": records}, indent=2))


def _select_modules(
    modules: list[inputs.Module], request: Request, whole_container: bool
) -> list[inputs.Module]:
    """The modules that may have a requested kernel; with `whole_container`, their whole fatbin."""
    selected = [module for module in modules if any(map(request.matches_kernel, module.functions))]
    if not selected and request.glob != "*":
        raise _create_no_match_error(request)
    if not whole_container:
        return selected
    containers = {module.container_offset for module in selected or modules}
    if len(containers) > 1:
        raise RequestRejectedError(
            f"--output writes one fatbin, and there are {len(containers)}: choose with --kernel"
        )
    return [module for module in modules if module.container_offset in containers]


def _create_no_match_error(request: Request) -> RequestRejectedError:
    return RequestRejectedError(
        f"no kernel matches {request.glob!a} (C++ names are mangled: try '*NAME*')"
    )


def main() -> None:
    app(prog_name="concordia-ptx-diff")
