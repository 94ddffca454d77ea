"""How the trainer's ranks divide a model among themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

# Context parallelism divides these among ranks too.
_HEAD_COUNTS = ("num_attention_heads", "linear_num_key_heads", "n_groups")
_RANKS_FOLLOW = "which follow from cluster.num_nodes and cluster.gpus_per_node."


@dataclass(frozen=True)
class SplitLimits:
    """The sizes of a model that limit how it can be divided."""

    layers: int
    attention_heads: int
    tensor_dimensions: Mapping[str, int]
    """The sizes that tensor parallelism splits, by their names in the model's config."""
    key_value_heads: tuple[int, ...] = (1,)
    """Each number of them that a layer has."""
    experts: int = 0
    expert_width: int = 0


@dataclass(frozen=True)
class Parallelism:
    """The number of ranks along each kind of model parallelism. The remaining ranks are data-parallel.

    Expert parallelism takes no ranks of its own. It divides the experts among ranks of one pipeline stage, whether
    those are tensor-, context- or data-parallel in the other layers.
    """

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks that work on the same packs."""
        return self.tensor * self.pipeline * self.context

    @property
    def settings(self) -> dict[str, int]:
        """The sizes under Megatron's names, which are also their keys in `policy.megatron_cfg`."""
        return {
            "tensor_model_parallel_size": self.tensor,
            "pipeline_model_parallel_size": self.pipeline,
            "expert_model_parallel_size": self.expert,
            "context_parallel_size": self.context,
        }

    def replicas(self, ranks: int) -> int:
        """Returns the data-parallel size of a trainer with this many ranks."""
        return ranks // self.ranks_per_replica

    def expert_replicas(self, ranks: int) -> int:
        """Returns how many of the ranks hold each routed expert."""
        return ranks // (self.expert * self.pipeline)

    def layers_per_stage(self, layers: int) -> list[int]:
        """Divides the layers among the pipeline stages. The first stages without a set size take the remainder."""
        first = [self.first_stage_layers] if self.first_stage_layers else []
        last = [self.last_stage_layers] if self.last_stage_layers else []
        free_stages = self.pipeline - len(first + last)
        each, remainder = divmod(layers - sum(first + last), free_stages or 1)
        return first + [each + 1 if stage < remainder else each for stage in range(free_stages)] + last

    def errors(self, ranks: int, limits: SplitLimits) -> Iterator[str]:
        """Yields each reason why this many ranks cannot divide the model in this way."""
        if ranks % self.ranks_per_replica:
            yield (
                "tensor_model_parallel_size × pipeline_model_parallel_size × context_parallel_size "
                f"({self.tensor} × {self.pipeline} × {self.context}) must divide the trainer's {ranks} ranks, "
                + _RANKS_FOLLOW
            )
        yield from self._tensor_errors(limits)
        yield from self._pipeline_errors(limits.layers)
        yield from self._expert_errors(ranks, limits.experts)

    def _tensor_errors(self, limits: SplitLimits) -> Iterator[str]:
        for dimension, size in limits.tensor_dimensions.items():
            if size % self.tensor:
                yield f"tensor_model_parallel_size ({self.tensor}) must divide the model's {dimension} ({size})."
            elif dimension in _HEAD_COUNTS and size % (self.tensor * self.context):
                yield (
                    f"tensor_model_parallel_size × context_parallel_size ({self.tensor} × {self.context}) must divide "
                    f"the model's {dimension} ({size})."
                )
        for heads in limits.key_value_heads:
            if heads % self.tensor and self.tensor % heads:
                yield (
                    f"tensor_model_parallel_size ({self.tensor}) must divide the model's num_key_value_heads "
                    f"({heads}), or be a multiple of it."
                )

    def _pipeline_errors(self, layers: int) -> Iterator[str]:
        stages = self.layers_per_stage(layers)
        if self.pipeline > layers:
            yield f"pipeline_model_parallel_size ({self.pipeline}) is above the model's {layers} layers."
        elif min(stages) < 1 or sum(stages) != layers:
            yield (
                f"With num_layers_in_first_pipeline_stage and num_layers_in_last_pipeline_stage as they are, the "
                f"model's {layers} layers cannot fill {self.pipeline} stages."
            )

    def _expert_errors(self, ranks: int, experts: int) -> Iterator[str]:
        if self.expert > 1 and not experts:
            yield f"expert_model_parallel_size is {self.expert}, and the model has no experts."
        if experts % self.expert:
            yield f"expert_model_parallel_size ({self.expert}) must divide the model's {experts} experts."
        if ranks % (self.expert * self.pipeline):
            yield (
                f"expert_model_parallel_size × pipeline_model_parallel_size ({self.expert} × {self.pipeline}) must "
                f"divide the trainer's {ranks} ranks, {_RANKS_FOLLOW}"
            )
