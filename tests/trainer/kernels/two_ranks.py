"""What each of two ranks runs for `test_two_ranks.py`, in Triton's interpreter. Its argument is a folder."""

import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rl_core.trainer import megatron
from rl_core.trainer.kernels import choice, logprobs, proofs


def check_split_vocabulary():
    """Each rank has more than one slice, and the targets lie on both sides of every border."""
    torch.manual_seed(0)
    own = logprobs.SLICE + 5
    hidden = torch.randn(6, 16, requires_grad=True)
    weight = torch.randn(2 * own, 16, requires_grad=True)
    targets = torch.tensor([0, own - 1, own, own + 1, own + logprobs.SLICE, 2 * own - 1])
    upstream = torch.randn(6)
    expected = (hidden @ weight.T / 0.7).log_softmax(1)[range(6), targets]
    hidden_grad, weight_grad = torch.autograd.grad(expected, (hidden, weight), upstream)
    part = weight.chunk(2)[dist.get_rank()]
    actual = logprobs.token_logprobs(hidden, part, targets, 0.7, dist.group.WORLD)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    grads = torch.autograd.grad(actual, (hidden, part), upstream)
    torch.testing.assert_close(grads, (hidden_grad, weight_grad.chunk(2)[dist.get_rank()]), rtol=0, atol=1e-4)


def check_common_choice():
    shape = proofs.Shape(1, 1, 8, 8, has_head_norms=False, dtype=torch.float32, device=torch.device("cpu"))
    with (
        patch.object(choice, "candidates", lambda *_: ["rope", "swiglu"]),
        patch.object(choice, "failure", lambda name, _: "it broke" if (name, dist.get_rank()) == ("rope", 1) else None),
    ):
        kernels = choice.choose_kernels("auto", shape)
    assert (list(kernels.fused), kernels.fallbacks) == (["swiglu"], {"rope": "on rank 1, it broke"})


def train(spec, updates, folder):
    """Returns, for each update, which buckets were already being summed when the backward pass ended."""
    under_way = []
    with closing(megatron.MegatronTrainer(spec, torchrun=True)) as trainer:

        def finish(*arguments, real=trainer.ddp.finish_grad_sync, **options):
            under_way.append([group.grad_reduce_handle is not None for group in trainer.ddp.bucket_groups])
            real(*arguments, **options)

        trainer.ddp.finish_grad_sync = finish
        for number, update in enumerate(updates):
            trainer.forward_backward(update)
            trainer.publish(folder / str(number), gradient=True)
    return under_way


def main(folder):
    specs, updates = torch.load(folder / "work.pt", weights_only=False)
    dist.init_process_group("gloo")
    check_split_vocabulary()
    check_common_choice()
    with (
        patch.object(megatron, "BUCKET_PARAMETERS", 20_000),
        patch.object(dist, "init_process_group"),
        patch.object(megatron, "leave_ranks", parallel_state.destroy_model_parallel),
    ):
        for name, spec in specs.items():
            _, *later = train(spec, updates, folder / name)  # In its first pass, Megatron only counts the gradients.
            assert all(len(buckets) > 1 and all(buckets) for buckets in later), (name, later)
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
