"""One rank of the trainer. Alone it is the whole trainer; among others it returns only its own rows' logprobs."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.updates import Tokens, Update
from rl_core.model.files import write_tensors
from rl_core.model.source import describe_model
from rl_core.trainer.cpu import megatron_device
from rl_core.trainer.model import PackForward, build_network
from rl_core.trainer.offload import Parked, park, unpark
from rl_core.trainer.optimizer import Optimizer
from rl_core.trainer.packing import Pack, idle_pack, plan_packs
from rl_core.trainer.protocol import Logprobs, OptimizerStep, TrainerSpec
from rl_core.trainer.weights import export_weights, import_weights


class MegatronTrainer:
    def __init__(self, spec: TrainerSpec, *, torchrun: bool = False, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each pack, and may raise to cut a long step short."""
        self.spec = spec
        self.check = check
        self.model = describe_model(spec.policy)
        self._parked: list[Parked] = []
        self.device = _join_ranks(torchrun)
        try:
            self._build()
        except BaseException:
            self.close()
            raise

    @megatron_device()
    def _build(self) -> None:
        settings = self.spec.policy.megatron_cfg
        parallel_state.initialize_model_parallel(**settings.parallelism.settings)
        self.network = build_network(self.model, settings, self.device)
        import_weights(self.network, self.model)
        self.reference = None
        if self.spec.loss.reference_policy_kl_penalty:
            self.reference = build_network(self.model, settings, self.device).requires_grad_(False)
            import_weights(self.reference, self.model)
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,  # Otherwise the packs' gradients are summed in bfloat16.
            use_distributed_optimizer=settings.optimizer.use_distributed_optimizer,
        )
        self.ddp = DistributedDataParallel(self.network.config, reduction, self.network)
        self.optimizer = Optimizer(self.ddp, self.spec, self.model.dtype)
        self.forward = PackForward(self.model, self.spec.policy.generation.temperature, self.device)

    @megatron_device()
    @torch.no_grad()
    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False) -> Logprobs:
        packs = self._own_packs(sequences)
        if not packs:
            return {}
        network = self.reference if reference else self.network
        return self._run_packs(network, packs, sequences, loss=None)

    @megatron_device()
    def forward_backward(self, update: Update) -> Logprobs:
        def loss(pack: Pack, logprobs: Tensor) -> Tensor:
            if not pack.rows:
                return logprobs.sum() * 0
            rows = [update.rows[number] for number in pack.rows]
            return PolicyLoss(logprobs, rows, update.denominators, self.spec.loss).value.float()

        self.ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        if not update.rows:
            return {}
        sequences = {number: row.tokens for number, row in update.rows.items()}
        packs = self._own_packs(sequences) or [idle_pack()]
        return self._run_packs(self.ddp, packs, sequences, loss)

    @megatron_device()
    def step(self) -> OptimizerStep:
        return self.optimizer.step()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights for a generator in this process. This rank must be the only one."""
        return export_weights(self.network, self.model)

    @megatron_device()
    def publish(self, folder: Path, *, gradient: bool = False) -> None:
        if gradient and self.ddp.ddp_config.use_distributed_optimizer:
            self._gather_gradient()
        if parallel_state.get_data_parallel_rank() > 0:
            return
        tensors = export_weights(self.network, self.model, gradient=gradient)
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(tensors, folder, f"model-{parallel_state.get_pipeline_model_parallel_rank():02}")
        for _ in tensors:  # The other tensor-parallel ranks must take part in each gather.
            pass

    def offload(self) -> None:
        self._parked += park(self._state_tensors(), scratch=[buffer.grad_data for buffer in self.ddp.buffers])
        torch.cuda.empty_cache()

    def restore(self) -> None:
        unpark(self._parked)
        self._parked = []

    @megatron_device()
    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self._sharded_state(loading=False) | {"updates": self.optimizer.updates}, str(folder))

    @megatron_device()
    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        state = dist_checkpointing.load(self._sharded_state(loading=True, weights_only=weights_only), str(folder))
        self.network.load_state_dict(state["model"])
        if weights_only:
            self.optimizer.megatron.reload_model_params()
        else:
            self.optimizer.load_state(state["optimizer"], state["updates"])

    def close(self) -> None:
        for name in ("network", "reference", "ddp", "optimizer", "_parked"):
            vars(self).pop(name, None)
        if dist.is_initialized():
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
        gc.collect()
        torch.cuda.empty_cache()

    def _gather_gradient(self) -> None:
        """Gives every rank the whole gradient. With the distributed optimizer, each has summed only its own slice."""
        group = parallel_state.get_data_parallel_group()
        for buffer in self.ddp.buffers:
            for bucket in buffer.buckets:
                slices = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(slices, slices[group.rank()].clone(), group)

    def _own_packs(self, sequences: Mapping[int, Tokens]) -> list[Pack]:
        ranks = parallel_state.get_data_parallel_world_size()
        shares = plan_packs(sequences, self.spec.policy.sequence_packing, ranks, self.model.config.hidden_size)
        return shares[int(parallel_state.get_data_parallel_rank())]

    def _run_packs(
        self,
        network: Any,
        packs: Sequence[Pack],
        sequences: Mapping[int, Tokens],
        loss: Callable[[Pack, Tensor], Tensor] | None,
    ) -> Logprobs:
        """Runs the packs through Megatron's pipeline schedule, with a backward pass if there is a loss."""

        def finish(pack: Pack, logprobs: Tensor) -> tuple[Tensor, Tensor, Logprobs]:
            ends = np.cumsum([len(sequences[row].positions) for row in pack.rows], dtype=np.int64)
            pieces = np.split(logprobs.detach().cpu().numpy(), ends)
            by_row = dict(zip(pack.rows, pieces, strict=False))
            # The loss is already a share of the whole. Told of no tokens, Megatron divides the gradient by 1.
            no_tokens = torch.zeros((), dtype=torch.int, device=self.device)
            value = loss(pack, logprobs) if loss else logprobs.sum()
            return value, no_tokens, by_row

        def forward(remaining: Iterator[Pack], network: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            self.check()
            pack = next(remaining)
            return self.forward(network, pack), partial(finish, pack)

        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(packs),
            model=[network],
            num_microbatches=len(packs),
            seq_length=1,  # Megatron does not use it with variable lengths.
            micro_batch_size=1,
            forward_only=loss is None,
        )
        if parallel_state.get_tensor_model_parallel_rank() > 0:
            return {}
        return {row: logprobs for result in results for row, logprobs in result.items()}

    def _sharded_state(self, *, loading: bool, weights_only: bool = False) -> dict[str, Any]:
        metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        state = {"model": self.network.sharded_state_dict(metadata=metadata)}
        if weights_only:
            return state
        return state | {"optimizer": self.optimizer.sharded_state(state, metadata, loading=loading)}

    def _state_tensors(self) -> Iterator[Tensor]:
        yield from self.network.parameters()
        if self.reference:
            yield from self.reference.parameters()
        yield from self.optimizer.megatron.get_parameters()
        for moments in self.optimizer.adam.state.values():
            yield from filter(torch.is_tensor, moments.values())


def _join_ranks(torchrun: bool) -> torch.device:
    """Starts the process group, and returns this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if torchrun else 0)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if torchrun:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    return device
