"""Writes the bundle: `python -m benchmarks.gpu_bundle.build FOLDER`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 64 * 2**20
SOURCE_FOLDERS = ("rl_core", "benchmarks/gpu_bundle", "tests/pretend_gpu/device")
SOURCE_FILES = ("LICENSE", "benchmarks/__init__.py", "tests/__init__.py", "tests/random_models.py", "tests/routes.py")
PACKAGES = (
    "annotated-types",
    "einops",
    "megatron-core",
    "psutil",
    "pydantic",
    "pydantic-core",
    "pydantic-settings",
    "python-dotenv",
    "typing-extensions",  # torch brings one, which may be too old for pydantic.
    "typing-inspection",
)
"""What the trainer imports, less what torch and transformers bring. `constraints.txt` has the versions."""


def build(folder: Path) -> int:
    """Replaces an earlier bundle in `folder`, and returns the new one's size in bytes."""
    if folder.exists() and any(folder.iterdir()) and not (folder / "COMMIT").exists():
        sys.exit(f"{folder} holds files and is not a bundle. Name another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / "bundle"
        _copy_source(draft / "source")
        _install_packages(draft / "packages")
        shutil.copy(Path(__file__).with_name("run.py"), draft)
        (draft / "COMMIT").write_text(_commit())
        size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
        if size > MOST_BYTES:
            sys.exit(f"The bundle would take {size / 2**20:.1f} MiB, and the limit is {MOST_BYTES / 2**20:g}.")
        if folder.exists():
            shutil.rmtree(folder)
        shutil.copytree(draft, folder)
    return size


def _copy_source(target: Path) -> None:
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, target / name)


def _install_packages(target: Path) -> None:
    """Unpacks the wheels for the GPU's machine, which need not resemble this one."""
    install = [str(Path(sys.executable).with_name("uv")), "pip", "install", "--quiet", "--python", sys.executable]
    platform = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28", "--only-binary=:all:"]
    options = ["--no-deps", f"--constraint={ROOT / 'constraints.txt'}", f"--target={target}"]
    subprocess.run([*install, *platform, *options, *PACKAGES], check=True)


def _commit() -> str:
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return described.stdout or "unknown\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the folder that checks and times the trainer on a GPU.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"Wrote {build(folder) / 2**20:.1f} MiB. On the GPU's machine, run: python3 {folder / 'run.py'}")
