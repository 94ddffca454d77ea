"""The `policy` and `cluster` sections: the model, its two engines, and where they run."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.config.parallelism import Parallelism

type Precision = Literal["bfloat16", "float32"]

# Winnow sets these arguments of `vllm serve` itself, and its logprobs or its weight sync depend on them.
RESERVED_VLLM_ARGUMENTS = frozenset(
    {"model", "served_model_name", "host", "port", "dtype", "max_model_len", "logprobs_mode", "generation_config"}
    | {"tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "gpu_memory_utilization"}
    | {"enforce_eager", "enable_sleep_mode", "quantization", "api_key"}
)


class Tokenizer(Section):
    name: Annotated[str | None, OnResume.FIXED, PathKind.IF_FOUND] = None
    """A hub name or a folder. Null means the model's."""
    chat_template: Annotated[str | None, PathKind.TEMPLATE] = None
    """A Jinja template, or a `.jinja` file. Null means the tokenizer's."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Passed to the template, such as `{enable_thinking: false}`."""


class SequencePacking(Section):
    enabled: bool = True
    """If false, each sample is a micro-batch of its own."""
    train_mb_tokens: PositiveInt = 4096
    """Tokens in a pack. A longer sample gets a pack to itself."""
    share_prompts: bool = True
    """Hold each group's common prefix once in a pack."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true", "train_mb_tokens", "share_prompts")


class Optimizer(Section):
    lr: NonNegativeFloat = 5e-6
    """AdamW's rate, after the warm-up and before any decay."""
    min_lr: NonNegativeFloat = 0.0
    """Where a decay ends."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to matrices, not to norms and biases."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the gradient's running mean."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of its square's."""
    adam_eps: PositiveFloat = 1e-8
    """Added to the update's denominator."""
    use_distributed_optimizer: Annotated[bool, OnResume.FIXED, OnReplay.GRADIENT] = False
    """Shard the master weights and Adam's state over data-parallel ranks."""


class Scheduler(Section):
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "constant"
    """How the rate falls after the warm-up."""
    lr_decay_iters: PositiveInt | None = None
    """Counted in updates, warm-up included. Null means the whole run."""
    lr_warmup_iters: NonNegativeInt = 0
    """Updates over which the rate rises linearly."""
    lr_warmup_init: NonNegativeFloat = 0.0
    """The rate at which the warm-up starts."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lr_decay_iters is not None and self.lr_decay_style != "constant":
            require(self.lr_warmup_iters < self.lr_decay_iters, "lr_warmup_iters must be below lr_decay_iters.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.lr_decay_style != "constant", "at a constant rate", "lr_decay_iters")
        yield from self.unused_unless(self.lr_warmup_iters, "without lr_warmup_iters", "lr_warmup_init")


class Megatron(Section):
    tensor_model_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """Ranks that split each layer's weights."""
    pipeline_model_parallel_size: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """Stages among which the layers are divided."""
    activation_checkpointing: Annotated[bool, OnResume.SAME_RUN] = False
    """Recompute each layer in the backward pass, to save memory."""
    optimizer: Annotated[Optimizer, OnReplay.NOT_MEASURED] = Optimizer()
    scheduler: Annotated[Scheduler, OnReplay.NOT_MEASURED] = Scheduler()

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tensor_model_parallel_size, self.pipeline_model_parallel_size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.optimizer.min_lr <= self.optimizer.lr, "optimizer.min_lr is above optimizer.lr.")
        require(self.scheduler.lr_warmup_init <= self.optimizer.lr, "scheduler.lr_warmup_init is above optimizer.lr.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        if self.optimizer.min_lr and self.scheduler.lr_decay_style == "constant":
            yield "optimizer.min_lr", "at a constant rate"


class Vllm(Section):
    urls: list[str] = Field(default_factory=list)
    """Running servers to attach to. If empty, Winnow starts its own."""
    command: Annotated[list[str] | None, PathKind.COMMAND] = Field(None, min_length=1)
    """The `vllm` program, which may be in another environment. Null means this one's."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs for each server."""
    gpu_memory_utilization: float = Field(0.6, gt=0, le=1)
    """The share of each GPU's memory that vLLM takes."""
    enforce_eager: bool = False
    """No compilation or CUDA graphs: vLLM starts sooner and runs slower."""
    startup_timeout_s: PositiveFloat = 1800.0
    """How long to wait for a server to answer."""
    request_timeout_s: PositiveFloat = 1800.0
    """The limit for one request."""
    max_retries: NonNegativeInt = 3
    """Further tries of a request after a time-out, a lost connection or a server error."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        launch = ("command", "tensor_parallel_size", "gpu_memory_utilization", "enforce_eager")
        return self.unused_unless(not self.urls, "on servers that are already running", *launch)


class Resources(Section):
    gpus_per_node: PositiveInt | None = None
    """In a cluster of one node: the GPUs that generation takes from it."""
    num_nodes: PositiveInt | None = None
    """In a cluster of several: the nodes that generation takes from it."""


class Colocated(Section):
    enabled: bool | None = None
    """vLLM and the trainer take turns on the same GPUs. Null means yes, unless training is asynchronous."""
    resources: Resources = Resources()

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(not self.enabled, "while the engines share GPUs", "resources")


class Generation(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` takes vLLM if there is a GPU or `vllm_cfg.urls` is set."""
    max_new_tokens: PositiveInt | None = None
    """The limit for one turn. Null means whatever the context has room for."""
    temperature: Annotated[PositiveFloat, OnReplay.GRADIENT] = 1.0
    """For sampling. The trainer scores at the same one."""
    val_temperature: NonNegativeFloat | None = None
    """Null means `temperature`; 0 is greedy."""
    top_p: float = 1.0
    """Only 1 is accepted: the trainer scores the whole distribution."""
    top_k: int | None = None
    """Only null is accepted, for the same reason."""
    stop_token_ids: list[NonNegativeInt] | None = None
    """Null means the model's end-of-sequence tokens."""
    stop_strings: list[str] | None = None
    """Text that also ends a turn, and stays in it."""
    weights_dir: Annotated[str | None, OnResume.SAME_RUN, PathKind.ALWAYS] = None
    """Where weights pass from trainer to generator. Null means shared memory on one host, else the run folder."""
    vllm_cfg: Annotated[Vllm, OnResume.SAME_RUN] = Vllm()
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `vllm serve`, such as `{max_num_seqs: 512}`."""
    colocated: Annotated[Colocated, OnResume.SAME_RUN] = Colocated()

    @field_validator("top_p", "top_k")
    @classmethod
    def _whole_distribution(cls, value: float | None) -> float | None:
        require(
            value is None or (isinstance(value, float) and value == 1),
            "sampling from a truncated distribution would bias every ratio, because the trainer scores the whole "
            "one. Leave top_p at 1 and top_k null, and lower the temperature instead.",
        )
        return value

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


class Policy(Section):
    model_name: Annotated[str, OnResume.FIXED, PathKind.IF_FOUND]
    """A hub name, a folder, or `builtin:tiny`. Llama, Qwen2 or Qwen3."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` takes bfloat16 where the hardware multiplies it natively. Master weights are always float32."""
    max_total_sequence_length: PositiveInt | None = None
    """Prompt and all turns. Null means the model's context, up to 4096."""
    max_grad_norm: Annotated[PositiveFloat | None, OnReplay.NOT_MEASURED] = 1.0
    """A longer gradient is scaled down to this. Null means no clipping."""
    train_global_batch_size: PositiveInt | None = None
    """Samples in one update. Null means the whole step."""
    tokenizer: Annotated[Tokenizer, OnReplay.NOT_MEASURED] = Tokenizer()
    sequence_packing: Annotated[SequencePacking, OnResume.SAME_RUN] = SequencePacking()
    megatron_cfg: Megatron = Megatron()
    generation: Annotated[Generation, OnReplay.NOT_MEASURED] = Generation()


class Cluster(Section):
    num_nodes: PositiveInt = 1
    """Hosts, each with `gpus_per_node` GPUs."""
    gpus_per_node: PositiveInt = 1
    """Without a GPU, the number of CPU ranks."""
    address: str = "127.0.0.1"
    """This host's address as other nodes reach it."""
    launcher: list[str] = Field(default_factory=list)
    """A command prefix that starts a process on node number `{node}`, such as `[ssh, "gpu-{node}"]`."""
    trainer_pool: str | None = None
    """A Prefect work pool on which each of the trainer's nodes runs as a child run."""
    generator_pool: str | None = None
    """Likewise for each vLLM server."""
    startup_timeout_s: PositiveFloat = 1800.0
    """How long to wait for all ranks to join."""

    @property
    def on_one_host(self) -> bool:
        return not (self.launcher or self.trainer_pool or self.generator_pool)
