"""Loads models with vLLM's own loader, one rank after another in this process: `python -m ... CASES_FILE`.

Beside that file it writes, for each case, the checksums that a server would report, after its start and after a reload.
"""

import gc
import json
import sys
from pathlib import Path

import winnow_vllm_cpu.worker  # noqa: F401
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests


def engine_config(arguments):
    (architecture,) = json.loads(Path(arguments["model"], "config.json").read_text())["architectures"]
    # vLLM would otherwise start a process to inspect the class.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    return EngineArgs(**arguments).create_engine_config()


def become(rank, ranks):
    """Loading needs no collective, so a group of one may claim to be any rank of a larger one."""
    for group in (parallel_state.get_tp_group(), parallel_state.get_ep_group()):
        group.world_size = ranks
        group.rank_in_group = rank


def reports(arguments, newer_folder):
    started = {}
    reloaded = {}
    config = engine_config(arguments)
    for rank in range(arguments["tensor_parallel_size"]):
        config.compilation_config.static_forward_context.clear()  # It holds the previous rank's layers.
        config.model_config.model = arguments["model"]
        become(rank, arguments["tensor_parallel_size"])
        prefix = f"dp0:pp0:pcp0:tp{rank}:"
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
            started |= {prefix + name: digest for name, digest in compute_tensor_digests(model).items()}
            reload_weights(config, model, None, newer_folder, True)
        reloaded |= {prefix + name: digest for name, digest in compute_tensor_digests(model).items()}
    return started, reloaded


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
