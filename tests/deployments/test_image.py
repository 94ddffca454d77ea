"""The image's install lines. No test builds the image."""

import re
import sys

import pytest

from tests.running import ROOT, command

DOCKERFILE = (ROOT / "deployments/Dockerfile").read_text().replace("\\\n", "")


def test_the_image_has_the_verbs_that_nccl_needs_and_the_fused_scans():
    packages = re.search(r"apt-get install ([^&]*)", DOCKERFILE)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)
    assert "fla" in re.search(r"/source\[(.*)\]", DOCKERFILE)[1].split(",")


@pytest.mark.verify
def test_the_images_command_for_flashinfers_kernels_works_without_a_gpu():
    arguments = re.search(r"^RUN .*python (.*download-kernels)$", DOCKERFILE, re.M)[1].split()
    done = command(sys.executable, *arguments, "--dry-run", PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    assert done.status == 0, done.err
    assert "flashinfer-cubin==" in done.out and "flashinfer-jit-cache==" in done.out
