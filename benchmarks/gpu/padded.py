"""Trains with transformers on padded batches. It is the reference for values, and the baseline for speed."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.gpu.batches import LOSS
from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.updates import Tokens, Update
from rl_core.trainer.kernels.upload import upload


def forward_backward(model: Any, update: Update, micro_batch_size: int, temperature: float = 1.0) -> Tensor:
    """Replaces the model's gradient by that of the update's loss, and returns all logprobs end to end."""
    model.zero_grad()
    seen = []
    for rows in batched(update.rows.values(), micro_batch_size):
        logprobs = _logprobs(model, [row.tokens for row in rows], temperature)
        PolicyLoss(logprobs, rows, update.denominators, LOSS, partial(upload, device=model.device)).value.backward()
        seen.append(logprobs.detach())
    return torch.cat(seen)


def _logprobs(model: Any, sequences: Sequence[Tokens], temperature: float) -> Tensor:
    """Pads on the right, so that attention needs no mask, and computes no logits before the first reply."""
    width = max(len(tokens.ids) for tokens in sequences)
    first = min(int(tokens.positions[0]) for tokens in sequences)
    kept = width - first
    ids = upload(np.stack([np.pad(tokens.ids, (0, width - len(tokens.ids))) for tokens in sequences]), model.device)
    logits = model(ids[:, :-1], logits_to_keep=kept, use_cache=False).logits.float()
    if temperature != 1:
        logits = logits / temperature
    logprobs = -cross_entropy(logits.flatten(0, 1), ids[:, first:].flatten(), reduction="none")
    wanted = np.concatenate([row * kept + tokens.positions - first for row, tokens in enumerate(sequences)])
    return logprobs.index_select(0, upload(wanted, model.device))
