"""Build Transformer Engine for one GPU architecture, small enough for the bundle. This needs no GPU.

The published library holds machine code for eight architectures, and one of them is a sixteenth of its size.
The torch extension is published as C++ source only. It is compiled here, once, and kept in the cache.
"""

import mmap
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.progress import track

from megatron_ext import DirgeoError
from megatron_ext.files import staged

RELEASE = "2.19.0"
"""That of the Dockerfile's image. 2.17 needs a newer NCCL than torch 2.11 has, and 2.21 a newer cuBLAS."""
TORCH = "2.11.0"
PYTHON = "3.12"
CUDA_HEADERS = ("nvidia-cuda-crt==13.0.*", "nvidia-cuda-cccl==13.0.*", "nvidia-cuda-profiler-api==13.0.*")
"""What the extension includes beyond the headers that come with torch's own dependencies."""
LIBRARIES = Path("transformer_engine/wheel_lib")
EXTENSION = f"transformer_engine_torch.cpython-{PYTHON.replace('.', '')}-x86_64-linux-gnu.so"
UNUSED = ("transformer_engine/jax/", f"{LIBRARIES}/libnccl_ep.so", f"{LIBRARIES}/nccl_ep/")

CONTAINER = struct.Struct("<IHHQ")
"""A fat binary's header: the magic number, a version, the header's size, and the size of its entries."""
CONTAINER_MAGIC = 0xBA55ED50
ENTRY = struct.Struct("<4xIQ12xI")
"""An entry's header: its own size, the size of the code after it, and the architecture of that code."""


def archive(architecture: int, cache: Path, jobs: int) -> Path:
    """A zip of Transformer Engine as pip would install it, with code for `architecture` alone."""
    built = cache / f"transformer_engine-{RELEASE}-torch-{TORCH}-sm_{architecture}.zip"
    if built.exists():
        return built
    if missing := [tool for tool in ("g++", "readelf", "strip") if not shutil.which(tool)]:
        raise DirgeoError(f"--te needs {' and '.join(missing)}. On Debian or Ubuntu, run `apt install g++`.")
    with staged(built) as draft, tempfile.TemporaryDirectory(dir=cache) as files:
        for path in _wheels(cache).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(files, [name for name in wheel.namelist() if not name.startswith(UNUSED)])
        library = files / LIBRARIES / "libtransformer_engine.so"
        _run("strip", "--strip-unneeded", library)
        keep_architecture(library, architecture)
        shutil.copy(_extension(cache, jobs), library.with_name(EXTENSION))
        shutil.make_archive(str(draft.with_suffix("")), "zip", files)
    return built


def keep_architecture(library: Path, architecture: int) -> None:
    """Overwrite the GPU code of every other architecture with zeros, which compress to nothing.

    The file keeps its size, and each fat binary its address, so nothing has to be linked again.
    """
    position, end = _section(library, ".nv_fatbin")
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        while position < end:
            magic, version, header_size, size = CONTAINER.unpack_from(image, position)
            if magic != CONTAINER_MAGIC:
                raise DirgeoError(f"{library.name} should have a fat binary at byte {position}.")
            body = slice(position + header_size, position + header_size + size)
            code = _code_by_architecture(image[body])
            if architecture not in code:
                choices = ", ".join(f"sm_{number}" for number in sorted(code))
                raise DirgeoError(f"Some kernels have no code for sm_{architecture}, only for {choices}.")
            image[body] = code[architecture].ljust(size, b"\0")
            CONTAINER.pack_into(image, position, magic, version, header_size, len(code[architecture]))
            position = body.stop


def _code_by_architecture(entries: bytes) -> dict[int, bytes]:
    code: dict[int, bytes] = {}
    start = 0
    while start < len(entries):
        header_size, size, architecture = ENTRY.unpack_from(entries, start)
        code[architecture] = code.get(architecture, b"") + entries[start : start + header_size + size]
        start += header_size + size
    return code


def _section(library: Path, name: str) -> tuple[int, int]:
    """Where a section of an ELF file starts and ends, in bytes."""
    words = _run("readelf", "--section-headers", "--wide", library).split()
    _kind, _address, offset, size = words[words.index(name) + 1 :][:4]
    return int(offset, 16), int(offset, 16) + int(size, 16)


def _wheels(cache: Path) -> Path:
    folder = cache / f"wheels-{RELEASE}"
    if not folder.exists():
        with staged(folder) as draft:
            wanted = (f"transformer-engine=={RELEASE}", f"transformer-engine-cu13=={RELEASE}")
            platform = ("--only-binary=:all:", "--platform=manylinux_2_28_x86_64")
            _run(sys.executable, "-m", "pip", "download", "--no-deps", *platform, "--dest", draft, *wanted)
    return folder


def _extension(cache: Path, jobs: int) -> Path:
    built = cache / f"extension-{RELEASE}-torch-{TORCH}.so"
    if not built.exists():
        # An interrupted build goes on from the object files that it left here.
        work = cache / f"build-{RELEASE}-torch-{TORCH}"
        python = _build_environment(work / "venv")
        with staged(built) as draft:
            _compile(python, _source(python, work / "source"), draft, jobs)
        shutil.rmtree(work)
    return built


def _build_environment(folder: Path) -> Path:
    """A Python with the torch that the extension will be loaded into."""
    uv = os.environ.get("UV") or "uv"
    _run(uv, "venv", "--allow-existing", "--seed", "--python", PYTHON, folder)
    _run(uv, "pip", "install", "--python", folder, f"torch=={TORCH}", "setuptools", "wheel", *CUDA_HEADERS)
    return folder / "bin/python"


def _source(python: Path, folder: Path) -> Path:
    if not folder.exists():
        with staged(folder) as draft, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            options = ("--no-deps", "--no-build-isolation", "--no-binary=:all:", "--dest", scratch)
            _run(python, "-m", "pip", "download", *options, f"transformer-engine-torch=={RELEASE}")
            with tarfile.open(next(Path(scratch).iterdir())) as source:
                source.extractall(scratch, filter="data")
            Path(scratch, f"transformer_engine_torch-{RELEASE}").rename(draft)
    return folder


def _compile(python: Path, source: Path, output: Path, jobs: int) -> None:
    """Compile without the extension's setup.py, which tries a download first and needs a CUDA toolkit."""
    paths = "import sysconfig; print(sysconfig.get_path('purelib'), sysconfig.get_path('include'), sep='\\n')"
    packages, python_headers = map(Path, _run(python, "-c", paths).splitlines())
    includes = [
        python_headers,
        *(packages / "torch/include" / part for part in ("", "torch/csrc/api/include")),
        *(packages / "nvidia" / part for part in ("cu13/include", "cu13/include/cccl")),
        *(packages / "nvidia" / part for part in ("cudnn/include", "nccl/include")),
        *(source / "common_headers" / part for part in ("", "common", "common/include")),
        source / "csrc",
    ]
    compiler = [
        *("g++", "-std=c++17", "-O2", "-w", "-fPIC", "-fvisibility=hidden"),
        *("-DTORCH_EXTENSION_NAME=transformer_engine_torch", "-DTORCH_API_INCLUDE_EXTENSION_H"),
        *(f"-I{folder}" for folder in includes),
    ]

    def compiled(file: Path, suffix: str, *options: str | Path) -> Path:
        result = file.with_name(file.name + suffix)
        if not result.exists():
            with staged(result) as draft:
                _run(*compiler, *options, file, "-o", draft)
        return result

    # Most of each file's time goes to torch's headers, so they are parsed once for all.
    shared = source / "torch_headers.h"
    shared.write_text("#include <torch/extension.h>\n#include <ATen/cuda/CUDAContext.h>\n")
    compiled(shared, ".gch", "-x", "c++-header")
    files = sorted((source / "csrc").rglob("*.cpp"))
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda file: compiled(file, ".o", "-c", "-include", shared), files)
        objects = list(track(results, "Compiling Transformer Engine's extension", total=len(files)))
    torch = (f"-L{packages}/torch/lib", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python")
    _run("g++", "-shared", "-s", *objects, "-Wl,--no-as-needed", *torch, "-o", output)


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        program = Path(command[0]).name
        raise DirgeoError(f"{program} failed while building Transformer Engine:\n{result.stderr[-2000:]}")
    return result.stdout
