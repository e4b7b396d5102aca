"""Assembles the kernels that `cuda_sources` wrote into a folder, and reads their SASS.

It fails on an error, a register spill that known-spills.txt does not list, a product without its intended instruction, or too long a loop.
needs: NVIDIA's wheels nvidia-cuda-{nvrtc,runtime,cccl,crt,nvcc,nvdisasm}
"""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import nvidia

CUDA = next(Path(nvidia.__path__[0]).glob("cu[0-9]*"))
ctypes.CDLL(str(next(CUDA.glob("lib/libnvrtc-builtins.so*"))))
NVRTC = ctypes.CDLL(str(next(CUDA.glob("lib/libnvrtc.so*"))))

# The most instructions that the inner loop of some kernels may take for a weight.
BOUNDS = {r"Q4_[0K]-(dp4a_1|mma_8x\d+)\..*": 2.0, r"Q4_0-streaming_8x.*": 3.0, r"Q4_K-streaming_8x.*": 5.0}

KNOWN_SPILLS = {
    (name, arch): int(size)
    for name, arch, size in re.findall(r"^([^#\s]+) (\w+) (\d+)$", Path(__file__).with_name("known-spills.txt").read_text(), re.M)
}


class Fault(Exception):
    """Why a kernel is no good."""


@dataclass(frozen=True)
class Reading:
    registers: int
    # For a fast product: the instruction that it is built on, and its loop's instructions for each weight.
    instruction: str = ""
    per_weight: float = 0.0


def fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(NVRTC, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(NVRTC, f"nvrtcGet{what}")(program, buffer)
    return buffer.value


def to_ptx(source: Path, arch: str) -> bytes:
    if source.suffix == ".ptx":
        return source.read_bytes()
    program = ctypes.c_void_p()
    NVRTC.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = [f"-arch={arch.replace('sm', 'compute')}", f"-I{CUDA}/include", f"-I{CUDA}/include/cccl"]
    try:
        if NVRTC.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))):
            raise Fault(fetch(program, "ProgramLog").decode())
        return fetch(program, "PTX")
    finally:
        NVRTC.nvrtcDestroyProgram(ctypes.byref(program))


def tool(name: str, *arguments: str | Path) -> str:
    done = subprocess.run([CUDA / "bin" / name, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise Fault(done.stdout)
    return done.stdout


def loops(sass: str) -> list[list[str]]:
    """The opcodes between each backward branch and its label."""
    labels: dict[str, int] = {}
    opcodes: list[str] = []
    found = []
    for label, opcode, operands in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)(.*);", sass, re.M):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode == "BRA" and (target := re.search(r"\.L\w+", operands)) and target[0] in labels:
            found.append(opcodes[labels[target[0]] :])
    return found


def product_of(source: Path) -> tuple[float, str] | None:
    note = re.match(r"// (\S+) weights for each (\w+)", source.read_text())
    return (float(note[1]), note[2]) if note else None


def architectures(source: Path) -> list[str]:
    if source.suffix == ".ptx":
        return re.findall(r"^\.target (\w+)", source.read_text(), re.M)
    if "warpgroups" in source.name:
        return ["sm_90a"]
    product = product_of(source)
    return ["sm_89" if product and product[1] == "QMMA" else "sm_80", "sm_90a"]


def read(source: Path, arch: str) -> Reading:
    ptx, cubin, listing = (Path(f"{source}.{arch}.{suffix}") for suffix in ("in", "cubin", "sass"))
    ptx.write_bytes(to_ptx(source, arch))
    log = tool("ptxas", "-v", f"-arch={arch}", ptx, "-o", cubin)
    if "instructions are serialized" in log:
        raise Fault(f"each of its products waits for the one before:\n{log}")
    if stack := max(map(int, re.findall(r"(\d+) bytes stack frame", log))):
        if stack > KNOWN_SPILLS.get((source.name, arch), 0):
            raise Fault(f"it keeps values in local memory:\n{log}")
        print(f"{source.name} SPILLS {stack} bytes on {arch}, as known", flush=True)
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    if not (product := product_of(source)):
        return Reading(registers)

    weights, instruction = product
    if instruction == "QMMA" and arch == "sm_90a":
        # Hopper gives its FP8 units to wgmma alone, and takes two f16 products for this one.
        weights, instruction = weights / 2, "HMMA"
    listing.write_text(sass := tool("nvdisasm", "--print-code", cubin))
    loop = max(loops(sass), key=lambda loop: (loop.count(instruction), -len(loop)), default=[])
    if instruction not in loop:
        raise Fault(f"no loop has an {instruction}")
    per_weight = len(loop) / loop.count(instruction) / weights
    if any(re.fullmatch(names, source.name) and per_weight > most for names, most in BOUNDS.items()):
        raise Fault(f"its loop takes {per_weight:.2f} instructions a weight")
    return Reading(registers, instruction, per_weight)


def passes(source: Path) -> bool:
    try:
        readings = {arch: read(source, arch) for arch in architectures(source)}
    except Fault as fault:
        print(f"{source.name} FAILS: {fault}", flush=True)
        return False
    if product_of(source):
        cells = (f"{arch} {one.instruction} {one.per_weight:5.2f} ({one.registers:3})" for arch, one in readings.items())
        print(f"{source.stem:52}", *cells, sep="  ", flush=True)
    return True


if __name__ == "__main__":
    sources = sorted(path for path in Path(sys.argv[1]).iterdir() if path.suffix in (".cu", ".ptx"))
    print("The products' instructions for each weight in the inner loop, and (registers):")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(passes, sources))
    print(f"{sum(outcomes)} of {len(outcomes)} kernels pass")
    sys.exit(not (outcomes and all(outcomes)))
