"""Compiles every .cu file in a folder with NVRTC, and fails on an error or a register spill.

needs: NVIDIA's wheels nvidia-cuda-nvrtc, nvidia-cuda-runtime, nvidia-cuda-cccl and nvidia-cuda-crt
"""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nvidia

CUDA = next(Path(nvidia.__path__[0]).glob("cu[0-9]*"))
ctypes.CDLL(str(next(CUDA.glob("lib/libnvrtc-builtins.so*"))))
NVRTC = ctypes.CDLL(str(next(CUDA.glob("lib/libnvrtc.so*"))))


def registers(source: Path, arch: str) -> int | None:
    """The registers that a kernel takes, or None after printing why it is no good."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    NVRTC.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = [f"-arch={arch}", "--ptxas-options=-v", "--no-cache", f"-I{CUDA}/include", f"-I{CUDA}/include/cccl"]
    status = NVRTC.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))
    NVRTC.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    NVRTC.nvrtcGetProgramLog(program, buffer)
    NVRTC.nvrtcDestroyProgram(ctypes.byref(program))

    log = buffer.value.decode()
    spills = re.findall(r"(\d+) bytes spill", log)
    if status or not spills or any(map(int, spills)):
        print(f"{source.name} fails or spills on {arch}:\n{log}")
        return None
    return max(map(int, re.findall(r"Used (\d+) registers", log)))


if __name__ == "__main__":
    sources = sorted(Path(sys.argv[1]).glob("*.cu"))
    failed = False
    for arch in ("sm_80", "sm_90"):
        with ThreadPoolExecutor(2) as pool:
            counts = list(pool.map(lambda source: registers(source, arch), sources))
        if None in counts:
            failed = True
        else:
            print(f"{arch}: {len(sources)} kernels, no spills, at most {max(counts)} registers")
    sys.exit(failed)
