"""Estimates the host memory that saving or loading a checkpoint adds on the node of the recipe `qwen3-8b`.

The recipe's eight ranks run on the CPU, and save and load a real checkpoint. Their model has Qwen3-8B's layers at a
fraction of the width, and the limits on a piece and a file shrink with it. A rank's estimate is the sum of:

- the peak bytes of the floating-point tensors that it makes, scaled up by the ratio of the models' sizes;
- the growth of its peak resident memory, not scaled, for plans and metadata, which do not depend on the width;
- when saving in the foreground, its largest file, scaled up, which a GPU rank copies to the host before it writes.

The node's estimate assumes that all ranks peak at once. It leaves out the page cache, which the kernel can reclaim.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.config.loading import load_recipe
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerSpec
from rl_core.trainer.state import checkpoint_files

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_RECIPE = "qwen3-8b"
_WIDTHS = {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128, "vocab_size": 151936}
_COUNTS = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_NARROWING = 16
_SCALE = _NARROWING**2
"""Each matrix of Qwen3-8B has this many times the elements of the measured model's."""


class NewTensors(TorchDispatchMode):
    """Finds the peak bytes of the floating-point tensors that the block makes. Views of older ones do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _storages((args, kwargs))
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - given:
            self._sizes[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _storages(values: Any) -> set[Any]:
    tensors = [value for value in tree_leaves(values) if type(value) in _PLAIN_TENSORS]
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_floating_point()}


def measure_checkpoint() -> dict[str, float]:
    """Returns the estimates in GB. `checkpoint_host_gb` is the largest of those for each way to save and to load."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        widths = {key: width // _NARROWING for key, width in _WIDTHS.items()}
        config = AutoConfig.for_model("qwen3", **widths, **_COUNTS, tie_word_embeddings=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / "model")
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "benchmarks.gpu_plan.checkpoint", name]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], stdout=sys.stderr, check=True)
        ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    node = {part: sum(rank[part] for rank in ranks) / 1e9 for part in ranks[0]}
    saving = node["save"] + node["staging"]
    return {
        "checkpoint_host_gb": max(node["snapshot"], saving, node["load"]),
        "checkpoint_snapshot_gb": node["snapshot"],
        "checkpoint_save_gb": saving,
        "checkpoint_staging_gb": node["staging"],
        "checkpoint_load_gb": node["load"],
    }


def _run_rank(rank: int, size: int, folder: Path) -> None:
    recipe = load_recipe(_RECIPE, [f"policy.model_name={folder / 'model'}"])
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=1)
    checkpoint_files.PIECE_BYTES //= _SCALE
    checkpoint_files.FILE_BYTES //= _SCALE
    join = partial(dist.init_process_group, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    with patch.object(dist, "init_process_group", join):
        trainer = MegatronTrainer(spec, torchrun=True)
    with closing(trainer):
        trainer.step()  # This gives Adam its state, which is on the GPU in a real run.
        saved = folder / "checkpoint"
        added = {"save": _added_bytes(partial(trainer.save, saved)), "load": _added_bytes(partial(trainer.load, saved))}
        added["snapshot"] = _added_bytes(lambda: trainer.snapshot() or trainer.save_snapshot(folder / "snapshot"))
        added["staging"] = _SCALE * max(path.stat().st_size for path in saved.glob(f"__{rank}_*.distcp"))
        (folder / f"rank-{rank}.json").write_text(json.dumps(added))
        dist.barrier()


def _added_bytes(work: Callable[[], None]) -> int:
    """Returns the memory that `work` would add to a rank of the full model."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak to its present size.
    before = _peak_resident_bytes()
    tensors = NewTensors()
    with tensors:
        work()
    return _SCALE * tensors.peak + _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


if __name__ == "__main__":
    node_size = load_recipe(_RECIPE).cluster.gpus_per_node
    # Forked ranks share this process's imports, which take longer than the work.
    start_processes(_run_rank, (node_size, Path(sys.argv[1])), node_size, start_method="fork")
