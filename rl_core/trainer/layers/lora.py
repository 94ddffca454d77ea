"""LoRA: a frozen matrix W acts as W + scale × B @ A, and only the thin A and B are trained.

Each of a checkpoint's matrices has an adapter of its own, as in peft, also where Megatron fuses several. Every
tensor-parallel rank holds the adapters whole, and uses the rows or columns that belong to its shard.
"""

import math
import zlib
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rl_core.config.policy.trainer import Peft
from rl_core.model.families.family import WeightRule
from rl_core.trainer.state.fusion import fuse, unfuse


class Adapter(nn.Module):
    def __init__(self, peft: Peft) -> None:
        super().__init__()
        self.dim = peft.dim
        self.scale = peft.alpha / peft.dim
        self.init_method = peft.lora_A_init_method
        self.enabled = True
        self.a = nn.ParameterList()
        self.b = nn.ParameterList()

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns A and B for this rank's shard of the whole fused matrix."""
        raise NotImplementedError

    def change(self, rows: int | None = None) -> Tensor:
        """Returns what the adapter adds to this rank's shard, or to its first rows, in float32."""
        a, b = self.factors()
        return self.scale * b[..., :rows, :].float() @ a.float()

    def _add_pair(self, names: list[str], like: Tensor, outputs: int, inputs: int) -> None:
        """Adds an A and a B, stacked if there are several names. A name fixes its A, so no layout changes it."""
        draws = [torch.Generator().manual_seed(zlib.crc32(name.encode())) for name in names]
        stack = like.shape[:-2]
        a = torch.stack([self._draw(inputs, draw) for draw in draws]).view(*stack, self.dim, inputs)
        self.a.append(nn.Parameter(a.to(like.device, like.dtype)))
        self.b.append(nn.Parameter(like.new_zeros(*stack, outputs, self.dim)))

    def _draw(self, inputs: int, generator: torch.Generator) -> Tensor:
        if self.init_method == "xavier":
            return torch.randn(self.dim, inputs, generator=generator, device="cpu") * math.sqrt(2 / (self.dim + inputs))
        uniform = torch.rand(self.dim, inputs, generator=generator, device="cpu")
        return (2 * uniform - 1) * float(inputs**-0.5)


class LinearAdapter(Adapter):
    """The adapters of one of Megatron's linear modules, which it joins as a forward hook."""

    def __init__(
        self, peft: Peft, module: Any, rule: WeightRule, names: dict[int, str], config: Any, network: Any
    ) -> None:
        """`names` has the checkpoint's name of each adapted part, by its index. `config` is transformers'."""
        super().__init__(peft)
        self.rule = rule
        self.names = names
        self.hf_config = config
        self.group = network.pg_collection.tp
        self.divides_tokens = network.config.sequence_parallel
        shards = [module.weight.to("meta")] * (1 if rule.split_dim is None else self.group.size())
        self.shapes = [part.shape for part in unfuse(rule, shards, config)]
        for index, name in names.items():
            self._add_pair([name], module.weight, *self.shapes[index])
        for factor, is_split in ((self.a, rule.split_dim == 1), (self.b, rule.split_dim == 0)):
            for (
                parameter
            ) in factor:  # A rank that uses a part of it, or sees a part of the tokens, has a part of the sum.
                parameter.sum_gradients_across_tp_domain = is_split or self.divides_tokens
        module.register_forward_hook(self._add_to_output)

    def factors(self) -> tuple[Tensor, Tensor]:
        rank, ranks = self.group.rank(), self.group.size()
        a = torch.cat(list(self.a))
        # Each part's B gets the columns that meet its own A, and zeros in the others.
        parts = [a.new_zeros(rows, len(a)) for rows, _ in self.shapes]
        for number, (index, b) in enumerate(zip(self.names, self.b, strict=True)):
            parts[index] = pad(b, (number * self.dim, len(a) - (number + 1) * self.dim))
        if self.rule.split_dim == 1:
            return a.chunk(ranks, dim=1)[rank], parts[0]
        return a, fuse(self.rule, parts, self.hf_config, rank, ranks)

    def _add_to_output(self, _module: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not self.enabled:
            return output
        a, b = self.factors()
        addition = linear(self._across_ranks(linear(inputs[0], a)) * self.scale, b)
        if isinstance(output, Tensor):
            return output + addition
        product, bias = output
        return product + addition, bias

    def _across_ranks(self, thin: Tensor) -> Any:
        """Does to the thin activations what the frozen module does to its input, or to its output."""
        match self.rule.split_dim, self.divides_tokens:
            case 0, True:
                return tensor_parallel.gather_from_sequence_parallel_region(thin, group=self.group)
            case 0, False:
                return tensor_parallel.copy_to_tensor_model_parallel_region(thin, self.group)
            case 1, True:
                return tensor_parallel.reduce_scatter_to_sequence_parallel_region(thin, group=self.group)
            case 1, False:
                return tensor_parallel.reduce_from_tensor_model_parallel_region(thin, self.group)
        return thin


class ExpertAdapter(Adapter):
    """An adapter for each of this rank's experts, stacked as their matrices are."""

    def __init__(self, peft: Peft, matrices: Any, names: list[str]) -> None:
        super().__init__(peft)
        self._add_pair(names, matrices, *matrices.shape[1:])
        for parameter in self.parameters():
            parameter.allreduce = getattr(matrices, "allreduce", True)  # type: ignore[attr-defined]

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a[0], self.b[0]
