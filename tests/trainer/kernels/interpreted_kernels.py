"""Each kernel against the plain path. `test_interpreter.py` runs this file."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rl_core.trainer.attention import attend_padded
from rl_core.trainer.kernels import launcher, logprobs, proofs
from rl_core.trainer.kernels.attention import calls
from rl_core.trainer.kernels.attention import flash2 as flash
from rl_core.trainer.kernels.choice import failure, paths_for
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment

SMALL = replace(
    proofs.Shape(1, 3, 24, 100, has_head_norms=True, dtype=torch.float32, device=torch.device("cpu")),
    hidden_size=40,
    expert_shape=(24, 40),
    scan=proofs.ScanShape(8, 8, has_delta_rule=False, taps=3),
    has_windows=True,
    has_sinks=True,
    has_float32_logits=True,
    logit_cap=1.5,
)
SHAPES = {
    "no power of two": SMALL,
    "no head norms": replace(SMALL, groups=3, queries_per_group=1, head_size=64, has_head_norms=False, has_sinks=False),
    "qwen3": replace(
        SMALL, groups=2, queries_per_group=2, head_size=128, mlp_width=3072, has_float32_logits=False, logit_cap=None
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", [name for name in paths_for(SMALL) if name != "scan"])
def test_values_and_gradients_equal_the_plain_paths(name, shape, dtype):
    assert failure(name, replace(SHAPES[shape], dtype=dtype)) is None


@pytest.mark.parametrize(
    ("name", "kernel", "argument"),
    [
        ("logprobs", "logprobs_forward", 2),
        ("logprobs", "logprobs_forward", 3),
        ("logprobs", "logprobs_backward", 4),
        ("rope", "rope_forward", 4),
        ("rope", "rope_backward", 5),
        ("rope", "rope_backward", 6),
        ("rows", "gather_and_sum", 2),
        ("convolution", "convolution_forward", 4),
        ("convolution", "convolution_backward", 5),
        ("convolution", "convolution_backward", 6),
        ("convolution", "convolution_transposed", 3),
        ("attention", "merge_attention", 5),
        ("attention", "merge_attention", 6),
    ],
)
def test_the_proof_notices_when_any_output_of_any_kernel_is_off_by_a_twentieth(monkeypatch, name, kernel, argument):
    def launch(launched, grid, *arguments, real=launcher.launch, **constants):
        real(launched, grid, *arguments, **constants)
        if launched.fn.__name__ == kernel:
            arguments[argument].mul_(1.05)

    monkeypatch.setattr(launcher, "launch", launch)
    assert "differs from the plain path's" in failure(name, replace(SMALL, dtype=torch.bfloat16))


def test_the_proof_notices_a_backward_pass_that_ignores_the_merge(monkeypatch):
    def backward(upstream, query, key, value, output, normalisers, spans, real=flash.backward):
        own_output, _ = flash.forward(query, key, value, spans)
        return real(upstream, query, key, value, own_output, normalisers, spans)

    monkeypatch.setattr(flash, "backward", backward)
    assert "gradient of input 1 differs" in failure("attention", replace(SMALL, dtype=torch.bfloat16))


ONE_TOKEN = Segment(range(1))
PROMPT = Segment(range(2, 5))


@pytest.mark.parametrize(
    "segments",
    [
        [Segment(range(1))],
        [Segment(range(3)), Segment(range(3, 4))],
        [ONE_TOKEN, Segment(range(1, 2), ONE_TOKEN)],
        [Segment(range(2)), PROMPT, *(Segment(range(n, n + 1), PROMPT) for n in range(5, 14))],
    ],
    ids=["idle", "nothing shared", "single tokens", "more replies than copies"],
)
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (1, False), (3, True)])
def test_attention_on_the_smallest_packs(segments, window, has_sinks):
    tokens = segments[-1].own.stop
    layout = PackLayout(segments, torch.ones(tokens, 8), torch.zeros(tokens, 8))
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4) if has_sinks else None
    outputs = [attend(*inputs, layout, window, sinks) for attend in (calls.attend_with_flash2, attend_padded)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in outputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinite_and_nan_logits_stay_in_their_rows(monkeypatch):
    torch.manual_seed(0)
    logits = 30 * torch.randn(6, 5000)
    logits[1, :2048] = -torch.inf
    logits[2, 4999] = -torch.inf
    logits[3, 7] = torch.nan
    logits[4, 7] = torch.inf
    targets = torch.tensor([0, 3000, 4999, 1, 1, 2048])
    grads = []

    def launch(kernel, grid, computed, *arguments, real=launcher.launch, **constants):
        real(kernel, grid, computed.copy_(logits), *arguments, **constants)  # A product would turn -inf into NaN.
        grads.append(computed.clone())

    monkeypatch.setattr(launcher, "launch", launch)
    hidden = torch.zeros(6, 4, requires_grad=True)
    actual = logprobs.token_logprobs(hidden, torch.zeros(5000, 4), targets, 1.0, proofs.Alone())
    actual.sum().backward()
    sound = [0, 1, 2, 5]
    torch.testing.assert_close(actual[sound], logits.log_softmax(1)[range(6), targets][sound])
    torch.testing.assert_close(grads[-1][sound], (torch.eye(5000)[targets] - logits.softmax(1))[sound])
    assert not actual[3:5].isfinite().any()


def test_offsets_pass_32_bits():
    """Runs only the last program of a launch over 2³¹ entries. The untouched pages take no memory."""
    from triton.runtime.interpreter import interpreter_builder

    width = 2048
    rows = 2**20 + 4
    logits = torch.from_numpy(np.zeros((rows, width), dtype=np.float16))
    logits[-4:] = torch.randn(4, width)
    targets = torch.full((rows,), 5)
    normalisers, chosen = torch.zeros(2, rows)
    assert logits.numel() > 2**31

    def at_the_end(_x, y, z, real=interpreter_builder.set_grid_idx):
        interpreter_builder.set_grid_dim(rows // 4, 1, 1)
        real(rows // 4 - 1, y, z)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter_builder, "set_grid_idx", at_the_end)
        tensors = (logits, targets, normalisers, chosen)
        launcher.launch(logprobs.logprobs_forward, (1,), *tensors, rows, width, 0, 1.0, ROWS=4, COLUMNS=width, CAP=0.0)
    torch.testing.assert_close((chosen - normalisers)[-4:], logits[-4:].float().log_softmax(1)[:, 5])
