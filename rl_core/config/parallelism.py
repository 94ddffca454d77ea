"""How the trainer's ranks divide a model among themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class SplitLimits:
    """The sizes of a model that limit how it can be divided."""

    layers: int
    attention_heads: int
    tensor_dimensions: Mapping[str, int]
    """The sizes that tensor parallelism splits, by their names in the model's config."""


@dataclass(frozen=True)
class Parallelism:
    """The number of ranks along each kind of model parallelism. The remaining ranks are data-parallel."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks that together hold one copy of the model."""
        return self.tensor * self.pipeline

    @property
    def settings(self) -> dict[str, int]:
        """The sizes under Megatron's names, which are also their keys in `policy.megatron_cfg`."""
        return {"tensor_model_parallel_size": self.tensor, "pipeline_model_parallel_size": self.pipeline}

    def replicas(self, ranks: int) -> int:
        """Returns the data-parallel size of a trainer with this many ranks."""
        return ranks // self.ranks_per_replica

    def layers_per_stage(self, layers: int) -> list[int]:
        """Divides the layers among the pipeline stages. The first stages take the remainder."""
        each, remainder = divmod(layers, self.pipeline)
        return [each + 1 if stage < remainder else each for stage in range(self.pipeline)]

    def errors(self, ranks: int, limits: SplitLimits) -> Iterator[str]:
        """Yields each reason why this many ranks cannot divide the model in this way."""
        if ranks % self.ranks_per_replica:
            names = " × ".join(self.settings)
            sizes = " × ".join(map(str, self.settings.values()))
            yield (
                f"{names} ({sizes}) must divide the trainer's {ranks} ranks, which follow from cluster.num_nodes and "
                "cluster.gpus_per_node."
            )
        for dimension, size in limits.tensor_dimensions.items():
            if size % self.tensor:
                yield f"tensor_model_parallel_size ({self.tensor}) must divide the model's {dimension} ({size})."
        if self.pipeline > limits.layers:
            yield f"pipeline_model_parallel_size ({self.pipeline}) is above the model's {limits.layers} layers."
