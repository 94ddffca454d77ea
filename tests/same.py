"""`make same BASE=COMMIT`: trains `smoke` at that commit and in the working tree, and compares the two runs.

A refactor must leave every ledger cell, every metric but the timings, and every weight the same to the last bit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from rl_core.store.folder import RunFolder
from tests.running import ROOT, rows

# `-P` keeps the working directory off the import path, so PYTHONPATH alone decides which tree runs.
PYTHON = [sys.executable, "-P"]


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot read the commit {commit}.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def train(tree, home, overrides):
    """Each tree gets a home of its own, so that it also builds its own tiny model and prepares its own data."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WINNOW_", "PREFECT_"))}
    environment = inherited | {"PYTHONPATH": str(tree), "WINNOW_HOME": str(home), "MLFLOW_TRACKING_URI": ""}
    imported = subprocess.check_output(
        [*PYTHON, "-c", "import flows; print(flows.__file__)"], env=environment, text=True
    )
    if not Path(imported.strip()).is_relative_to(tree):
        sys.exit(f"Python imports {imported.strip()}, and not the code in {tree}.")
    command = [*PYTHON, "-m", "deployments.cli", "train", "smoke", *overrides, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Training failed in {tree}:\n{done.stderr[-3000:]}")
    return RunFolder(Path(json.loads(done.stdout)["run_dir"]))


def ledger_cells(run):
    """Values are compared as text, so that NaN equals NaN."""
    return {
        f"step {row['step']}, row {row['row']}, {column}": repr(value)
        for row in rows(run)
        for column, value in row.items()
    }


def metric_values(run):
    return {
        f"step {step['step']}, {name}": "measured" if name.startswith(("timing/", "system/")) else repr(value)
        for step in run.journal.history()
        for name, value in step.items()
    }


def weight_bytes(run):
    return {
        name: (tensor.dtype, tensor.shape, tensor.double().numpy().tobytes())
        for file in run.final.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def compare(base, new):
    """Prints a line for the ledger, the metrics and the weights. Returns whether all three are the same."""
    same = True
    for part, read in {"ledger cells": ledger_cells, "metrics": metric_values, "tensors": weight_bytes}.items():
        before = read(base)
        after = read(new)
        differing = [key for key in before | after if before.get(key) != after.get(key)]
        if differing:
            print(f"  {len(differing):,} of {len(before | after):,} {part} DIFFER. The first: {differing[0]}")
        else:
            print(f"  All {len(before):,} {part} are the same.")
        same = same and bool(before) and not differing
    return same


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("overrides", nargs="*", help="settings for both runs")
    arguments = parser.parse_args()
    base_tree = check_out(arguments.base, scratch / "base")
    results = []
    for ranks in (1, 2):
        print(f"With cluster.gpus_per_node={ranks}:", flush=True)
        overrides = [f"cluster.gpus_per_node={ranks}", *arguments.overrides]
        base = train(base_tree, scratch / "base-home", overrides)
        new = train(ROOT, scratch / "new-home", overrides)
        results.append(compare(base, new))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(Path(folder)) else 1)
