"""Runs a pack through a network. The last pipeline stage gives logprobs, and the others give hidden states."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from rl_core.algorithm.truncation import Truncation
from rl_core.errors import RunFailed
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import IMAGE_SLOTS, KEPT_TOKENS, NO_TOKEN, ROUTED_EXPERTS
from rl_core.samples.sample import Ints
from rl_core.trainer.kept_sets import KeptSets
from rl_core.trainer.kernels.choice import Kernels
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.layout import PackLayout, Routing
from rl_core.trainer.logprobs import token_logprobs
from rl_core.trainer.pack import Pack, pad_pack
from rl_core.trainer.protocol import TrainerSpec
from rl_core.trainer.vision.images import PackImages


class PackForward:
    def __init__(
        self, model: ModelSpec, spec: TrainerSpec, config: Any, device: torch.device, kernels: Kernels
    ) -> None:
        """`config` is Megatron's."""
        policy = spec.policy
        self.truncation = Truncation.for_training(policy.generation)
        self.needs_untruncated = bool(spec.has_reference or spec.distillation)
        self.temperature = policy.generation.temperature / model.family.multipliers(model.config).logits
        self.replays_routes = policy.router_replay.enabled
        self.has_experts = model.experts is not None
        self.device = device
        fastest: Callable[..., Tensor] = kernels.fused.get("logprobs", token_logprobs)
        cap = model.family.logit_cap(model.config)
        self.token_logprobs = partial(fastest, float32_logits=model.float32_logits, cap=cap)
        self.plain_logprobs = partial(token_logprobs, float32_logits=model.float32_logits, cap=cap)
        self.rotary_width = model.rotary_width
        self.rotary = None
        if model.family.rotary:
            self.rotary = resolve_name(f"transformers.models.{model.family.rotary}")(model.config).to(device)
        self._dtype_example = torch.empty(0, dtype=model.dtype, device=device)
        self.tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.context_group = parallel_state.get_context_parallel_group()
        self.sequence_ranks = self.tensor_group.size() if config.sequence_parallel else 1
        self.images = PackImages(model, policy, config, device) if model.vision else None

    def __call__(self, network: Any, pack: Pack, *, is_reference: bool = False, aux_loss_weight: float = 0.0) -> Tensor:
        real_tokens = len(pack.ids) if pack.rows else 0
        pack = pad_pack(pack, self.context_group.size() * self.sequence_ranks)
        stretch = _share(range(len(pack.ids)), self.context_group.rank(), self.context_group.size())
        routed = _share(stretch, self.tensor_group.rank() % self.sequence_ranks, self.sequence_ranks)
        replayed = None
        if self.replays_routes and not is_reference and ROUTED_EXPERTS in pack.arrays:
            replayed = upload(pack.arrays[ROUTED_EXPERTS][routed.start : routed.stop], self.device)
        real = range(routed.start, min(routed.stop, real_tokens))
        sequences = None
        if self.has_experts:
            sequences = upload(_sequences_of_tokens(pack)[real.start : real.stop], self.device)
        routing = Routing(len(real), replayed, aux_loss_weight, sequences)
        layout = self._layout(pack, routing)

        def output_head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            weight = output_layer.weight if output_weight is None else output_weight
            return self._logprobs(hidden_states, weight, pack, stretch, is_reference)

        ids = upload(pack.ids[stretch.start : stretch.stop], self.device)
        embedded = self._add_images(getattr(network, "module", network), pack, layout, stretch, routed)
        output: Tensor = network(
            ids[None], None, None, embedded, packed_seq_params=layout, output_processor=output_head
        )
        return output

    def _add_images(self, network: Any, pack: Pack, layout: PackLayout, stretch: range, own: range) -> Tensor | None:
        """Completes the layout, and returns the first layer's input. With None, the network embeds the ids itself."""
        if self.images is None:
            if IMAGE_SLOTS in pack.arrays:
                raise RunFailed("A sample has an image, and a model that must read it has no vision tower.")
            return None
        layout.bidirectional = self.images.bidirectional(pack)
        if layout.windowed:
            layout.windowed.bidirectional = layout.bidirectional
        if not network.pre_process:
            return None
        embedded, layout.deepstack = self.images.embed(network, pack, stretch, own)
        return embedded

    def _layout(self, pack: Pack, routing: Routing) -> PackLayout:
        if not hasattr(self.rotary, "layer_types"):
            return PackLayout(pack.segments, *self._angles(pack), routing)
        kinds: list[str] = self.rotary.layer_types  # type: ignore[union-attr]
        layouts = {kind: PackLayout(pack.segments, *self._angles(pack, kind), routing) for kind in kinds}
        windowed = layouts.get("sliding_attention")
        layout = layouts.get("full_attention") or layouts["sliding_attention"]
        layout.windowed = None if windowed is layout else windowed
        return layout

    def _angles(self, pack: Pack, *layer_type: str) -> tuple[Tensor, Tensor]:
        """Returns RoPE's cosines and sines, as [tokens, rotary width]."""
        if self.rotary is None:
            none = self._dtype_example.new_empty(len(pack.ids), 0)
            return none, none
        positions = upload(self.images.positions(pack) if self.images else pack.positions, self.device).unsqueeze(-2)
        if hasattr(self.rotary, "mrope_section"):  # It takes a position in time, height and width. For text they agree.
            positions = positions.expand(3, -1, -1)
        cos, sin = self.rotary(self._dtype_example, positions, *layer_type)
        if 2 * cos.shape[-1] == self.rotary_width:  # Most families repeat the angles for a head's two halves.
            return cos[0].repeat(1, 2), sin[0].repeat(1, 2)
        return cos[0], sin[0]

    def _logprobs(self, hidden: Tensor, weight: Tensor, pack: Pack, stretch: range, is_reference: bool) -> Tensor:
        """Returns all of the pack's logprobs. Each context-parallel rank computes those that its stretch predicts."""
        if self.sequence_ranks > 1:  # `token_logprobs` itself sums the gradient over the ranks.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tensor_group)

        def compute(sources: Ints, wanted: Ints | slice) -> Tensor:
            predicting = hidden.squeeze(1).index_select(0, upload(sources, self.device))
            targets = upload(pack.targets[wanted], self.device)
            arguments = (predicting, weight, targets, self.temperature, self.tensor_group)
            if is_reference or not self.truncation:
                return self.token_logprobs(*arguments)
            truncated = self.plain_logprobs(*arguments, self._kept_sets(pack, wanted))
            if not self.needs_untruncated:
                return truncated
            return torch.stack([truncated, self.token_logprobs(*arguments)], dim=1)

        if self.context_group.size() == 1:
            return compute(pack.sources, slice(None))
        (own,) = np.nonzero((pack.sources >= stretch.start) & (pack.sources < stretch.stop))
        # A spare first entry keeps a rank that predicts nothing in the backward pass.
        own_logprobs = compute(np.r_[0, pack.sources[own] - stretch.start], np.r_[0, own])[1:]
        placed = own_logprobs.new_zeros(len(pack.sources), *own_logprobs.shape[1:])
        placed = placed.index_copy(0, upload(own, self.device), own_logprobs)
        summed: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(placed, self.context_group)
        return summed

    def _kept_sets(self, pack: Pack, wanted: Ints | slice) -> KeptSets:
        none_reported = np.full((len(pack.targets), 1), NO_TOKEN, dtype=np.int32)
        reported = pack.arrays.get(KEPT_TOKENS, none_reported)[wanted]
        return KeptSets(self.truncation, reported, self.tensor_group, self.device)


def _sequences_of_tokens(pack: Pack) -> Ints:
    counts = np.array([segment.sequences for segment in pack.segments], dtype=np.int64)
    return counts.repeat([len(segment.own) for segment in pack.segments])


def _share(tokens: range, rank: int, ranks: int) -> range:
    size = len(tokens) // ranks
    return tokens[rank * size : (rank + 1) * size]
