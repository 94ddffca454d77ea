"""Loads models with vLLM's own loader, one rank after another in this process: `python -m ... CASES_FILE`.

Beside that file it writes, for each case, the checksums that a server would report, after its start and after a reload.
"""

import gc
import json
import sys
from itertools import chain, starmap
from pathlib import Path
from unittest.mock import Mock

import torch
import winnow_vllm_cpu.worker  # noqa: F401
from safetensors.torch import load_file
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

from rl_core.vllm_plugin.buckets import describe_tensor, fill_buckets
from rl_core.vllm_plugin.shared_buffer import SharedBuffer, place_of
from rl_core.vllm_plugin.worker import Bucket, IpcEngine, Offer, WinnowExtension

BUCKET_BYTES = 30_001


def engine_config(arguments):
    settings = json.loads(Path(arguments["model"], "config.json").read_text()) | arguments.get("hf_overrides", {})
    (architecture,) = settings["architectures"]
    # vLLM would otherwise start a process to inspect the class.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    return EngineArgs(**arguments).create_engine_config()


def become(rank, ranks):
    """Loading needs no collective, so a group of one may claim to be any rank of a larger one."""
    for group in (parallel_state.get_tp_group(), parallel_state.get_ep_group()):
        group.world_size = ranks
        group.rank_in_group = rank


def reports(arguments, newer_folder):
    """Returns SHA-256 at the start, and both kinds after newer weights have come as they do in a run."""
    started = {}
    reloaded = {}
    fingerprints = {}
    config = engine_config(arguments)
    for rank in range(arguments["tensor_parallel_size"]):
        config.compilation_config.static_forward_context.clear()  # It holds the previous rank's layers.
        config.model_config.model = arguments["model"]
        become(rank, arguments["tensor_parallel_size"])
        prefix = f"dp0:pp0:pcp0:tp{rank}:"
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
            started |= {prefix + name: digest for name, digest in compute_tensor_digests(model).items()}
            if config.weight_transfer_config:
                load_by_ipc(config, model, newer_folder)
            else:
                reload_weights(config, model, None, newer_folder, True)
        reloaded |= {prefix + name: digest for name, digest in compute_tensor_digests(model).items()}
        worker = Mock(get_model=Mock(return_value=model), _weight_checksum_prefix=Mock(return_value=prefix))
        fingerprints |= WinnowExtension.winnow_fingerprints(worker)
    return started, reloaded, fingerprints


def load_by_ipc(config, model, folder):
    device = torch.device("cpu")
    tensors = {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}
    buffer = SharedBuffer(BUCKET_BYTES, device)
    engine = IpcEngine(config.weight_transfer_config, config, device, model)
    engine.init_transfer_engine(
        Offer(list(starmap(describe_tensor, tensors.items())), {place_of(device): buffer.handle})
    )
    engine.start_weight_update()
    for number, _ in enumerate(chain(fill_buckets(tensors.values(), buffer.bytes), ["the last"])):
        engine.receive_weights(Bucket(number))
    engine.finish_weight_update()


def main(cases_file):
    cases = json.loads(cases_file.read_text())
    mixture = next(case["arguments"] for case in cases if case["arguments"].get("moe_backend"))
    alone = engine_config(mixture | {"tensor_parallel_size": 1})  # Only a mixture gets a group for its experts.
    with set_current_vllm_config(alone):
        parallel_state.init_distributed_environment(1, 0, f"file://{cases_file}.store", 0, backend="gloo")
        parallel_state.initialize_model_parallel()
    gc.freeze()  # vLLM collects garbage after each load, which is slow with all that it has imported.
    cases_file.with_name("reports.json").write_text(json.dumps([reports(**case) for case in cases]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
