"""Starts Winnow's trainer on a workload, and reads its tensors."""

from contextlib import closing
from importlib.util import find_spec

from torch import Tensor

from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.workloads import LOSS, Workload
from rl_core.config.policy import Optimizer, Policy
from rl_core.trainer.kernels.choice import FAST_PATHS
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerSpec

type Tensors = dict[str, Tensor]


def open_trainer(
    workload: Workload,
    *,
    kernels: str = "auto",
    precision: str = "bfloat16",
    pack_size: int | None = None,
    optimizer: Optimizer | None = None,
) -> closing[MegatronTrainer]:
    """With `auto`, a fast path that fails leaves the others to be measured. `require_kernels` reports it."""
    settings = {
        "model_name": str(workload.model_folder()),
        "precision": precision,
        "kernels": kernels,
        "sequence_packing": {"train_mb_tokens": pack_size or workload.pack_sizes[-1]},
        "megatron_cfg": {"optimizer": optimizer or Optimizer()},
        "router_replay": {"enabled": workload.routes is not None},
        "generation": {"temperature": workload.temperature},
    }
    return closing(MegatronTrainer(TrainerSpec(policy=Policy.model_validate(settings), loss=LOSS, total_updates=100)))


def require_kernels(trainer: MegatronTrainer, result: Result) -> None:
    """Fails the check unless the trainer uses every fast path that can serve it here, or none if it is plain."""
    info = trainer.info()
    for name in info.kernels:
        path = FAST_PATHS[name]
        can_run = trainer.model.dtype in path.gpu_dtypes and bool(find_spec(path.package))
        is_fused = can_run and trainer.spec.policy.kernels != "plain"
        reason = info.kernel_fallbacks.get(name, "no proof failed")
        problem = f"The trainer's {name} is {info.kernels[name]}: {reason}."
        result.require((info.kernels[name] == "fused") == is_fused, problem)


def weights_of(trainer: MegatronTrainer) -> Tensors:
    return {name: tensor.clone() for name, tensor in trainer.named_weights()}


def gradient_of(trainer: MegatronTrainer) -> Tensors:
    """Leaves out the routers' biases, which have none."""
    tensors = trainer.weights.export(gradient=True)
    return {name: tensor.clone() for name, tensor in tensors if not name.endswith("e_score_correction_bias")}
