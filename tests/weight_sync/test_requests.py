"""What Winnow asks of the servers, checked against vLLM's own NCCL classes without starting a server."""

import json
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from rl_core.generator.protocol import Sharding
from rl_core.generator.vllm.inspection import ServerShape
from rl_core.trainer.protocol import Sender, TensorSpec
from rl_core.trainer.state.broadcast import open_engine
from rl_core.weight_sync import nccl
from tests.weight_sync import gloo

pytestmark = pytest.mark.vllm

SERVERS = {"a": ServerShape(2, Sharding(2)), "b": ServerShape(1, Sharding(1)), "c": ServerShape(4, Sharding(2, data=2))}
SHAPES = [{"embedding": [37, 9], "norm": [3]}, {"bias": [5], "matrix": [11, 13], "output": [37, 9]}]


class Recorder:
    """Stands in for a sender's communicator, and keeps the buckets that it sends."""

    device = torch.device("cpu")

    def __init__(self, rank):
        self.rank = rank
        self.sent = []

    def broadcast(self, tensor, src):
        if src == self.rank:
            self.sent.append(tensor.clone())


@pytest.fixture
def exchange(monkeypatch):
    """Runs vLLM's sending engine for two stages. The client records what that engine would ask of a server."""
    from vllm.distributed.weight_transfer import nccl_engine

    gloo.install(assign=lambda owner, name, value: monkeypatch.setattr(owner, name, value))
    recorders = [Recorder(0), Recorder(1)]
    monkeypatch.setattr(nccl_engine, "open_trainer_endpoint", lambda settings, rank: recorders[rank])
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 256)
    weights = [{name: torch.randn(shape).bfloat16() for name, shape in stage.items()} for stage in SHAPES]
    senders = []
    for stage, shapes in enumerate(SHAPES):
        tensors = [TensorSpec(name=name, dtype="bfloat16", shape=shape) for name, shape in shapes.items()]
        senders.append(Sender(stage=stage, tensors=tensors, rendezvous=("127.0.0.1", 1234)))
    request = nccl.plan_broadcast(senders, list(SERVERS.values()))
    client = Mock()
    for stage, tensors in enumerate(weights):
        open_engine(request, stage, tensors.items, client).send_weights()
    return SimpleNamespace(request=request, client=client, weights=weights, recorders=recorders)


def as_json(value):
    return json.loads(json.dumps(value))


def test_the_requests_parse_to_what_vllms_own_sender_would_ask(exchange):
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferInitInfo, NCCLWeightTransferUpdateInfo

    (joining,) = exchange.client.init_weight_transfer_engine.call_args.args
    ours = as_json(nccl.join_requests(exchange.request, SERVERS)["a"])
    assert NCCLWeightTransferInitInfo(**ours) == NCCLWeightTransferInitInfo(**joining)
    expected = [NCCLWeightTransferUpdateInfo(**call.args[0]) for call in exchange.client.update_weights.call_args_list]
    updates = as_json(nccl.update_requests(exchange.request))
    assert [NCCLWeightTransferUpdateInfo(**update) for update in updates] == expected


def test_senders_and_workers_fill_the_group_exactly(exchange):
    from vllm.distributed.weight_transfer.nccl_common import _worker_group_rank

    ranks = [0, 1]
    for url, joining in nccl.join_requests(exchange.request, SERVERS).items():
        size = SERVERS[url].sharding.tensor
        for worker in range(SERVERS[url].workers):
            place = SimpleNamespace(data_parallel_index=worker // size, world_size=size, rank=worker % size)
            ranks.append(_worker_group_rank(joining["rank_offset"], place))
    assert ranks == list(range(exchange.request.group_size))


def test_a_worker_cuts_the_buckets_where_the_senders_do(exchange, monkeypatch):
    from vllm.distributed.weight_transfer import nccl_engine

    def receive(tensor, src):
        bucket = exchange.recorders[src].sent.pop(0)
        assert tensor.shape == bucket.shape
        tensor.copy_(bucket)

    assert all(len(recorder.sent) > 2 for recorder in exchange.recorders)
    monkeypatch.setattr(nccl_engine, "worker_init_process_group", lambda *_: SimpleNamespace(broadcast=receive))
    loaded = {}
    worker = nccl_engine.NCCLWeightTransferEngine(None, Mock(), torch.device("cpu"), Mock(load_weights=loaded.update))
    worker.init_transfer_engine(worker.parse_init_info(as_json(nccl.join_requests(exchange.request, SERVERS)["c"])))
    for update in as_json(nccl.update_requests(exchange.request)):
        worker.update_weights(update)
    assert not any(recorder.sent for recorder in exchange.recorders)
    torch.testing.assert_close(loaded, exchange.weights[0] | exchange.weights[1], rtol=0, atol=0)


def test_a_rank_imports_without_vllm():
    script = "import sys; sys.modules['vllm'] = None; import rl_core.trainer.ranks.rank, rl_core.weight_sync.nccl"
    subprocess.run([sys.executable, "-c", script], check=True)
