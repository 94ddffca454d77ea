"""Context parallelism. A rank holds one stretch of the pack, except where tokens see one another.

There the ranks trade places, so that each has the whole pack and some of the heads. Attention and the recurrent layers
then run as they do on one rank, shared prompts included.
"""

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor


def by_heads(tensor: Tensor) -> Tensor:
    """Trades this rank's [stretch, heads, …] for [pack, own heads, …]."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return tensor
    traded: Tensor = all_to_all(group, torch.cat(tensor.chunk(group.size(), dim=1)))
    return traded


def by_tokens(tensor: Tensor) -> Tensor:
    """Undoes `by_heads`."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return tensor
    return torch.cat(all_to_all(group, tensor).chunk(group.size()), dim=1)


def own_heads(parameter: Tensor) -> Tensor:
    """Returns the rows of a parameter that belong to the heads which `by_heads` gives this rank."""
    group = parallel_state.get_context_parallel_group()
    return parameter if group.size() == 1 else parameter.chunk(group.size())[int(group.rank())]
