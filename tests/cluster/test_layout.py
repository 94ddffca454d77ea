from contextlib import ExitStack
from dataclasses import replace

import pytest

from rl_core import BadInput
from rl_core.cluster import gpus, layout, lease, transport
from rl_core.cluster.jobs import visible_gpus
from rl_core.cluster.layout import Slot, plan_layout
from rl_core.config.policy.parallelism import SplitLimits
from tests.builders import recipe
from tests.running import ASYNC

LIMITS = SplitLimits(layers=4, attention_heads=32, tensor_dimensions={"num_key_value_heads": 8, "vocab_size": 64})
VLLM = "policy.generation.backend=vllm"
NCCL = "policy.generation.weight_transport=nccl"
SERVER = "policy.generation.vllm_cfg"
RESOURCES = "policy.generation.colocated.resources"
APART = ("cluster.gpus_per_node=2", "policy.generation.colocated.enabled=false")


def plan(*overrides, here=8):
    return plan_layout(recipe(*overrides), LIMITS, here)


def test_engines_take_turns_unless_training_is_asynchronous():
    shared = plan(VLLM, "cluster.gpus_per_node=4", "policy.generation.vllm_cfg.tensor_parallel_size=2")
    assert (shared.takes_turns, shared.ranks, shared.servers) == (True, 4, [Slot(0, (0, 1)), Slot(0, (2, 3))])
    apart = plan(VLLM, *ASYNC, "cluster.gpus_per_node=4")
    assert (apart.takes_turns, apart.trainer, apart.servers) == (False, [Slot(0, (0, 1, 2))], [Slot(0, (3,))])


def test_with_pools_the_cluster_is_the_trainers_and_each_server_is_a_job():
    pools = "cluster={num_nodes: 2, gpus_per_node: 8, trainer_pool: a, generator_pool: b}"
    placed = plan(pools, "policy.generation.colocated.resources.gpus_per_node=2", here=1)
    assert (placed.takes_turns, placed.ranks, placed.servers) == (False, 16, [Slot(0, (0,))] * 2)


def test_a_server_spans_whole_nodes_of_the_cluster():
    nodes = "cluster={num_nodes: 4, gpus_per_node: 4, launcher: [ssh]}"
    whole = (0, 1, 2, 3)
    shared = plan(VLLM, nodes, f"{SERVER}.tensor_parallel_size=8")
    assert (shared.servers, shared.nodes_per_server, shared.server_size) == ([Slot(0, whole), Slot(2, whole)], 2, 8)
    apart = plan(VLLM, nodes, f"{SERVER}.tensor_parallel_size=8", *ASYNC)
    assert (apart.servers, apart.trainer) == ([Slot(2, whole)], [Slot(0, whole), Slot(1, whole)])
    with pytest.raises(BadInput, match="span 2 nodes, which must divide generation's 3 nodes"):
        plan(VLLM, nodes, f"{SERVER}.tensor_parallel_size=8", *ASYNC, f"{RESOURCES}.num_nodes=3")
    with pytest.raises(BadInput, match="multiple of a node's 4 GPUs"):
        plan(VLLM, nodes, f"{SERVER}.tensor_parallel_size=6")


def test_on_a_pool_each_node_of_a_server_is_a_job():
    settings = "cluster.generator_pool=b", f"{SERVER}.tensor_parallel_size=8"
    spanning = plan(*settings, f"{RESOURCES}={{num_nodes: 4, gpus_per_node: 4}}")
    assert (spanning.servers, spanning.nodes_per_server) == ([Slot(0, (0, 1, 2, 3))] * 2, 2)
    whole = plan(*settings)
    assert (whole.servers, whole.nodes_per_server) == ([Slot(0, tuple(range(8)))], 1)


@pytest.mark.parametrize(
    ("limits", "expert_size", "message"),
    [
        ({}, 4, "the model has no experts"),
        ({"experts": 8}, 2, r"must be 1 or vllm_cfg.tensor_parallel_size \(4\)"),
        ({"experts": 6}, 4, "must divide the model's 6 experts"),
        ({"experts": 8, "expert_width": 30}, 1, r"expert width \(30\)"),
        ({"key_value_heads": (6,)}, 1, r"num_key_value_heads \(6\), or be a multiple"),
        ({"tensor_dimensions": {"n_groups": 2}}, 1, r"n_groups \(2\)"),
    ],
)
def test_a_server_that_cannot_divide_the_model_is_refused(limits, expert_size, message):
    def config(size):
        return recipe(VLLM, "cluster.gpus_per_node=4", f"{SERVER}={{tensor_parallel_size: 4, {size}}}")

    fitting = replace(LIMITS, experts=8, expert_width=30, key_value_heads=(2,), tensor_dimensions={"vocab_size": 63})
    assert plan_layout(config("expert_parallel_size: 4"), fitting, 4).server_size == 4
    with pytest.raises(BadInput, match=message):
        plan_layout(config(f"expert_parallel_size: {expert_size}"), replace(LIMITS, **limits), 4)


def test_auto_takes_vllm_on_a_gpu_and_says_loudly_if_it_cannot(monkeypatch):
    monkeypatch.setattr(layout, "find_spec", lambda name: True)
    assert (plan().backend, plan(here=0).backend) == ("vllm", "transformers")
    monkeypatch.setattr(layout, "find_spec", lambda name: None)
    assert "FALLING BACK" in plan().warnings[0] and "[vllm]" in plan().warnings[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.gpus_per_node=16"], "this run has 8 GPUs"),
        (["policy.megatron_cfg.tensor_model_parallel_size=2"], "must divide the trainer's 1 ranks"),
        (["cluster.gpus_per_node=3", "policy.megatron_cfg.tensor_model_parallel_size=3"], "num_key_value_heads"),
        (["cluster.gpus_per_node=8", "policy.megatron_cfg.pipeline_model_parallel_size=8"], "4 layers"),
        (["cluster.num_nodes=2"], "cluster.launcher"),
        (ASYNC, "Generation takes all"),
    ],
)
def test_an_impossible_layout_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        plan(VLLM, *overrides)


@pytest.mark.parametrize(
    ("overrides", "here", "message"),
    [
        ([VLLM], 8, "on separate GPUs"),
        (["policy.generation.backend=transformers"], 8, "embedded transformers generator"),
        ([VLLM, *APART], 0, "this host has none"),
        ([VLLM, "cluster.trainer_pool=a"], 0, "this host has none"),
        (["policy.generation.vllm_cfg.urls=[http://gpu-1:8000]"], 8, "Set cluster.address"),
    ],
)
def test_nccl_is_refused_where_it_cannot_work(monkeypatch, overrides, here, message):
    monkeypatch.setattr(transport, "find_spec", lambda name: True)
    plan(*overrides, here=here)
    with pytest.raises(BadInput, match=f"weight_transport is nccl.*{message}"):
        plan(NCCL, *overrides, here=here)


def test_nccl_needs_gpus_and_vllm_only_where_the_engines_run(monkeypatch):
    monkeypatch.setattr(transport, "find_spec", lambda name: True)
    assert plan(VLLM, NCCL, *APART).servers == [Slot(0, (1,))]
    monkeypatch.setattr(transport, "find_spec", lambda name: None)
    assert plan(NCCL, "cluster={trainer_pool: a, generator_pool: b}", here=0).servers
    with pytest.raises(BadInput, match="vLLM in the trainer's environment"):
        plan(NCCL, *APART, "policy.generation.vllm_cfg.command=[vllm]")


def test_a_weights_folder_beside_nccl_gets_a_warning():
    folder = "policy.generation.weights_dir=/weights"
    assert not list(recipe(folder).warnings())
    assert list(recipe(folder, NCCL).warnings()) == [
        "policy.generation.weights_dir has no effect with the nccl transport."
    ]


def test_concurrent_runs_never_get_the_same_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "LOCKS", tmp_path / "locks")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    devices = gpus.host_gpus()
    with ExitStack() as second:
        with ExitStack() as first:
            assert gpus.try_claim(devices, 2, first) == ["4", "5"]
            assert gpus.try_claim(devices, 2, second) is None
            assert gpus.try_claim(devices, 1, second) == ["6"]
        assert gpus.try_claim(devices, 2, second) == ["4", "5"]
    assert visible_gpus((0, 2)) == "4,6"


def test_a_lease_ends_when_it_is_released_or_no_longer_renewed(tmp_path, monkeypatch):
    held, monitor = lease.Lease(tmp_path / "lease"), lease.LeaseMonitor(tmp_path / "lease")
    assert monitor.held()
    held.release()
    assert not monitor.held()
    (tmp_path / "lease").write_text("left by a flow that was killed")
    assert monitor.held()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    assert not monitor.held()


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ([], "ipc"),
        (["cluster={num_nodes: 2, launcher: [ssh], address: 10.0.0.1}"], "ipc"),
        (["policy.generation.weights_dir=/weights"], "folder"),
        (["policy.generation.vllm_kwargs.worker_extension_cls=own.Extension"], "folder"),
        (["policy.generation.vllm_cfg.urls=[http://gpu-1:8000]"], "folder"),
        ([*APART, "cluster.launcher=[srun]"], "folder"),
        (["cluster={trainer_pool: a, generator_pool: b}", "policy.precision=bfloat16"], "patches"),
        (["cluster={trainer_pool: a, generator_pool: b}", "policy.precision=float32"], "folder"),
    ],
)
def test_the_transport_follows_from_where_the_engines_are(overrides, chosen):
    assert plan(VLLM, *overrides).weight_transport == chosen


def test_ipc_is_refused_between_separate_gpus():
    with pytest.raises(BadInput, match=r"weight_transport is ipc, which needs .* the same GPUs"):
        plan(VLLM, *APART, "policy.generation.weight_transport=ipc")
