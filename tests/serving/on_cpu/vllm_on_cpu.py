"""Runs vLLM's own CUDA wheel on a CPU, for tests: its CPU platform, with the few C++ operators written in torch."""

from itertools import pairwise

import torch
from torch.nn import functional


def platform():
    return "vllm_on_cpu_platform.Platform"


def slots(starts, positions, table, mapping, block):
    count = int(starts[-1])
    request = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff())
    mapping[:count] = table[request, positions[:count] // block] * block + positions[:count] % block


def store(key, value, key_cache, value_cache, mapping, *_, **__):
    block, n = key_cache.shape[2], min(len(mapping), len(key))
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[mapping[:n] // block, :, mapping[:n] % block] = new[:n]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest):
    assert rest["alibi_slopes"] is None
    cap, sinks, window = rest["softcap"], rest["s_aux"], rest["sliding_window"]
    for (a, b), n, blocks in zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=False):
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for cache in (key_cache, value_cache))
        k, v = (each.repeat_interleave(query.shape[1] // len(k), dim=0) for each in (k, v))
        scores = scale * query[a:b].transpose(0, 1) @ k.mT
        ages = torch.arange(n - (b - a), n)[:, None] - torch.arange(n)
        is_seen = (ages >= 0) & (ages < (window if window > 0 else n))
        scores = torch.where(is_seen, cap * torch.tanh(scores / cap) if cap else scores, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, b - a, 1).to(scores)], dim=-1)
        output[a:b] = (scores.softmax(dim=-1)[..., :n] @ v).transpose(0, 1)


def attend_to_latents(output, query, cache, scale, block_table, seq_lens):
    for request, (n, blocks) in enumerate(zip(seq_lens.tolist(), block_table, strict=True)):
        latents = cache[blocks].flatten(0, -2)[:n]
        output[request] = (scale * query[request] @ latents.T).softmax(dim=-1) @ latents[:, : output.shape[-1]]


def attend_linearly(qkv, b, a, output, name):
    """Qwen3.5's convolution and gated delta rule, a token at a time. The requests that write come first."""
    from vllm.forward_context import get_forward_context

    context, name = get_forward_context(), getattr(name, "value", name)
    if context.attn_metadata is None:  # a warm-up
        return
    layer, batch = context.no_compile_layers[name], context.attn_metadata[name]
    taps, (histories, states) = layer.conv1d.weight.flatten(1).T, layer.kv_cache
    sizes = [layer.key_dim // layer.tp_size] * 2 + [layer.value_dim // layer.tp_size]
    decays, rates = (-layer.A_log.exp() * functional.softplus(a + layer.dt_bias)).exp(), b.sigmoid()
    spans = pairwise(batch.non_spec_query_start_loc.tolist())
    for request, (slot, span) in enumerate(zip(batch.non_spec_state_indices_tensor.tolist(), spans, strict=False)):
        history, state = histories[slot].view(len(taps) - 1, -1), states[slot]  # [heads, values, keys]
        if request >= batch.num_decodes and not batch.has_initial_state[request]:
            history[:], state[:] = 0, 0
        for token in range(*span):
            window = torch.cat([history, qkv[token, None]])
            history[:] = window[1:]
            q, k, v = (part.view(-1, layer.head_k_dim) for part in functional.silu((window * taps).sum(0)).split(sizes))
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q, k = (x.repeat_interleave(len(v) // len(x), dim=0)[:, None].to(state) for x in (q, k))
            state *= decays[token, :, None, None]
            state += (rates[token, :, None] * (v - (state * k).sum(-1)))[..., None] * k
            output[token] = (state * q).sum(-1) * layer.head_k_dim**-0.5


def mix_experts(output, x, gate_up, down, gate_up_bias, down_bias, weights, ids, activation, *_):
    assert (gate_up_bias, down_bias, activation) == (None, None, "silu")
    gate, up = torch.einsum("tkrc,tc->tkr", gate_up[ids], x).chunk(2, dim=-1)
    output[:] = torch.einsum("tkrc,tkc,tk->tr", down[ids], functional.silu(gate) * up, weights.to(x))


def top_softmax(weights, ids, _places, logits, renormalize, _bias):
    chosen = logits.float().softmax(dim=-1).topk(ids.shape[-1])
    weights[:], ids[:] = chosen.values / (chosen.values.sum(dim=-1, keepdim=True) if renormalize else 1), chosen.indices


# ---- The batch's bookkeeping: greedy sampling, no speculation


def _requests(index, starts):
    return zip(index.tolist(), starts.tolist(), starts.tolist()[1:], strict=False)


def gather_block_table_cpu(table, out, index, counts, rows):
    for i, r in enumerate(index.tolist()):
        out[i, : counts[r]] = table[r, : counts[r]]


def compute_slot_mapping_cpu(table, out, index, starts, positions, block, enabled, pad):
    out.fill_(pad)
    if enabled:
        slots(starts[: len(index) + 1], positions, table[index], out, block)


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def prepare_prefill_inputs_cpu(ids, _next, index, starts, tokens, prefill, done):
    for r, a, b in _requests(index, starts):
        if done[r] < prefill[r]:
            ids[a:b] = tokens[r, done[r] : done[r] + b - a]


def prepare_pos_seq_lens_cpu(index, starts, done, positions, lengths):
    lengths.zero_()
    for i, (r, a, b) in enumerate(_requests(index, starts)):
        positions[a:b], lengths[i] = done[r] + torch.arange(b - a), done[r] + b - a


def combine_sampled_and_draft_tokens_cpu(ids, index, last, starts, lengths, prefill, *_):
    for i, (r, _a, b) in enumerate(_requests(index, starts)):
        if lengths[i] > prefill[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : len(index) + 1].long() - 1


def post_update_cpu(index, done, last, _counts, sampled, how_many, _rejected, starts, tokens, total):
    """A pipeline's earlier ranks give no `starts`, since they have counted those tokens already."""
    starts = torch.zeros(len(index) + 1, dtype=torch.int32) if starts is None else starts
    for i, (r, a, b) in enumerate(_requests(index, starts)):
        if r >= 0:
            done[r] += b - a
            if how_many[i]:
                last[r] = tokens[r, total[r]] = int(sampled[i, 0])
                total[r] += 1


def get_prompt_logprobs_token_ids_cpu(count, starts, index, done, tokens):
    return torch.cat([tokens[r, done[r] + 1 : done[r] + 1 + b - a] for r, a, b in _requests(index, starts)]).long()
