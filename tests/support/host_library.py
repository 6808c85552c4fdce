"""Compiles the launcher's CUDA source for the CPU, where it runs a thread at a time."""

from ctypes import CDLL

from tests.support import HOST_CUDA
from torch_cutlass.codegen.toolchain import CSRC, host_compiler, nvcc, run

# A misaligned vector access is an error on a GPU, so it traps here too.
HOST_FLAGS = "-fPIC,-fno-strict-aliasing,-fsanitize=alignment,-fsanitize-undefined-trap-on-error"


def compiled_for_the_host(source, folder, *includes):
    (folder / "kernels.cpp").write_text(source)
    search = (f"-I{HOST_CUDA}", f"-I{CSRC}", *includes)
    flags = ("-std=c++17", "-shared", "-cudart=none", "-cudadevrt=none", f"-Xcompiler={HOST_FLAGS}")
    command = (nvcc().path, "-ccbin", host_compiler().path, *flags, *search)
    run([*command, "kernels.cpp", "-o", "kernels.so"], cwd=folder)
    return CDLL(str(folder / "kernels.so"))
