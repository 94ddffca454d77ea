"""The interface of the trainer. Arguments and results are serialisable, so a trainer may live in other processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from rl_core.algorithm.updates import Tokens, Update
from rl_core.config.algorithm import Loss
from rl_core.config.objectives.sections import Distillation, Dpo
from rl_core.config.policy import Policy, Precision
from rl_core.config.recipe import Recipe
from rl_core.generator.protocol import ChecksumRequest
from rl_core.samples.sample import Floats

type Logprobs = dict[int, Floats]
"""The logprobs of each sequence, by its row number in the batch. `split_logprobs` says what the policy's hold."""


class TrainerSpec(BaseModel, frozen=True):
    """All that a rank needs to build its part of the trainer."""

    policy: Policy
    loss: Loss
    total_updates: int
    """The length of the learning-rate schedule, unless the recipe sets one."""
    dpo: Dpo | None = None
    distillation: Distillation | None = None

    @classmethod
    def of(cls, recipe: Recipe, total_updates: int) -> "TrainerSpec":
        return cls(
            policy=_without_server_secrets(recipe.policy),
            loss=recipe.loss,
            total_updates=total_updates,
            dpo=recipe.dpo and recipe.dpo.model_copy(update={"gates": {}}),
            distillation=recipe.distillation,
        )

    @property
    def has_reference(self) -> bool:
        return bool(self.dpo or self.loss.reference_policy_kl_penalty)


def _without_server_secrets(policy: Policy) -> Policy:
    """Drops the settings that reach or start vLLM. They may hold credentials, and ranks read their spec from a file."""
    servers = policy.generation.vllm_cfg.model_copy(update={"urls": [], "command": None})
    generation = policy.generation.model_copy(update={"vllm_cfg": servers, "vllm_kwargs": {}})
    return policy.model_copy(update={"generation": generation})


@dataclass(frozen=True)
class OptimizerStep:
    grad_norm: float
    """The norm of the gradient before clipping. If it is not finite, the step changed nothing."""
    lr: float
    metrics: dict[str, float] = field(default_factory=dict)
    """How a mixture routed the gradient's tokens, and how well LoRA's adapters merge."""


class TrainerInfo(BaseModel, frozen=True):
    """What the trainer chose on its own hosts, which the flow's host may not resemble."""

    precision: Precision
    hardware: str
    kernels: dict[str, str] = {}
    """For each fast path, `fused` or `plain`."""
    kernel_fallbacks: dict[str, str] = {}
    """For each fast path that failed its check at the start, the reason."""
    free_gib: float | None = None
    """The memory that was free as the trainer started, on the GPU that had the least."""


class TensorSpec(BaseModel, frozen=True):
    """Describes a whole tensor, under its Hugging Face name."""

    name: str
    dtype: str
    shape: list[int]


class Sender(BaseModel, frozen=True):
    """Describes the rank that sends one pipeline stage's weights to the generator."""

    stage: int
    tensors: list[TensorSpec]
    rendezvous: tuple[str, int] | None
    """The first stage's sender gives its host and a free port, at which the others can meet it."""


class Broadcast(BaseModel, frozen=True):
    """Asks the trainer to send its weights to the generator's processes."""

    host: str
    port: int
    group_size: int
    """It counts a sender for each stage, and every worker of every server."""
    stages: list[list[TensorSpec]]
    """Each stage's tensors, in the order in which they travel."""
    bucket_bytes: int


class BucketOffer(BaseModel, frozen=True):
    """Tells vLLM's workers which tensors the buckets hold, and how to open the buffer on each device."""

    tensors: list[dict[str, Any]]
    buffers: dict[str, dict[str, Any]]


class Trainer(Protocol):
    def info(self) -> TrainerInfo:
        """Waits until the trainer has started, and returns what it chose."""

    def try_packs(self, pack_tokens: int, most_bytes: int | None = None) -> None:
        """Adopts a pack size and a limit for each GPU's memory, and raises unless a full pack can be trained on.

        It changes no weight, and leaves no gradient.
        """

    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False, teacher: bool = False) -> Logprobs:
        """Returns the policy's logprobs, or the named model's, at the sampling temperature and with no gradient."""

    def forward_backward(self, update: Update) -> Logprobs:
        """Replaces the held gradient by that of the update's loss, and returns the logprobs that it saw.

        If the update is open and no pack can hold one of its pairs, it computes nothing and returns none.
        """

    def add_gradient(self, update: Update, *, is_first: bool) -> Logprobs:
        """Adds the gradient of a part of an update to those of the parts before it. No rank hears another's yet."""

    def finish_gradient(self, factor: float) -> None:
        """Sums the parts' gradient over the ranks, multiplies it by `factor`, and holds it."""

    def step(self) -> OptimizerStep:
        """Applies the held gradient."""

    def publish(self, folder: Path, *, gradient: bool = False, unrounded: bool = False) -> None:
        """Writes the weights, or the held gradient, as safetensors under Hugging Face's names.

        `unrounded` keeps the matrices into which LoRA's adapters are merged in float32.
        """

    def publish_for_vllm(self, folder: Path) -> None:
        """Writes the weights in the form in which vLLM takes them, which may be FP8."""

    def publish_changes(self, folder: Path, *, from_base: bool) -> None:
        """Writes the entries of that form that differ from the last call's, or from the servers' first weights."""

    def checksums(self, request: ChecksumRequest) -> dict[str, str]:
        """Returns what vLLM's servers must report once they hold these weights."""

    def open_buckets(self, bucket_bytes: int) -> BucketOffer:
        """Makes a buffer on each rank's device, through which vLLM's workers on that device can read the weights."""

    def fill_bucket(self, number: int) -> None:
        """Puts the next bucket into every buffer. Number 0 begins again, with the weights as they are now."""

    def publish_adapters(self, folder: Path) -> None:
        """Writes LoRA's adapters as peft does. `publish` writes them merged into the weights."""

    def publish_untrained(self, folder: Path) -> None:
        """Copies the source's tensors that are not trained, such as a vision tower's, beside the published ones."""

    def offload(self, *, keep_weights: bool = False, keep_state: bool = False) -> None:
        """Gives the GPU's memory back, until `restore`. What is kept can follow in a second call.

        With `keep_state`, only the gradient and the packs' memory go, and nothing is copied.
        """

    def restore(self) -> None:
        """Moves what `offload` took away back to the GPU."""

    def save(self, folder: Path) -> None:
        """Writes the weights, the optimizer's state and the position in the schedule."""

    def snapshot(self) -> str | None:
        """Copies what `save` would write into main memory. If a host lacks that memory, it returns the reason."""

    def save_snapshot(self, folder: Path) -> None:
        """Writes that copy as `save` does, and frees it. One thread may do so while another goes on training."""

    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        """Reads what `save` wrote, on this layout or on another."""

    def close(self) -> None:
        """Frees the trainer and all global state, so that another trainer can follow in the same process."""
