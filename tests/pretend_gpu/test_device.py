"""The pretend GPU itself: it refuses what CUDA refuses, accepts what CUDA accepts, and leaves nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import grouped_mm, scaled_dot_product_attention
from triton.backends.compiler import GPUTarget

from tests.pretend_gpu.device import pretend_gpu

pytestmark = pytest.mark.pretend_gpu

MIXED = "Expected all tensors to be on the same device"


@triton.jit
def total(values, result, BLOCK: tl.constexpr):
    block = tl.load(values + tl.arange(0, BLOCK))
    tl.store(result, tl.sum(block) + block.max())


class HostBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones(2)


def emptied(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def attend(dtype=torch.bfloat16, offset_dtype=torch.int32, longest=4):
    heads = torch.ones(4, 1, 8, dtype=dtype, device="cuda")
    offsets = torch.tensor([0, 4], dtype=offset_dtype, device="cuda")
    return varlen_attn(heads, heads, heads, offsets, offsets, longest, longest)


def grouped(dtype=torch.bfloat16, width=8, start=0, offset_dtype=torch.int32, offset_device="cuda"):
    rows = torch.ones(start + 4 * width, dtype=dtype, device="cuda")[start:].view(4, width)
    matrices = torch.ones(2, 8, width, dtype=dtype, device="cuda")
    ends = torch.arange(1, 4, 2, dtype=offset_dtype, device=offset_device)
    return grouped_mm(rows, matrices.mT, offs=ends)


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


MISTAKES = {
    "arithmetic": (lambda x: x + torch.ones(2), MIXED),
    "cat": (lambda x: torch.cat([x, torch.ones(2)]), MIXED),
    "a host scalar is written": (lambda x: torch.zeros(()).add_(x.sum()), MIXED),
    "index_select": (lambda x: x.index_select(0, torch.tensor([0])), MIXED),
    "a host tensor is indexed": (lambda x: torch.ones(2)[x.long()], "indices should be"),
    "in a backward pass": (lambda x: HostBackward.apply(x.requires_grad_()).backward(), MIXED),
    "in a thread": (lambda x: in_a_thread(lambda: x + torch.ones(2)), MIXED),
    "in inference mode": (torch.inference_mode()(lambda x: x @ torch.ones(2)), MIXED),
    "numpy": (lambda x: x.numpy(), "can't convert cuda:0"),
    "a host generator": (lambda x: torch.rand(2, device="cuda", generator=torch.Generator()), "for generator"),
    "an emptied storage": (lambda x: emptied(x) + 1, "illegal memory access"),
    "triton": (lambda x: total[(1,)](x, torch.ones(1), BLOCK=2), "cannot be accessed from Triton"),
    "flash in float32": (lambda x: attend(dtype=torch.float32), "only support fp16 and bf16"),
    "flash with int64 offsets": (lambda x: attend(offset_dtype=torch.int64), "dtype int32"),
    "flash with a short max_seqlen": (lambda x: attend(longest=3), "longer than max_seqlen"),
    "groups with offsets on the host": (lambda x: grouped(offset_device="cpu"), MIXED),
    "groups with int64 offsets": (lambda x: grouped(offset_dtype=torch.int64), "have to be int32"),
    "groups in float64": (lambda x: grouped(dtype=torch.float64), "Float32, BFloat16 or Float16"),
    "groups with an odd width": (lambda x: grouped(width=12), "multiple of 16 bytes"),
    "groups at an odd address": (lambda x: grouped(start=1), "aligned to 16 bytes"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_cudas_error(mistake):
    work, message = MISTAKES[mistake]
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        work(torch.ones(2, device="cuda"))


def test_what_cuda_accepts_works_and_lands_on_the_right_device():
    with pretend_gpu():
        leaf = torch.tensor([1.0, 2.0], requires_grad=True)
        values = leaf.cuda() * torch.tensor(3.0)
        with torch.device("cuda"):
            by_default = torch.ones(2)
        results = [values[torch.tensor([1])], values.new_zeros(2), torch.ones(2).to(values), by_default]
        assert {result.device for result in results} == {torch.device("cuda", 0)}
        values[1:].sum().backward()
        assert leaf.grad.is_cpu and leaf.grad.tolist() == [0, 3]
        assert values.detach().cpu().numpy().tolist() == values.tolist() == [3, 6]


def test_a_non_blocking_download_arrives_only_when_the_host_waits():
    with pretend_gpu() as gpu:
        host = torch.zeros(2, pin_memory=True)
        host.copy_(torch.ones(2, device="cuda"), non_blocking=True)
        assert (host.tolist(), gpu.syncs.total()) == ([0, 0], 0)
        torch.cuda.synchronize()
        assert (host.tolist(), gpu.syncs.total()) == ([1, 1], 1)


@pytest.mark.parametrize(("dtype", "waits"), [(torch.bfloat16, 0), (torch.float32, 1)])
def test_a_grouped_product_waits_unless_it_is_in_bfloat16_and_leaves_spare_rows_unwritten(dtype, waits):
    with pretend_gpu() as gpu:
        output = grouped(dtype)
        assert gpu.syncs.total() == waits
        assert (output[:3] == 8).all() and output[3].isnan().all()


def test_nccl_refuses_host_tensors_and_gloo_takes_them():
    with pretend_gpu():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            dist.all_reduce(torch.ones(2, device="cuda"))
            dist.all_reduce(torch.ones(2), group=dist.new_group(backend="gloo"))
            for group in (None, dist.new_group()):
                with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                    dist.all_reduce(torch.ones(2), group=group)
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("backing", ["cpu", "meta"])
def test_memory_is_counted_by_storage(backing):
    with pretend_gpu(backing) as gpu:
        first = torch.ones(100, device="cuda")
        view = (first + 1)[:10]
        assert gpu.live == 800
        emptied(first)
        assert gpu.live == 400
        del view
        assert (gpu.live, gpu.peak) == (0, 800)


def test_flash_attention_equals_sdpa_with_a_mask_from_the_bottom_right():
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4, 8), (5, 2, 8), (5, 2, 8)]
    heads = [torch.randn(shape, generator=generator).half().requires_grad_() for shape in shapes]
    by_head = [tensor.float().transpose(0, 1) for tensor in heads]
    expected = scaled_dot_product_attention(*by_head, torch.ones(3, 5).tril(2).bool(), enable_gqa=True).transpose(0, 1)
    with pretend_gpu():
        offsets = [torch.tensor([0, length], dtype=torch.int32, device="cuda") for length in (3, 5)]
        output = varlen_attn(*(tensor.cuda() for tensor in heads), *offsets, 3, 5, window_size=(-1, 0), enable_gqa=True)
        actual = output.float().cpu()
        gradients = torch.autograd.grad(actual.square().sum(), heads)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.square().sum(), heads), rtol=0, atol=1e-2)


def test_triton_is_interpreted_inside_and_still_compiles_afterwards(tmp_path, monkeypatch):
    with pretend_gpu() as gpu:
        result = torch.empty(1, device="cuda")
        total[(1,)](torch.arange(4.0, device="cuda"), result, BLOCK=4)
        assert (result.item(), gpu.kernels["triton::total"]) == (9, 1)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {"values": "*fp32", "result": "*fp32", "BLOCK": "constexpr"}
    assert triton.compile(triton.compiler.ASTSource(total, types, {"BLOCK": 4}), GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_nothing_is_left_behind_even_after_an_error():
    owners = (torch.cuda, torch.autograd, torch.UntypedStorage, dist, tl, tl.core, triton.JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match=MIXED), pretend_gpu():
            kept = pool.submit(torch.ones, 2, device="cuda").result()
            kept + torch.ones(2)
        assert kept.is_cpu and pool.submit(lambda: (kept + torch.ones(2)).is_cpu).result()
    for owner, attributes in zip(owners, before, strict=True):
        assert [name for name, value in attributes.items() if vars(owner)[name] is not value] == []
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU")
