"""One rank of the trainer. Alone it is the whole trainer; among others it returns only its own rows' logprobs."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.system.imports import hiding

with hiding("flashinfer"):  # Megatron would spend seconds on importing it, for its own inference.
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.pipeline_parallel import get_forward_backward_func

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.open_pairs import settle_pairs, splits_a_pair
from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.generator.protocol import ChecksumRequest
from rl_core.generator.vllm.checksums import predict_checksums
from rl_core.model.checkpoint import fetch_weights
from rl_core.model.files import write_tensors
from rl_core.model.frozen.spec import describe_frozen
from rl_core.model.source import describe_model
from rl_core.system.hardware import describe_hardware
from rl_core.trainer.cpu import megatron_device
from rl_core.trainer.expert_load import ExpertLoad
from rl_core.trainer.forward import PackForward
from rl_core.trainer.kernels.choice import choose_kernels
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.model import build_network, kernel_shape
from rl_core.trainer.optimizer import Optimizer, is_sharded
from rl_core.trainer.pack import Pack, idle_pack
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.protocol import Broadcast, BucketOffer, Logprobs, OptimizerStep, TrainerInfo, TrainerSpec
from rl_core.trainer.ranks.process_group import common_precision, join_ranks, leave_ranks
from rl_core.trainer.ranks.routes import with_routes
from rl_core.trainer.state.adapters import Adapters
from rl_core.trainer.state.broadcast import Broadcaster
from rl_core.trainer.state.changes import Changes
from rl_core.trainer.state.checkpoint import load_checkpoint, save_checkpoint, take_snapshot
from rl_core.trainer.state.checkpoint_snapshot import Snapshot
from rl_core.trainer.state.frozen import FrozenModel
from rl_core.trainer.state.offload import Offloader
from rl_core.trainer.state.sharing import Buckets
from rl_core.trainer.state.weights import WeightMap, is_first_in_stage
from rl_core.trainer.trial import full_packs

BUCKET_PARAMETERS = 40_000_000
"""Ranks start to sum a bucket of about this many gradients as soon as the last backward pass has filled it."""


class MegatronTrainer:
    def __init__(self, spec: TrainerSpec, *, torchrun: bool = False, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each pack, and may raise to cut a long step short."""
        self.spec = spec
        self.check = check
        self.packing = spec.policy.sequence_packing
        try:
            self._build(torchrun)
        except BaseException:
            self.close()
            raise

    @megatron_device()
    def _build(self, torchrun: bool) -> None:
        settings = self.spec.policy.megatron_cfg
        model = fetch_weights(describe_model(self.spec.policy))
        self.device = join_ranks(self.spec, torchrun=torchrun)
        self.free_gib = _free_gib(self.device)
        self.model = replace(model, precision=common_precision(model.precision, self.device))
        self.kernels = choose_kernels(self.spec.policy.kernels, kernel_shape(self.model, settings, self.device))
        self.network = build_network(self.model, settings, self.device, self.kernels)
        self.weights = WeightMap(self.network, self.model)
        self.weights.load()
        self.adapters = Adapters(self.network, self.weights.weights, self.model, settings.peft)
        self.weights.current = self.adapters.merged
        self.frozen = {
            frozen.role: FrozenModel(frozen, self.spec, self.model.precision, self.device)
            for frozen in describe_frozen(self.spec.policy, self.spec.distillation, self.model)
        }
        self.reference = None
        if self.spec.has_reference and not (settings.peft.enabled or "reference" in self.frozen):
            self.reference = build_network(self.model, settings, self.device, self.kernels).requires_grad_(False)
            WeightMap(self.reference, self.model).load()
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,  # Otherwise the packs' gradients are summed in bfloat16.
            use_distributed_optimizer=is_sharded(settings.optimizer, self.device),
            overlap_grad_reduce=True,
            bucket_size=BUCKET_PARAMETERS,
        )
        self.ddp = DistributedDataParallel(self.network.config, reduction, self.network)
        self.network.config.no_sync_func = self.ddp.no_sync  # Ranks have unequal numbers of packs, and sum only once.
        self.broadcaster = Broadcaster(self.weights)
        self.changes = Changes(self.weights)
        self._snapshot = Snapshot()
        self.optimizer = Optimizer(self.ddp, self.spec, self.model.dtype)
        self.forward = PackForward(self.model, self.spec, self.network.config, self.device, self.kernels)
        self.expert_load = ExpertLoad(self.network, self.model, self.device)
        self.offloader = Offloader(self.device)

    def info(self) -> TrainerInfo:
        fallbacks = dict(self.kernels.fallbacks)
        for role, frozen in self.frozen.items():
            fallbacks |= {f"{kernel} of the {role}": reason for kernel, reason in frozen.kernels.fallbacks.items()}
        return TrainerInfo(
            precision=self.model.precision,
            hardware=describe_hardware(),
            kernels=self.kernels.choices,
            kernel_fallbacks=fallbacks,
            free_gib=self.free_gib,
        )

    @megatron_device()
    def try_packs(self, pack_tokens: int, most_bytes: int | None = None) -> None:
        self.packing = self.packing.model_copy(update={"train_mb_tokens": pack_tokens})
        if most_bytes and self.device.type == "cuda":
            self.is_limited = True
            card_bytes = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(most_bytes / card_bytes, self.device)
        self.optimizer.create_missing_moments()
        stages = parallel_state.get_pipeline_model_parallel_world_size()  # The first holds a pack for each.
        packs = stages * parallel_state.get_data_parallel_world_size()
        trial = full_packs(self.model, pack_tokens if self.packing.enabled else 0, packs)
        for role in self.frozen:
            self.score(_sequences_of(trial), reference=role == "reference", teacher=role == "teacher")
        self.forward_backward(trial)
        self._clear_gradient()

    @megatron_device()
    @torch.no_grad()
    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False, teacher: bool = False) -> Logprobs:
        packs = self._own_packs(self._plan(sequences))
        if not packs:
            return {}
        if teacher or (reference and "reference" in self.frozen):
            frozen = self.frozen["teacher" if teacher else "reference"]
            return self._run_packs(frozen.forward, frozen.network, packs, sequences, loss=None)
        network = self.reference if reference and self.reference else self.network
        with self.adapters.switched_off() if reference else nullcontext():
            return self._run_packs(partial(self.forward, is_reference=reference), network, packs, sequences, loss=None)

    @megatron_device()
    def forward_backward(self, update: Update) -> Logprobs:
        self._clear_gradient()
        return self._backward(update) if update.rows else {}

    @megatron_device()
    def add_gradient(self, update: Update, *, is_first: bool) -> Logprobs:
        if is_first:
            self._clear_gradient()
        config = self.network.config
        with patch.multiple(config, no_sync_func=None, finalize_model_grads_func=None), self.ddp.no_sync():
            return self._backward(update)

    @megatron_device()
    def finish_gradient(self, factor: float) -> None:
        self._backward(Update({}, Denominators(tokens=0, samples=0)))  # The ranks sum during a backward pass.
        for buffer in self._buffers():
            buffer.grad_data.mul_(factor)

    @megatron_device()
    def step(self) -> OptimizerStep:
        step = self.optimizer.step()
        rate = self.spec.policy.megatron_cfg.moe_router_bias_update_rate if math.isfinite(step.grad_norm) else 0.0
        return replace(step, metrics=self.expert_load.finish(rate) | self.adapters.metrics(self.device))

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights for a generator in this process. This rank must be the only one."""
        return self.weights.export()

    @megatron_device()
    def publish(self, folder: Path, *, gradient: bool = False, unrounded: bool = False) -> None:
        if gradient and self.ddp.ddp_config.use_distributed_optimizer:
            self._gather_gradient()
        if gradient and self.adapters.peft.enabled:
            self.adapters.publish(folder, gradient=True)
            return
        _write_stage(self.weights.export(gradient=gradient, unrounded=unrounded), folder)

    @megatron_device()
    def publish_for_vllm(self, folder: Path) -> None:
        _write_stage(self.weights.export_for_vllm(), folder)

    @megatron_device()
    def publish_changes(self, folder: Path, *, from_base: bool) -> None:
        _write_stage(self.changes.export(from_base=from_base), folder)

    @megatron_device()
    def checksums(self, request: ChecksumRequest) -> dict[str, str]:
        return predict_checksums(self.weights.export_for_vllm(), self.model, request)

    @megatron_device()
    def open_buckets(self, bucket_bytes: int) -> BucketOffer:
        self.buckets = Buckets(self.weights, self.device, bucket_bytes)
        return self.buckets.offer

    @megatron_device()
    def fill_bucket(self, number: int) -> None:
        self.buckets.fill(number)

    @megatron_device()
    def publish_adapters(self, folder: Path) -> None:
        self.adapters.publish(folder)

    def publish_untrained(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            write_tensors(self.weights.untrained(), folder, "model-untrained")

    @megatron_device()
    def broadcast(self, request: Broadcast) -> None:
        self.broadcaster.send(request)

    def offload(self, *, keep_weights: bool = False, keep_state: bool = False) -> None:
        for network in self._networks():
            network.set_input_tensor(None)  # A later pipeline stage still holds its last input and its gradient.
        kept = {weight.untyped_storage() for weight in self.network.parameters() if keep_weights}
        tensors = [tensor for tensor in self._state_tensors() if tensor.untyped_storage() not in kept]
        self.offloader.park([] if keep_state else tensors, scratch=[buffer.grad_data for buffer in self._buffers()])
        torch.cuda.empty_cache()

    def restore(self) -> None:
        self.offloader.unpark()

    @megatron_device()
    def save(self, folder: Path) -> None:
        with self._snapshot.discarded():
            save_checkpoint(self.network, self.adapters, self.optimizer, folder)

    @megatron_device()
    def snapshot(self) -> str | None:
        return take_snapshot(self.network, self.adapters, self.optimizer, self._snapshot)

    def save_snapshot(self, folder: Path) -> None:
        self._snapshot.write(folder)

    @megatron_device()
    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        load_checkpoint(self.network, self.adapters, self.optimizer, folder, weights_only=weights_only)

    def close(self) -> None:
        if broadcaster := vars(self).pop("broadcaster", None):
            broadcaster.close()
        if vars(self).pop("is_limited", False):
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)
        for name in vars(self).keys() - {"spec", "check", "model", "device", "kernels"}:
            vars(self).pop(name, None)
        leave_ranks()
        gc.collect()
        torch.cuda.empty_cache()

    def _clear_gradient(self) -> None:
        self.ddp.zero_grad_buffer()
        self.optimizer.megatron.zero_grad()
        self.expert_load.clear()

    def _backward(self, update: Update) -> Logprobs:
        def loss(pack: Pack, logprobs: Tensor) -> Tensor:
            if not pack.rows:
                return logprobs.sum() * 0
            rows = [update.rows[number] for number in pack.rows]
            if is_open:
                rows = self._settled(rows, logprobs)
            to_device = partial(upload, device=self.device)
            return PolicyLoss(logprobs, rows, update.denominators, self.spec.loss, to_device).value.float()

        sequences = _sequences_of(update)
        shares = self._plan(sequences)
        is_open = update.is_open
        if is_open and splits_a_pair(update, (pack.rows for share in shares for pack in share)):
            return {}
        tokens = sum(len(pack.ids) for share in shares for pack in share) or 1
        forward = partial(self.forward, aux_loss_weight=self.spec.policy.megatron_cfg.aux_loss_coefficient / tokens)
        return self._run_packs(forward, self.ddp, self._own_packs(shares) or [idle_pack()], sequences, loss)

    def _settled(self, rows: Sequence[Row], logprobs: Tensor) -> list[Row]:
        """Gives a pack's pairs their advantages. It waits for the GPU, which costs far less than a scoring pass."""
        assert self.spec.dpo
        ends = np.cumsum([len(row.advantages) for row in rows])
        return settle_pairs(rows, np.split(logprobs.detach().cpu().numpy(), ends[:-1]), self.spec.dpo)

    def _gather_gradient(self) -> None:
        """Gives every rank the whole gradient. With the distributed optimizer, each has summed only its own slice."""
        for buffer in self._buffers():
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                slices = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(slices, slices[group.rank()].clone(), group)

    def _buffers(self) -> list[Any]:
        return [*self.ddp.buffers, *self.ddp.expert_parallel_buffers]

    def _plan(self, sequences: Mapping[int, Tokens]) -> list[list[Pack]]:
        ranks = parallel_state.get_data_parallel_world_size()
        in_rounds = parallel_state.get_expert_model_parallel_world_size() > 1
        return plan_packs(sequences, self.packing, ranks, self.model.config.hidden_size, in_rounds=in_rounds)

    def _own_packs(self, shares: list[list[Pack]]) -> list[Pack]:
        """Returns this rank's share. Ranks that divide the experts serve each other's packs, so each runs as many."""
        packs = shares[int(parallel_state.get_data_parallel_rank())]
        if parallel_state.get_expert_model_parallel_world_size() == 1:
            return packs
        return packs + [idle_pack()] * (max(map(len, shares)) - len(packs))

    def _run_packs(
        self,
        run_pack: Callable[[Any, Pack], Tensor],
        network: Any,
        packs: Sequence[Pack],
        sequences: Mapping[int, Tokens],
        loss: Callable[[Pack, Tensor], Tensor] | None,
    ) -> Logprobs:
        """Runs the packs through Megatron's pipeline schedule, with a backward pass if there is a loss."""

        def finish(pack: Pack, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            unused_token_count = torch.zeros((), dtype=torch.int, device=self.device)
            value = loss(pack, logprobs) if loss else logprobs.sum()
            return value, unused_token_count, logprobs.detach()

        def forward(remaining: Iterator[Pack], network: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            self.check()
            pack = with_routes(next(remaining), sequences, [router.number for router in self.expert_load.routers])
            return run_pack(network, pack), partial(finish, pack)

        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(packs),
            model=[network],
            num_microbatches=len(packs),
            seq_length=1,  # Megatron does not use it with variable lengths.
            micro_batch_size=1,
            forward_only=loss is None,
        )
        if not results or parallel_state.get_tensor_model_parallel_rank() > 0:
            return {}
        rows = [row for pack in packs for row in pack.rows]
        ends = np.cumsum([len(sequences[row].positions) for row in rows], dtype=np.int64)
        joined = torch.cat(results).cpu().numpy()  # Unless pairs are open, this is the only wait for the GPU.
        return dict(zip(rows, np.split(joined, ends), strict=False))

    def _networks(self) -> list[Any]:
        return [self.network, *filter(None, [self.reference]), *(frozen.network for frozen in self.frozen.values())]

    def _state_tensors(self) -> Iterator[Tensor]:
        for network in self._networks():
            yield from network.parameters()
        yield from self.optimizer.tensors_on_device()


def _sequences_of(update: Update) -> dict[int, Tokens]:
    return {number: row.tokens for number, row in update.rows.items()}


def _free_gib(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes / 2**30


def _write_stage(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    if is_first_in_stage():
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(tensors, folder, f"model-{parallel_state.get_pipeline_model_parallel_rank():02}")
    for _ in tensors:  # The other ranks must take part in each gather.
        pass
