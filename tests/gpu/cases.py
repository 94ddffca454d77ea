"""The models and batches of the checks, and Winnow's trainer on them. All weights and tokens are random."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor
from transformers import AutoConfig

from benchmarks.gpu.batches import LOSS, Group, random_update
from benchmarks.gpu.models import save_model
from rl_core.config.policy import Policy
from rl_core.config.policy.trainer import Optimizer
from rl_core.system.files import atomic
from rl_core.system.machine import home
from rl_core.trainer.kernels.choice import FAST_PATHS
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerSpec
from tests.trainer.families import BUFFERS

type Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    """By default its ragged batch fills two packs, and has shared prompts and a sequence that shares nothing."""

    model: Path
    groups: Sequence[Group] = (Group(19, [11, 1, 6]), Group(3, [5, 9]), Group(7, [8]))
    temperature: float = 0.7
    pack_tokens: int = 40
    routes: Callable | None = None

    @cached_property
    def update(self):
        vocabulary = AutoConfig.from_pretrained(self.model).get_text_config().vocab_size
        return random_update(self.groups, vocabulary, self.routes)


def model_folder(name):
    folder = home() / "published-shapes" / name
    if not folder.exists():
        with atomic(folder, durable=False) as partial:
            save_model(name, partial)
    return folder


def small_case():
    return Case(model_folder("tiny-qwen3-0.6b"))


def timed_case(tiny):
    """Returns the model and the batch of the benchmark's `dense`."""
    if tiny:
        return Case(model_folder("tiny-qwen3-0.6b"), [Group(8, [8] * 3)] * 2, temperature=1.0, pack_tokens=64)
    return Case(model_folder("qwen3-0.6b"), [Group(512, [512] * 16)] * 4, temperature=1.0, pack_tokens=17408)


def open_trainer(case, *, kernels="auto", precision="bfloat16", optimizer=None):
    settings = {
        "model_name": str(case.model),
        "precision": precision,
        "kernels": kernels,
        "sequence_packing": {"train_mb_tokens": case.pack_tokens},
        "megatron_cfg": {"optimizer": optimizer or Optimizer()},
        "router_replay": {"enabled": case.routes is not None},
        "generation": {"temperature": case.temperature},
    }
    return closing(MegatronTrainer(TrainerSpec(policy=Policy.model_validate(settings), loss=LOSS, total_updates=100)))


def assert_kernels(trainer):
    """The trainer must use every fast path that can serve it here, or none if it is plain."""
    info = trainer.info()
    assert info.kernel_fallbacks == {}
    for name, choice in info.kernels.items():
        path = FAST_PATHS[name]
        can_run = trainer.model.dtype in path.gpu_dtypes and bool(find_spec(path.package))
        assert (choice == "fused") == (can_run and trainer.spec.policy.kernels != "plain"), f"{name} is {choice}"


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.named_weights()}


def gradient_of(trainer):
    """Leaves out the buffers, which have none."""
    tensors = trainer.weights.export(gradient=True)
    return {name: tensor.clone() for name, tensor in tensors if not name.endswith(BUFFERS)}
