"""Plain torch in the place of the CPU kernels that the small library lacks. They take a token at a time.

Each function has the name and the arguments of an operator in `torch.ops._C`, and changes the same ones in place.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F


def _sequences(boundaries):
    return [range(start, stop) for start, stop in pairwise(boundaries.tolist())]


def _for_each_head(by_group, heads):
    return by_group.float().repeat_interleave(heads // len(by_group), dim=0)


def causal_conv1d_update_cpu_vec(inputs, histories, filters, bias, activation, slots, *_):
    slots = slots.flatten().long()
    window = torch.cat([histories[slots], inputs.unsqueeze(-1).to(histories.dtype)], dim=-1)
    histories[slots] = window[..., 1:]
    filtered = (window.float() * filters).sum(-1)
    return F.silu(filtered if bias is None else filtered + bias).to(inputs.dtype)


def fused_gdn_gating_cpu(a_log, a, b, dt_bias):
    log_decay = -a_log.float().exp() * F.softplus(a.float() + dt_bias)
    return log_decay.unsqueeze(0), b.float().sigmoid().unsqueeze(0)


def _normalised(vectors):
    """The model adds 1e-6 under the root, which `F.normalize` does not. That shows in the logprobs."""
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def _delta_rule(queries, keys, values, log_decay, beta, states, slots, boundaries):
    """The first five arguments are [1, tokens, heads, ...], and a state is [heads, key size, value size]."""
    outputs = torch.empty_like(values)
    heads = values.shape[2]
    for slot, tokens in zip(slots.tolist(), _sequences(boundaries), strict=True):
        state = states[slot].float()
        for token in tokens:
            query = _normalised(_for_each_head(queries[0, token], heads)).unsqueeze(1)
            key = _normalised(_for_each_head(keys[0, token], heads)).unsqueeze(1)
            state = state * log_decay[0, token].exp().view(-1, 1, 1)
            surprise = values[0, token].unsqueeze(1) - key @ state
            state = state + beta[0, token].view(-1, 1, 1) * key.mT @ surprise
            outputs[0, token] = (query @ state).squeeze(1) / key.shape[-1] ** 0.5
        states[slot] = state
    return outputs


def chunk_gated_delta_rule_cpu(queries, keys, values, log_decay, beta, states, final, boundaries, *options):
    slots = options[2]
    return _delta_rule(queries, keys, values, log_decay, beta, states, slots, boundaries), None


def fused_sigmoid_gating_delta_rule_update_cpu(a_log, dt_bias, queries, keys, values, a, b, states, slots, ends, *_):
    log_decay, beta = fused_gdn_gating_cpu(a_log, a, b, dt_bias)
    return _delta_rule(queries, keys, values, log_decay, beta, states, slots, ends).transpose(0, 1)


def _mamba_token(state, inputs, step, rate, b, c, skip):
    """Returns the next state, of [heads, head size, state size], and the output."""
    heads = len(inputs)
    written = (step * inputs).unsqueeze(-1) * _for_each_head(b, heads).unsqueeze(1)
    state = state * torch.exp(step.unsqueeze(-1) * rate) + written
    read = state @ _for_each_head(c, heads).unsqueeze(-1)
    return state, read.squeeze(-1) + skip * inputs


def mamba_chunk_scan_fwd_cpu(outputs, states, inputs, steps, rate, b, c, skip, gate, boundaries):
    rate = rate.view(-1, 1, 1)
    for row, tokens in enumerate(_sequences(boundaries)):
        for token in tokens:
            step = steps[token].unsqueeze(-1)
            states[row], outputs[token] = _mamba_token(
                states[row], inputs[token], step, rate, b[token], c[token], skip.unsqueeze(-1)
            )


def selective_state_update_cpu(states, inputs, steps, rate, b, c, skip, gate, bias, softplus, sources, targets, *rest):
    outputs = rest[1]
    targets = sources if targets is None else targets
    for token, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        step = F.softplus(steps[token].float() + bias)
        states[target], outputs[token] = _mamba_token(
            states[source], inputs[token], step, rate, b[token], c[token], skip
        )


def mla_decode_kvcache(outputs, queries, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row].long()].flatten(0, 1)[:length]
        attention = torch.softmax(scale * queries[row] @ latents.T, dim=-1)
        outputs[row] = attention @ latents[:, : outputs.shape[-1]]


OPERATORS = (
    causal_conv1d_update_cpu_vec,
    fused_gdn_gating_cpu,
    chunk_gated_delta_rule_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    mla_decode_kvcache,
)
