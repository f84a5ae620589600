"""Hooks every kernel in a host binary, and counts what was hooked and declined. Needs no GPU.

With --read-back N, nvdisasm also reads every Nth module before and after, and must find each
hooked instruction in its stub, no other instruction changed, and no use of the hooks' registers.
"""

import argparse
import mmap
import re
import subprocess
import tempfile
import time
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

from sass_patch import fatbin
from sass_patch.hooks import KernelReport, Kind, patch
from sass_patch.host import find_fatbins

ADDRESS = 0x7F12_3456_7800
_LINE = re.compile(r"^\.text\.(\S+):$|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;|^(\S+):$", re.MULTILINE)
_LABEL = re.compile(r"`\((\S+)\)")


def disassemble(cubin: bytes) -> dict[str, list[str]]:
    """Each function's instructions according to nvdisasm, with labels as offsets."""
    files = distribution("nvidia-cuda-nvdisasm").files or []
    nvdisasm = next(str(file.locate()) for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)
    functions: dict[str, list[str]] = {}
    labels, lines = {}, list[str]()
    for function, instruction, label in _LINE.findall(listing):
        if function:
            lines = functions[function] = []
            labels[function] = "0x0"
        elif instruction:
            lines.append(" ".join(re.sub(r'\.reuse|\(\*".*"\*\)', "", instruction).split()))
        else:
            labels[label] = hex(16 * len(lines))
    return {
        name: [_LABEL.sub(lambda match: labels.get(match[1], match[1]), line) for line in lines]
        for name, lines in functions.items()
    }


def find_discrepancies(report: KernelReport, before: list[str], after: list[str]) -> list[str]:
    found, reserved = [], {"R1", "UR[0-3]"}  # by the hooks, for themselves
    hooked = {site.offset // 16: site.kind for site in report.sites}
    for index, line in enumerate(before):
        if index in hooked:
            start = int(after[index].removeprefix("BRA "), 16) // 16
            stub = after[start : after.index(f"BRA {16 * index + 16:#x}", start)]
            if index and stub[-1] != line:
                found.append(f"{16 * index:#x}: {line} is not in its stub")
            if hooked[index] is Kind.ENTRY:
                needs_r1 = len(hooked) == 1 or any("CALL.ABS" in each for each in before)
                if needs_r1 and before[0] not in stub:
                    found.append("the stack pointer is not loaded")
            elif hooked[index] is not Kind.EXIT and not any("R2P" in each for each in stub):
                reserved |= {each.split()[1].rstrip(",") for each in stub if "ISETP" in each}
        elif after[index] != line and (index or not after[0].startswith("LDC RZ, c[0x0]")):
            found.append(f"{16 * index:#x}: {line} became {after[index]}")
    if len(hooked) > 1:
        resources = re.compile(rf"\b({'|'.join(reserved)})\b")
        found += [
            f"{line} uses a register of the hooks" for line in before[1:] if resources.search(line)
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--read-back", type=int, default=0, metavar="N")
    options = parser.parse_args()
    with options.binary.open("rb") as file:
        binary = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    kernels, sites, reasons = Counter[str](), Counter[str](), Counter[str]()
    seconds, size, patched_size = 0.0, 0, 0
    problems = []
    for number, (_, image) in enumerate(find_fatbins(binary)):
        for entry in fatbin.select_entries(fatbin.list_entries(image), options.arch):
            if entry.header.kind != fatbin.CUBIN:
                continue
            start = time.process_time()
            with entry.open_payload() as cubin:
                patched = patch(cubin, options.arch, ADDRESS, untried=True)
            seconds += time.process_time() - start
            size, patched_size = size + len(cubin), patched_size + len(patched.image)
            for report in patched.kernels:
                kernels["in all"] += 1
                kernels["with an entry hook"] += bool(report.sites)
                kernels["with no site declined"] += not report.declined
                if any(site.kind is Kind.BARRIER for site in report.sites + report.declined):
                    kernels["with a barrier"] += 1
                    kernels["with a barrier and no site declined"] += not report.declined
                sites.update(site.kind for site in report.sites)
                reasons.update({site.declined or "" for site in report.declined})
            if options.read_back and number % options.read_back == 0:
                before, after = disassemble(cubin), disassemble(patched.image)
                for report in patched.kernels:
                    kernels["read back"] += 1
                    problems += find_discrepancies(report, before[report.name], after[report.name])

    for what, count in kernels.items():
        print(f"{count:8} {count / kernels['in all']:7.1%} kernels {what}")
    for kind, count in sites.items():
        print(f"{count:8} {kind} hooks")
    for reason, count in reasons.most_common():
        print(f"{count:8} kernels have sites declined: {reason}")
    print(f"{size >> 20} MiB of cubins became {patched_size >> 20} MiB in {seconds:.1f} s of CPU")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
