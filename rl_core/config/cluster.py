"""The `cluster` section: where a run's engines are."""

import os
from datetime import timedelta
from typing import Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rl_core.config.base import Section

LONGEST_HANG_TIMEOUT = timedelta(days=7)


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
