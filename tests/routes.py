"""Records the experts that a transformers model chooses, and makes another one choose the same."""

from collections import deque
from contextlib import ExitStack

import torch
from torch.overrides import TorchFunctionMode

from rl_core.samples.arrays import ROUTED_EXPERTS


@torch.no_grad()
def routes_of(model, token_ids):
    """Returns a sequence's per-token arrays, as a generator that took this model's routes would."""
    chosen = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])))
        model(torch.from_numpy(token_ids[None, :-1]).long().to(model.device))
    return {ROUTED_EXPERTS: torch.stack(chosen, 1).sort().values.cpu().numpy().astype(ROUTED_EXPERTS.dtype)}


class Choices(TorchFunctionMode):
    """Records the indices that each `topk` gives. With `follow`, it gives those of an earlier record instead."""

    def __init__(self, follow=None):
        super().__init__()
        self.follows = follow is not None
        self.indices = deque(follow.indices if self.follows else ())

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        if not self.follows:
            self.indices.append(result.indices)
            return result
        indices = self.indices.popleft()
        return torch.return_types.topk((args[0].gather(-1, indices), indices))
