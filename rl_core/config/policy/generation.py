"""The generator's sections: its sampling, its vLLM servers and their GPUs."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.config.policy.auto import or_auto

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
    gpu_memory_utilization: Annotated[_Share | Literal["auto"], or_auto("a number above 0, up to 1")] = "auto"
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
