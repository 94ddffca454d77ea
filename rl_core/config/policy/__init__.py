"""The `policy` section: the model, its tokenizer and its two engines."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.config.policy.generation import Generation
from rl_core.config.policy.trainer import Megatron, RouterReplay, SequencePacking

type Precision = Literal["bfloat16", "float32"]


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
