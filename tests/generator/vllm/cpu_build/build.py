"""Compiles CPU kernels for the installed vLLM from its source package: `python build.py FOLDER`.

vLLM's wheel has only CUDA kernels. Upstream does not support this build, and it is no faster than
transformers, so it serves the tests alone. It needs g++ and AVX2.
"""

import os
import re
import runpy
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, version
from pathlib import Path

UNITS = {
    "attention": ["cpu_attn"],
    "layers": ["activation", "layernorm", "pos_encoding", "utils", "cpu_isa"],
    "runner": ["block_table", "input_batch", "sampling_kernels", "topk_topp_sampler"],
}
HEAD_SIZES = [32, 64]  # the tiny models' and SmolLM2's; each one adds to the build time
TORCH = Path(distribution("torch").locate_file("torch"))


def fetch_sources(work):
    release = version("vllm")
    download = f"download -q --no-deps --no-binary vllm --no-build-isolation vllm=={release}".split()
    environment = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": release}
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=work, env=environment, check=True)
    with tarfile.open(next(work.glob("vllm-*.tar.gz"))) as archive:
        archive.extractall(work, [member for member in archive if "/csrc/" in member.name], filter="data")
    return next(work.glob("vllm-*/csrc"))


def attention_header(sources):
    generate = runpy.run_path(str(sources / "cpu/generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[], ISA_FOR_FP8=[])
    return generate()


def registrations(sources, symbols):
    """vLLM's operator table, as a plain library that names only the kernels in `symbols`."""
    text = (sources / "cpu/torch_bindings.cpp").read_text()
    for old, new in {
        '"ops.h"': '"cpu/ops.h"',
        '#include "core/registration.h"': "",
        "REGISTER_EXTENSION(TORCH_EXTENSION_NAME)": "",
        "TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME,": "TORCH_LIBRARY_FRAGMENT(_C,",
        "#if !defined(__x86_64__) && !defined(_M_X64)": "#if 1",
    }.items():
        text = text.replace(old, new)
    for statement in re.findall(r"ops\.(?:def|impl)\(.*?\);$", text, flags=re.DOTALL | re.MULTILINE):
        if (kernel := re.search(r"&([\w:]+)\);$", statement)) and f" {kernel[1]}(" not in symbols:
            text = text.replace(statement, "")
    return text


def build(work, library):
    sources = fetch_sources(work)
    includes = [work, sources, sources / "cpu", TORCH / "include", TORCH / "include/torch/csrc/api/include"]
    defines = ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]
    compiler = ["g++", "-std=c++20", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    compiler += [f"-I{folder}" for folder in includes] + [f"-D{name}" for name in defines]

    def compile_unit(name):
        (work / f"{name}.cpp").write_text("".join(f'#include "cpu/{part}.cpp"\n' for part in UNITS[name]))
        subprocess.run([*compiler, "-O2", "-c", f"{name}.cpp"], cwd=work, check=True)
        return f"{name}.o"

    (work / "cpu_attn_dispatch_generated.h").write_text(attention_header(sources))
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, UNITS))
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", *objects], cwd=work, text=True)
    (work / "table.cpp").write_text(registrations(sources, symbols))
    linking = ["-shared", "-Wl,--no-undefined", f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run([*compiler, "table.cpp", *objects, *linking, "-o", library], cwd=work, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch), Path(sys.argv[1]).resolve() / "libvllm-cpu.so")
