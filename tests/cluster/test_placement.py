import pytest

from rl_core import BadInput
from rl_core.cluster.jobs import placed_here
from rl_core.config.loading import load_recipe


@pytest.fixture
def in_job(monkeypatch):
    for name, value in {"JOB_ID": "7", "JOB_NUM_NODES": "4", "GPUS_ON_NODE": "8"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)


def test_a_slurm_job_gives_the_sizes_that_the_recipe_leaves_out(in_job):
    cluster = placed_here(load_recipe("smoke", ["cluster={launcher: slurm, address: 10.0.0.1}"])).cluster
    assert (cluster.num_nodes, cluster.gpus_per_node, cluster.launcher[0]) == (4, 8, "srun")
    with pytest.raises(BadInput, match="num_nodes is 2, and the Slurm job has 4"):
        placed_here(load_recipe("smoke", ["cluster={launcher: slurm, num_nodes: 2}"]))


def test_the_slurm_launcher_is_refused_outside_a_job(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(BadInput, match="this is not a Slurm job"):
        placed_here(load_recipe("smoke", ["cluster.launcher=slurm"]))


@pytest.mark.parametrize(("settings", "address"), [("{}", "127.0.0.1"), ("{trainer_pool: nodes}", "10.1.2.3")])
def test_a_pod_uses_its_address_only_for_engines_in_other_pods(monkeypatch, settings, address):
    monkeypatch.setenv("POD_IP", "10.1.2.3")
    assert placed_here(load_recipe("smoke", [f"cluster={settings}"])).cluster.address == address


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-397b"])
def test_other_nodes_are_not_sent_to_the_default_address(monkeypatch, name):
    monkeypatch.setenv("GYM_PYTHON", "python")
    by_ssh = "cluster.launcher=[ssh, 'gpu-{node}']"
    with pytest.raises(BadInput, match=r"cannot reach 127\.0\.0\.1\. Set cluster\.address"):
        placed_here(load_recipe(name, [by_ssh]))
    for settings in (
        [by_ssh, "cluster.address=192.0.2.1"],
        [by_ssh, "cluster.address=localhost"],
        ["cluster.launcher=[]"],
    ):
        recipe = load_recipe(name, settings)
        assert placed_here(recipe).cluster == recipe.cluster
