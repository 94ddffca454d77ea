import shutil

import pytest

from rl_core.run.pins import pinned_recipe
from rl_core.store.folder import RunFolder
from tests.builders import smoke

COMMIT = "3" * 40
ON_THE_HUB = "data.train={data_path: null, dataset_name: team/rows}"


@pytest.mark.parametrize(("asked", "used"), [("null", COMMIT), ("v2", "v2")])
def test_a_dataset_keeps_its_commit_unless_another_revision_is_asked_for(gated_run, tmp_path, asked, used):
    run = RunFolder(shutil.copytree(gated_run.path, tmp_path / "run"))
    report = run.manifest.datasets[0].model_copy(update={"source": "team/rows", "revision": COMMIT})
    run.write_manifest(run.manifest.model_copy(update={"datasets": [report]}))
    run.write_recipe(smoke(ON_THE_HUB))
    (dataset,) = pinned_recipe(smoke(ON_THE_HUB, f"data.train.revision={asked}"), run).data.train
    assert dataset.revision == used
