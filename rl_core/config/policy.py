"""The `policy` and `cluster` sections: the model, its two engines, and where they run."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.config.parallelism import Parallelism

type Precision = Literal["bfloat16", "float32"]

LONGEST_HANG_TIMEOUT = timedelta(days=7)
PLAIN_PACK_TOKENS = 4096
PLAIN_VLLM_SHARE = 0.6
_Share = Annotated[float, Field(gt=0, le=1)]

# Winnow sets these arguments of `vllm serve` itself, and its logprobs or its weight sync depend on them.
RESERVED_VLLM_ARGUMENTS = frozenset(
    {"model", "served_model_name", "host", "port", "dtype", "max_model_len", "logprobs_mode", "generation_config"}
    | {"tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "gpu_memory_utilization"}
    | {"enforce_eager", "enable_sleep_mode", "quantization", "api_key", "weight_transfer_config"}
    | {"enable_expert_parallel", "enable_return_routed_experts", "nnodes", "node_rank", "headless"}
    | {"moe_backend", "enable_eplb", "expert_placement_strategy"}
)


def _or_auto(expected: str) -> WrapValidator:
    """Refuses a value in one sentence, where pydantic would have one for each member of the union."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it should be `auto` or {expected}, not {value!r}.") from None

    return WrapValidator(check)


class Tokenizer(Section):
    """The tokenizer and its chat template."""

    name: Annotated[str | None, OnResume.FIXED, PathKind.IF_FOUND] = None
    """The tokenizer's hub name or folder. Null means the model's own tokenizer."""
    revision: Annotated[str | None, OnResume.FIXED] = None
    """The branch, tag or commit of a tokenizer that `name` names on the hub."""
    chat_template: Annotated[str | None, PathKind.TEMPLATE] = None
    """The chat template, as Jinja text or a `.jinja` file. Null means the tokenizer's own template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `{enable_thinking: false}`."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.name, "without `name`", "revision")


class SequencePacking(Section):
    """How the trainer joins samples into micro-batches."""

    enabled: bool = True
    """Pack several samples into each micro-batch. If false, each sample is a micro-batch of its own."""
    train_mb_tokens: Annotated[PositiveInt | Literal["auto"], _or_auto("an integer above 0")] = "auto"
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


class Vllm(Section):
    """How Winnow starts or reaches vLLM servers."""

    urls: list[str] = Field(default_factory=list)
    """The URLs of running vLLM servers to attach to. If empty, Winnow starts its own."""
    command: Annotated[list[str] | None, PathKind.COMMAND] = Field(None, min_length=1)
    """The command that runs `vllm`, which may be in another Python environment. Null means Winnow's environment."""
    tensor_parallel_size: PositiveInt = 1
    """The number of GPUs for each vLLM server. If that is more than a node has, the server spans several nodes."""
    precision: Annotated[Literal["auto", "fp8"], OnResume.NEW_RUN] = "auto"
    """`fp8` quantises the weights at each sync. `auto` means `policy.precision`."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], OnResume.NEW_RUN] = "auto"
    """`fp8` and `fp8_e4m3` both keep attention's keys and values in one byte each. `auto` means `policy.precision`."""
    expert_parallel_size: PositiveInt = 1
    """With 1, a server splits each expert over its GPUs. With `tensor_parallel_size`, each GPU has whole experts."""
    gpu_memory_utilization: Annotated[_Share | Literal["auto"], _or_auto("a number above 0, up to 1")] = "auto"
    """The share of each GPU's memory that vLLM takes. `auto` is what the trainer leaves, up to 0.9. On a CPU or a
    `generator_pool`, it is 0.6."""
    enforce_eager: bool = False
    """Turn off compilation and CUDA graphs, so that vLLM starts sooner and runs slower."""
    startup_timeout_s: PositiveFloat = 1800.0
    """The seconds to wait for a vLLM server to start answering."""
    request_timeout_s: PositiveFloat = 1800.0
    """The time limit for one request to vLLM, in seconds. It starts again after a sync or a sleep."""
    max_retries: NonNegativeInt = 3
    """How often a request is repeated, on another server if there is one, before the run saves and fails."""
    silence_timeout_s: PositiveFloat = 20.0
    """A server that has been silent for this long is asked for one token. It hangs if that takes as long again."""
    max_restarts: NonNegativeInt = 3
    """How often a server that Winnow started is restarted after it has died or hung."""
    outage_timeout_s: NonNegativeFloat = 300.0
    """With no server left and none restarting, the run waits this many seconds. It then saves and fails."""

    @property
    def share(self) -> float:
        """The share of the memory, unless a GPU's budget has chosen one."""
        return PLAIN_VLLM_SHARE if self.gpu_memory_utilization == "auto" else self.gpu_memory_utilization

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        launch_keys = (
            "command",
            "tensor_parallel_size",
            "kv_cache_dtype",
            "gpu_memory_utilization",
            "enforce_eager",
            "max_restarts",
        )
        return self.unused_unless(not self.urls, "on servers that are already running", *launch_keys)


class Resources(Section):
    """The part of the cluster that generation gets when it does not share GPUs with the trainer."""

    gpus_per_node: PositiveInt | None = None
    """The number of GPUs set aside for generation, in a cluster of one node. On a work pool, those of each node."""
    num_nodes: PositiveInt | None = None
    """The number of nodes set aside for generation, in a cluster of several nodes."""


class Colocated(Section):
    """Whether the generator and the trainer share GPUs."""

    enabled: bool | None = None
    """vLLM and the trainer use the same GPUs. Null means true, unless training is asynchronous."""
    resources: Resources = Resources()

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(not self.enabled, "while the engines share GPUs", "resources")


class Generation(Section):
    """The generator and its sampling settings."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """The engine that generates. `auto` chooses vLLM if there is a GPU or `vllm_cfg.urls` is set."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens that the model generates in one turn. Null means as many as the context has room for."""
    temperature: Annotated[PositiveFloat, OnReplay.GRADIENT] = 1.0
    """The sampling temperature. The trainer computes its logprobs at the same temperature."""
    val_temperature: NonNegativeFloat | None = None
    """The sampling temperature for validation. Null means `temperature`, and 0 means greedy decoding."""
    top_p: Annotated[float, OnReplay.GRADIENT] = Field(1.0, gt=0, le=1)
    """Sample from the fewest likeliest tokens whose probabilities reach this. The trainer scores the same tokens."""
    top_k: Annotated[int | None, OnReplay.GRADIENT] = Field(None, ge=-1)
    """Sample from this many of the likeliest tokens, before `top_p` applies. Null, 0 and -1 mean all of them."""
    val_top_p: float | None = Field(None, gt=0, le=1)
    """The `top_p` for validation. Null means `top_p`."""
    val_top_k: int | None = Field(None, ge=-1)
    """The `top_k` for validation. Null means `top_k`, and 0 and -1 mean all tokens."""
    stop_token_ids: list[NonNegativeInt] | None = None
    """The tokens that end a turn. Null means the end-of-sequence tokens, and the chat template's tokens that end a
    reply or a tool call."""
    stop_strings: list[str] | None = None
    """Strings that end a turn, as the stop tokens do. The string stays in the reply."""
    weight_transport: Annotated[Literal["auto", "ipc", "folder", "patches", "nccl"], OnResume.SAME_RUN] = "auto"
    """How weights reach vLLM. `auto` is `ipc` on shared GPUs, `patches` between hosts, and otherwise `folder`."""
    weights_dir: Annotated[str | None, OnResume.SAME_RUN, PathKind.ALWAYS] = None
    """The folder that passes weights to the generator. Null means shared memory on one host, else the run folder."""
    vllm_cfg: Annotated[Vllm, OnResume.SAME_RUN] = Vllm()
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `vllm serve`, such as `{max_num_seqs: 512}`."""
    colocated: Annotated[Colocated, OnResume.SAME_RUN] = Colocated()

    @field_validator("top_k")
    @classmethod
    def _leaves_a_choice(cls, top_k: int | None) -> int | None:
        require(top_k != 1, "with one token to choose from, a group's samples are equal and nothing is learned.")
        return top_k

    @field_validator("stop_strings")
    @classmethod
    def _no_empty_stop(cls, strings: list[str] | None) -> list[str] | None:
        require(all(strings or []), "an empty string would end every reply at once.")
        return strings

    @field_validator("vllm_kwargs")
    @classmethod
    def _not_reserved(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        reserved = [name for name in arguments if name.replace("-", "_") in RESERVED_VLLM_ARGUMENTS]
        require(
            not reserved, f"{', '.join(reserved)} cannot be passed through: Winnow's weight sync relies on its own."
        )
        return arguments

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.backend != "transformers", "with this backend", "vllm_cfg", "vllm_kwargs")
        yield from self.unused_unless(not self.vllm_cfg.urls, "on servers that are already running", "vllm_kwargs")
        uses_files = self.weight_transport not in ("ipc", "nccl")
        yield from self.unused_unless(uses_files, f"with the {self.weight_transport} transport", "weights_dir")


class Policy(Section):
    """The model, and how it is trained and sampled."""

    model_name: Annotated[str, OnResume.FIXED, PathKind.IF_FOUND]
    """The model to train: a hub name, a folder, or `builtin:tiny` with no ending, `-moe`, `-hybrid` or `-vision`."""
    revision: Annotated[str | None, OnResume.FIXED] = None
    """The branch, tag or commit of a model on the hub. Null means `main`. A run keeps the commit that it began with."""
    reference_model_name: Annotated[str | None, PathKind.IF_FOUND] = None
    """The reference of the KL penalty or of DPO: any model with the policy's vocabulary. Null means `model_name`."""
    reference_revision: str | None = None
    """The branch, tag or commit of a reference on the hub. Null means `main`."""
    hf_config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's `config.json`, for both engines and the export, such as YaRN's `rope_scaling`."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The dtype to compute in. `auto` is bfloat16 where the hardware has it natively. Master weights are float32."""
    float32_logits: bool = False
    """Both engines leave the output layer's sums in float32. Otherwise they round the logits to `precision`."""
    kernels: Annotated[Literal["auto", "fused", "plain"], OnResume.SAME_RUN] = "auto"
    """On a GPU, `auto` uses each fused kernel that passes its check at the start. `fused` fails if one does not."""
    max_total_sequence_length: PositiveInt | None = None
    """The most tokens in a prompt and all its turns. Null means 4096, or more if the longest prompt and
    `max_new_tokens` need it, up to the model's positions."""
    max_grad_norm: Annotated[PositiveFloat | None, OnReplay.NOT_MEASURED] = 1.0
    """A gradient with a larger norm is scaled down to this norm. Null means no clipping."""
    train_global_batch_size: PositiveInt | None = None
    """The number of samples in one optimizer update. Null means all the samples of a step. For SFT and DPO, it is the
    number of rows in a step, and null means 32."""
    language_model_only: Annotated[bool | None, OnResume.SAME_RUN] = None
    """Leave the vision tower out of both engines, and refuse images. Null does so for Qwen3.5 and Gemma 3 unless a
    dataset has images, or a setting is about them. Set it to false if only tools or agents bring images."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings of transformers' processor of images, for both engines and the export, such as `max_pixels`."""
    tokenizer: Annotated[Tokenizer, OnReplay.NOT_MEASURED] = Tokenizer()
    sequence_packing: Annotated[SequencePacking, OnResume.SAME_RUN] = SequencePacking()
    megatron_cfg: Megatron = Megatron()
    router_replay: Annotated[RouterReplay, OnReplay.NOT_MEASURED] = RouterReplay()
    generation: Annotated[Generation, OnReplay.NOT_MEASURED] = Generation()

    @property
    def generates_in_fp8(self) -> bool:
        return self.generation.vllm_cfg.precision == "fp8"

    @property
    def caches_in_fp8(self) -> bool:
        return self.generation.vllm_cfg.kv_cache_dtype != "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            not (self.generates_in_fp8 and self.precision == "float32"),
            "vLLM computes FP8 products from bfloat16, so generation.vllm_cfg.precision: fp8 needs that precision.",
        )
        require(
            not (self.caches_in_fp8 and self.precision == "float32"),
            "vLLM fills an FP8 cache from bfloat16, so generation.vllm_cfg.kv_cache_dtype needs that precision.",
        )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.reference_model_name, "without reference_model_name", "reference_revision")


class Cluster(Section):
    """The nodes that a run uses, and how processes are started on them."""

    num_nodes: PositiveInt = 1
    """The number of hosts. Each has `gpus_per_node` GPUs."""
    gpus_per_node: PositiveInt = 1
    """The number of GPUs on each node. Without a GPU, it is the number of CPU ranks."""
    address: str = "127.0.0.1"
    """This host's address as other nodes reach it. With Slurm, or in a pod with engines on pools, it is found."""
    launcher: list[str] | Literal["slurm"] = Field(default_factory=list)
    """`slurm`, or a command prefix that starts a process on node number `{node}`, such as `[ssh, "gpu-{node}"]`."""
    trainer_pool: str | None = None
    """A Prefect work pool on which each of the trainer's nodes runs as a child run."""
    generator_pool: str | None = None
    """A Prefect work pool on which each vLLM server runs as a child run."""
    startup_timeout_s: PositiveFloat = 1800.0
    """The seconds to wait for all of the trainer's ranks to join."""
    hang_timeout_s: float = Field(1800.0, gt=0, le=LONGEST_HANG_TIMEOUT.total_seconds())
    """A rank that makes no progress for this many seconds fails the run, which reports its number and its stack."""

    @model_validator(mode="before")
    @classmethod
    def _sized_by_slurm(cls, values: Any) -> Any:
        """In a Slurm job, the sizes that the recipe leaves at 1 are those of the allocation."""
        if not (isinstance(values, dict) and values.get("launcher") == "slurm"):
            return values
        variables = {"num_nodes": "SLURM_JOB_NUM_NODES", "gpus_per_node": "SLURM_GPUS_ON_NODE"}
        allocated = {key: int(os.environ[name]) for key, name in variables.items() if name in os.environ}
        return values | {key: size for key, size in allocated.items() if values.get(key, 1) == 1}

    @property
    def on_one_host(self) -> bool:
        return self.num_nodes == 1 and not (self.trainer_pool or self.generator_pool)
