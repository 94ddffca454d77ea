"""The work that is timed, with its targets for one H100."""

from dataclasses import dataclass, field, replace

SYNC_SECONDS = 0.2
"""A weight sync must take less."""


@dataclass(frozen=True)
class Target:
    least: float
    aim: float


@dataclass(frozen=True)
class Steps:
    """Whole GRPO steps. The target is for TRL's time over Winnow's."""

    prompts: int
    prompt_tokens: int
    reply_tokens: int
    smallest_micro_batch: int
    """TRL's micro-batch is doubled from here until it no longer fits."""
    target: Target = field(compare=False)
    mean_reply_tokens: int | None = None
    """With this, a reply ends at random. Otherwise it runs to `reply_tokens`."""
    carried_groups: int = 0
    group_size: int = 16
    timed_steps: int = 3
    model: str = "qwen3-0.6b"
    precision: str = "bfloat16"

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.reply_tokens + 64

    def tiny(self) -> "Steps":
        """Returns the same kind of work, at a size for a CPU."""
        return replace(
            self,
            prompts=2,
            prompt_tokens=16,
            reply_tokens=24,
            smallest_micro_batch=4,
            mean_reply_tokens=self.mean_reply_tokens and 8,
            carried_groups=self.carried_groups and 2,
            group_size=4,
            model=f"tiny-{self.model}",
            precision="float32",
        )


@dataclass(frozen=True)
class Training:
    """The forward and backward passes and AdamW, on a fixed batch. The target is for Winnow's tokens a second."""

    model: str
    target: Target
    prompts: int = 4
    group_size: int = 16
    prompt_tokens: int = 512
    reply_tokens: int = 512
    smallest_micro_batch: int = 4
    timed_steps: int = 5

    def tiny(self) -> "Training":
        sizes = {"prompts": 2, "group_size": 4, "prompt_tokens": 8, "reply_tokens": 8, "timed_steps": 2}
        return replace(self, model=f"tiny-{self.model}", **sizes)


_REASONING = Steps(16, 100, 4096, smallest_micro_batch=2, target=Target(1.7, 2), mean_reply_tokens=700)
WORKLOADS: dict[str, Steps | Training] = {
    "math": Steps(32, 100, 512, smallest_micro_batch=8, target=Target(2, 3)),
    "context": Steps(16, 2048, 128, smallest_micro_batch=2, target=Target(4, 6)),
    "reasoning": _REASONING,
    "reasoning_carried": replace(_REASONING, carried_groups=16, target=Target(3, 4)),
    "dense": Training("qwen3-0.6b", Target(170_000, 215_000)),
    "long_replies": Training(
        "qwen3-0.6b",
        Target(64_000, 75_000),
        prompts=2,
        group_size=4,
        prompt_tokens=200,
        reply_tokens=8000,
        smallest_micro_batch=1,
    ),
    "wide": Training("qwen3-8b", Target(100_000, 110_000)),
    "mixture": Training("qwen3-30b-a3b", Target(320_000, 400_000)),
    "hybrid": Training("qwen3.5-0.8b", Target(80_000, 120_000), smallest_micro_batch=2),
}
