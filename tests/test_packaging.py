"""Installs as users make them. The dependencies are this environment's; `make verify` also installs them afresh."""

import json
import re
import shlex
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest

from tests.deployments.stack import winnow_up
from tests.running import ROOT, command

pytestmark = pytest.mark.verify

UV = Path(sys.executable).with_name("uv")


def succeed(*arguments, **options):
    done = command(*arguments, **options)
    assert done.status == 0, done.err
    return done


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("install"), f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        succeed(UV, "build", "--wheel", "--out-dir", folder, ROOT)
        (source,) = folder.glob("*.whl")
    succeed(UV, "venv", "--python", sys.executable, folder / "env")
    succeed(UV, "pip", "install", "--python", folder / "env/bin/python", "--no-deps", source)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    where = succeed(folder / "env/bin/python", "-P", "-c", "import flows; print(flows.__file__)").out
    assert where.startswith(str(packages))
    return folder / "env/bin/winnow"


@pytest.mark.parametrize("own_files", [[], ["flows/__init__.py", "tasks.py"]], ids=["empty", "own modules"])
def test_training_and_a_deployment_run_from_any_folder(installed, own_files, tmp_path):
    for name in own_files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise RuntimeError('not Winnow')")
    assert succeed(installed, "--version").out.startswith("winnow 0.")
    trained = succeed(installed, "train", "smoke", "--json", cwd=tmp_path, WINNOW_HOME="", PREFECT_API_URL="")
    assert Path(json.loads(trained.out)["run_dir"], "report.html").is_relative_to(tmp_path / ".winnow")
    assert Path(json.loads(trained.out)["run_dir"], "report.html").exists()
    with winnow_up(tmp_path / ".winnow", tmp_path, program=installed) as up:
        assert (state := up.ending(up.start("grpo/cpu", recipe="smoke"))).is_completed(), state.message


def test_the_images_install_command_resolves_from_its_build_context(tmp_path):
    """No container runtime is needed for this much. uv builds Winnow's wheel, and installs nothing."""
    ignored = (ROOT / "deployments/Dockerfile.dockerignore").read_text().split()
    shutil.copytree(ROOT, tmp_path / "source", ignore=lambda folder, _: ignored if Path(folder) == ROOT else [])
    dockerfile = (
        (ROOT / "deployments/Dockerfile").read_text().replace("\\\n", "").replace("/source", f"{tmp_path}/source")
    )
    install = shlex.split(re.search(r"uv (pip install .*)", dockerfile)[1])
    succeed(UV, "venv", "--python", sys.executable, tmp_path / "env")
    options = [part for part in install if part not in ("--system", "--no-cache")]
    plan = succeed(UV, *options, "--dry-run", "--python", tmp_path / "env/bin/python").err
    assert all(
        f" + {package}" in plan
        for package in ("winnow-rl", "vllm==", "megatron-core==", "prefect==", "datasets==", "fla-core==")
    )
    succeed(UV, "build", "--wheel", "--out-dir", tmp_path, tmp_path / "source")
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {"deployments/pod.py", "deployments/pools/kubernetes.yaml"} <= set(wheel.namelist())
