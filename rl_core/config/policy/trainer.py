"""The trainer's sections: its packs, its layout, its optimizer and LoRA."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume
from rl_core.config.policy.auto import or_auto
from rl_core.config.policy.parallelism import Parallelism

PLAIN_PACK_TOKENS = 4096


class SequencePacking(Section):
    """How the trainer joins samples into micro-batches."""

    enabled: bool = True
    """Pack several samples into each micro-batch. If false, each sample is a micro-batch of its own."""
    train_mb_tokens: Annotated[PositiveInt | Literal["auto"], or_auto("an integer above 0")] = "auto"
    """The most tokens in a pack. A longer sample gets a pack to itself. `auto` is the largest useful pack that fits
    the GPU, and 4096 on a CPU."""
    share_prompts: bool = True
    """Hold each common prefix once in a pack: a system prompt, a group's prompt, or turns that samples share."""

    @property
    def tokens(self) -> int:
        """The size of a pack, unless a GPU's budget has chosen one."""
        return PLAIN_PACK_TOKENS if self.train_mb_tokens == "auto" else self.train_mb_tokens

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true", "train_mb_tokens", "share_prompts")


class Optimizer(Section):
    """AdamW's settings, under Megatron's names."""

    lr: NonNegativeFloat = 5e-6
    """AdamW's learning rate, after the warm-up and before any decay."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay. It applies to matrices, and not to norms or biases."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of the running mean of the gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay rate of the running mean of the squared gradient."""
    adam_eps: PositiveFloat = 1e-8
    """The constant that AdamW adds to the denominator of its update."""
    use_distributed_optimizer: Annotated[bool, OnResume.FIXED, OnReplay.GRADIENT] = False
    """Shard the master weights and Adam's state over data-parallel ranks."""
    optimizer_cpu_offload: Annotated[bool, OnResume.SAME_RUN] = False
    """Keep the master weights and Adam's state in host memory, sharded, and update them there. It is slower."""


class Scheduler(Section):
    """The learning rate schedule: a linear warm-up, then one decay."""

    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "constant"
    """How the learning rate falls after the warm-up."""
    lr_decay_iters: PositiveInt | None = None
    """The number of updates until the decay ends, warm-up included. Null means the whole run."""
    lr_warmup_iters: NonNegativeInt = 0
    """The number of updates over which the learning rate rises linearly."""
    lr_warmup_init: NonNegativeFloat = 0.0
    """The learning rate at the start of the warm-up."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lr_decay_iters is not None and self.lr_decay_style != "constant":
            require(self.lr_warmup_iters < self.lr_decay_iters, "lr_warmup_iters must be below lr_decay_iters.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.lr_decay_style != "constant", "at a constant rate", "lr_decay_iters")
        yield from self.unused_unless(self.lr_warmup_iters, "without lr_warmup_iters", "lr_warmup_init")


class Peft(Section):
    """LoRA, which trains a thin adapter beside each frozen matrix."""

    enabled: bool = False
    """Train adapters instead of the model's weights."""
    dim: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is multiplied by `alpha / dim`."""
    target_modules: list[str] | None = None
    """The matrices to adapt, such as `q_proj` or `linear_qkv`. Null means all attention, MLP and expert projections."""
    exclude_modules: list[str] = Field(default_factory=list)
    """Patterns of matrices that get no adapter, such as `*out_proj*` or `*.layers.0.*`. Each must match a matrix."""
    match_paths: bool = True
    """If false, `exclude_modules` matches only last names, and may match none. A resumed run keeps its own value."""
    lora_A_init_method: Literal["kaiming", "xavier"] = "kaiming"
    """How an adapter's first matrix is drawn: uniformly as in peft, or from Xavier's normal as in NeMo-RL."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true")


class Megatron(Section):
    """The trainer's parallelism, optimizer and schedule."""

    tensor_model_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """The number of ranks among which each layer's weights are split."""
    pipeline_model_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """The number of pipeline stages among which the layers are divided."""
    num_layers_in_first_pipeline_stage: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The number of layers in the stage that also has the embedding. Null means an even share."""
    num_layers_in_last_pipeline_stage: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The number of layers in the stage that also has the output layer. Null means an even share."""
    context_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """The number of ranks among which each pack's tokens are divided, for long samples."""
    sequence_parallel: Annotated[bool, OnResume.SAME_RUN] = False
    """Tensor-parallel ranks also divide the tokens between their products. For a mixture, they always do."""
    expert_model_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """The number of ranks in a pipeline stage among which a mixture's experts are divided."""
    freeze_moe_router: Annotated[bool, OnResume.FIXED, OnReplay.GRADIENT] = False
    """Keep the weights of a mixture's routers as they are."""
    freeze_vision_tower: Annotated[bool, OnResume.FIXED, OnReplay.GRADIENT] = True
    """Keep the weights of the vision tower as they are."""
    moe_router_load_balancing_type: Annotated[Literal["none", "aux_loss"], OnReplay.GRADIENT] = "none"
    """`aux_loss` adds the Switch Transformer's loss, which evens out the experts' load within each pack."""
    moe_aux_loss_coeff: Annotated[NonNegativeFloat, OnReplay.GRADIENT] = 0.001
    """The weight of that loss, for each router."""
    moe_router_bias_update_rate: Annotated[NonNegativeFloat, OnReplay.NOT_MEASURED] = 0.0
    """In routers that have a bias, each update lowers it by this much for busy experts and raises it for the rest."""
    activation_checkpointing: Annotated[bool, OnResume.SAME_RUN] = False
    """Recompute each layer in the backward pass, to save memory."""
    peft: Annotated[Peft, OnResume.FIXED, OnReplay.NOT_MEASURED] = Peft()
    optimizer: Annotated[Optimizer, OnReplay.NOT_MEASURED] = Optimizer()
    scheduler: Annotated[Scheduler, OnReplay.NOT_MEASURED] = Scheduler()

    @property
    def parallelism(self) -> Parallelism:
        is_pipelined = self.pipeline_model_parallel_size > 1
        return Parallelism(
            tensor=self.tensor_model_parallel_size,
            pipeline=self.pipeline_model_parallel_size,
            context=self.context_parallel_size,
            expert=self.expert_model_parallel_size,
            first_stage_layers=self.num_layers_in_first_pipeline_stage if is_pipelined else None,
            last_stage_layers=self.num_layers_in_last_pipeline_stage if is_pipelined else None,
        )

    @property
    def aux_loss_coefficient(self) -> float:
        return self.moe_aux_loss_coeff if self.moe_router_load_balancing_type == "aux_loss" else 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            not (self.peft.enabled and self.moe_router_bias_update_rate),
            "an adapter cannot hold the change that moe_router_bias_update_rate makes. Leave it at 0 with peft.",
        )
        require(self.optimizer.min_lr <= self.optimizer.lr, "optimizer.min_lr is above optimizer.lr.")
        require(self.scheduler.lr_warmup_init <= self.optimizer.lr, "scheduler.lr_warmup_init is above optimizer.lr.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        if self.optimizer.min_lr and self.scheduler.lr_decay_style == "constant":
            yield "optimizer.min_lr", "at a constant rate"
        stage_sizes = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
        yield from self.unused_unless(self.pipeline_model_parallel_size > 1, "with one pipeline stage", *stage_sizes)
        yield from self.unused_unless(
            self.tensor_model_parallel_size > 1, "without tensor parallelism", "sequence_parallel"
        )
        has_aux_loss = self.moe_router_load_balancing_type == "aux_loss"
        yield from self.unused_unless(has_aux_loss, "without an auxiliary loss", "moe_aux_loss_coeff")


class RouterReplay(Section):
    """Whether the trainer follows the generator's choice of experts."""

    enabled: bool = False
    """The trainer sends each token to the experts that the generator chose for it."""
