"""Compiles kernels.cu to kernels.ptx. Needs no GPU, only: pip install -r requirements.txt"""

import argparse
import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.cu")
PTX = SOURCE.with_suffix(".ptx")
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]


def compile_ptx(source: bytes) -> bytes:
    package = distribution("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(str(package.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    program = ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, text)
        return text.value

    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    if status or nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options):
        sys.exit(f"{SOURCE} does not compile:\n{output('ProgramLog').decode()}")
    return output("PTX").rstrip() + b"\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if kernels.ptx is out of date")
    check = parser.parse_args().check
    ptx = compile_ptx(SOURCE.read_bytes())
    if not check:
        PTX.write_bytes(ptx)
    elif PTX.read_bytes() != ptx:
        sys.exit(f"{PTX} is out of date: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
