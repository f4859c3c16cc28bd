"""Runs vLLM's own CUDA wheel on a CPU, for tests: its CPU platform, with the few C++ operators written in torch."""

from itertools import pairwise

import torch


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
