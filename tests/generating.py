"""Tiny models whose fused step runs on the test's device, which may be the emulator."""

import copy
import ctypes
from contextlib import contextmanager

import pytest

import qgen

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from qgen.models.generation import places  # noqa: E402
from qgen.runtime.cuda.step.transformer import Tiles  # noqa: E402
from qgen.torch import Linear, Packed  # noqa: E402

SIZES = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.05}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "attention_factor": 1.3}
LONG_ROPE |= {"short_factor": [1.1] * 8, "long_factor": [4.0] * 8, "factor": 8.0}
SOFT_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5}
NO_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN, "max_position_embeddings": 256},
    "mistral": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gemma2": {"sliding_window": 7, "query_pre_attn_scalar": 4} | SOFT_CAPS,
    "gemma3_text": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 256},
    "phi3": {"sliding_window": 12, "head_dim": 32, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14}
    | NO_TOKENS,
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 7},
    "granite": {
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.3,
        "logits_scaling": 0.5,
        "attention_multiplier": 0.3,
    },
    "smollm3": {"no_rope_layer_interval": 2} | NO_TOKENS,
    "ministral3": {
        "rope_parameters": YARN | {"llama_4_scaling_beta": 2.0, "original_max_position_embeddings": 4},
        "max_position_embeddings": 16,
    },
}
PROMPT = [[5, 17, 250, 9, 33, 120, 8, 64, 64, 201, 3]]


class Emulated(places.Place):
    """Copies a model on the CPU into the emulator."""

    def __init__(self, backend):
        self.torch_device, self.backend, self.kept = torch.device("cpu"), backend, []

    def array(self, tensor):
        self.kept.append(self.backend.to_device(tensor.detach().view(torch.uint8).numpy()))
        return places.Nowhere().array(tensor)._replace(pointer=self.kept[-1].pointer)

    def tiles(self, packed):
        self.kept.append(qgen.Weights(packed.format, packed.packed(), self.backend))
        return Tiles(packed.format, packed.shape, self.kept[-1].matrix)

    def allocate(self, size):
        return self.backend.allocate(size)

    def tensor(self, buffer, dtype):
        return torch.frombuffer((ctypes.c_char * buffer.size).from_address(buffer.pointer), dtype=dtype)

    @contextmanager
    def current(self):
        yield 0

    aside = current


def packed_and_dense(backend, family="llama", dtype=torch.float32, fmt="Q8_0", **changes):
    """A packed model that the backend can run, and its dense twin in float32 on the CPU."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    dense = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    dense.generation_config.eos_token_id, dense.generation_config.pad_token_id = None, 0
    for parameter in dense.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    for name, parameter in dense.named_parameters():
        if name.endswith(("sinks", "proj_bias", "router.bias")):
            parameter += torch.randn_like(parameter) + 3 * name.endswith("sinks")
    model = qgen.torch.quantize_model(copy.deepcopy(dense), fmt)
    for path, module in model.named_modules():
        twin = dense.get_submodule(path) if not isinstance(module, Packed) else None
        if isinstance(module, Linear):
            twin.weight.copy_(module.dense().weight)
        elif isinstance(module, qgen.torch.Experts):
            gate, up, down = (packed.dequantize() for packed in (module.gate, module.up, module.down))
            twin.gate_up_proj.copy_(
                torch.stack([gate, up], dim=2).flatten(1, 2).mT
                if module.layout.is_interleaved
                else torch.cat([gate, up], 1)
            )
            twin.down_proj.copy_(down.mT if module.layout.is_interleaved else down)
    return model.to("cpu" if backend.is_emulated else "cuda", dtype), dense


def generate(model, prompts=PROMPT, mask=None, **options):
    ids = torch.as_tensor(prompts).to(model.device)
    mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask).to(model.device)
    return model.generate(ids, attention_mask=mask, **{"max_new_tokens": 6} | options)


def padded(*lengths):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return torch.randint(1, 300, mask.shape, generator=torch.Generator().manual_seed(1)) * mask, mask.long()
