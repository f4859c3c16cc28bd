"""`generate` on the fused step and by graph replay, against transformers' own loop on the dequantized model."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from generating import FAMILIES, PROMPT, generate, padded
from models import english, real_model
from support import spec_of

import qgen

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from qgen.models.generation import engines, fused, head_start, replay  # noqa: E402
from qgen.models.loading import build_model  # noqa: E402
from qgen.runtime.cuda.plan import facts  # noqa: E402
from qgen.runtime.cuda.step import batch  # noqa: E402
from qgen.torch import Embedding, Experts, Linear, Packed  # noqa: E402


@pytest.fixture
def only_fused(monkeypatch):
    decode = replay.decode

    def dense_only(loop, model, *inputs, **settings):
        assert not qgen.torch.packed.packed_in(model), engines.engine_of(model)
        return decode(loop, model, *inputs, **settings)

    monkeypatch.setattr(replay, "decode", dense_only)


def with_logits(model, *inputs, **options):
    return generate(model, *inputs, return_dict_in_generate=True, output_logits=True, **options)


def divergence(result, dense, mask=None):
    """The mean KL divergence of the steps' logits from the dense model's for the same tokens."""
    ids, ours = result.sequences[:, :-1].cpu(), torch.stack(result.logits, dim=1).cpu().log_softmax(-1)
    mask = (
        torch.ones_like(ids)
        if mask is None
        else torch.nn.functional.pad(torch.as_tensor(mask), (0, ours.shape[1] - 1), value=1)
    )
    exact = dense(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    exact = exact[:, -ours.shape[1] :].log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


@pytest.mark.usefixtures("only_fused")
class TestTheFusedStep:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_logits_are_the_dense_models(self, family, build, any_device):
        if any_device.is_emulated and any_device.gpu.arch != "sm_90a" and family != "qwen2_moe":
            pytest.skip("one family is enough for the emulator's second architecture")
        model, dense = build(family, **{"original_max_position_embeddings": 9} if family == "phi3" else {})
        steps = 8 if any_device.is_emulated else 300
        result = with_logits(model, max_new_tokens=steps, do_sample=True, top_k=0)
        assert len(result.logits) == steps
        has_experts = any(isinstance(module, Experts) for module in model.modules())  # rounding may choose others
        assert divergence(result, dense) < (3e-3 if has_experts else 3e-4)

    def test_a_large_models_kernels_have_facts_and_give_the_same_logits(self, build, device, monkeypatch):
        for family in ["gpt_oss"] if device.is_emulated else FAMILIES:
            (model, _), logits = build(family, num_hidden_layers=2), []
            for fewest in (1 << 60, 0):
                monkeypatch.setattr(facts, "FEWEST_WEIGHTS", fewest)
                engines.forget(model)
                logits.append(torch.stack(with_logits(model, max_new_tokens=2).logits))
            assert torch.equal(*logits), family

    @pytest.mark.parametrize("first_call", [2, 8], ids=["between calls", "within a call"])
    def test_a_text_that_outgrows_the_short_rotation_is_read_again(self, first_call, build, device):
        model, dense = build("phi3")
        first = with_logits(model, max_new_tokens=first_call)
        on_the_device = generate(model, max_new_tokens=first_call, return_dict_in_generate=True)
        assert torch.equal(on_the_device.sequences, first.sequences)
        longer = torch.nn.functional.pad(first.sequences, (0, 3), value=7)
        second = with_logits(model, longer, cache=on_the_device.cache, max_new_tokens=2)
        assert on_the_device.cache.get_seq_length() == longer.shape[1] + 1
        for result in (first, second):
            for end, logits in enumerate(result.logits, result.sequences.shape[1] - len(result.logits)):
                exact = dense(result.sequences[:, :end].cpu()).logits[:, -1]
                torch.testing.assert_close(logits.cpu(), exact, atol=0.08, rtol=0)

    @pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
    def test_padded_prompts_over_several_passes(self, family, build, device, monkeypatch):
        monkeypatch.setattr(batch, "PASS_TOKENS", 20)
        model, dense = build(family, torch.bfloat16)
        ids, mask = padded(27, 1, 12) if device.is_emulated else padded(*range(1, 60, 3))
        assert divergence(with_logits(model, ids, mask, max_new_tokens=3), dense, mask) < 5e-3

    @pytest.mark.parametrize(("sequences", "rotation"), [(1, ""), (3, ""), (9, ""), (3, "rotate hadamard 128")])
    def test_outliers_before_the_output_layer_cost_their_neighbours_nothing(self, sequences, rotation, build, device):
        model, dense = build(num_hidden_layers=1)
        dense.lm_head.weight[:, ::32] = 0
        fmt = qgen.parse_format(spec_of("c", "field c i8 per 1", rotation, block=128))
        model.lm_head = Linear(packed := Packed(fmt, fmt.quantize(dense.lm_head.weight.numpy()), model.device))
        dense.lm_head.weight.copy_(packed.dequantize())
        for twin in (model, dense):
            twin.model.norm.weight[::32] = torch.tensor([300, 170, 90, 230])
        ids, mask = padded(*[3] * sequences)
        assert divergence(with_logits(model, ids, mask, max_new_tokens=2), dense, mask) < 6e-5

    def test_rotated_float_levels(self, build, device):
        fmt = qgen.parse_format(spec_of("c", "field c e4m3 per 1", "rotate hadamard 32", block=32))
        model, dense = build("qwen2_moe", fmt=fmt, num_hidden_layers=1)
        assert divergence(with_logits(model, max_new_tokens=3), dense) < 1e-5

    @pytest.mark.gpu
    def test_a_real_model_for_300_tokens(self):
        path = real_model("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_0")
        dense = build_model(qgen.read_gguf(path), "cpu", torch.float32, packed=False).requires_grad_(False)
        prompt = qgen.torch.load_tokenizer(path)(english(100)).input_ids
        torch.manual_seed(0)
        options = {"max_new_tokens": 300, "min_new_tokens": 300, "do_sample": True}
        assert divergence(with_logits(qgen.torch.load_model(path), [prompt], **options), dense) < 3e-3

    def test_a_packed_embedding_and_a_gate_of_another_format(self, build, device):
        model, dense = build()
        for path, name in (("model.embed_tokens", "Q5_0"), ("model.layers.1.mlp.gate_proj", "Q5_1")):
            twin, fmt = dense.get_submodule(path), qgen.load_format(name)
            packed = Packed(fmt, fmt.quantize(twin.weight.numpy()), model.device)
            twin.weight.copy_(packed.dequantize())
            model.set_submodule(path, Linear(packed, twin.bias.clone()) if "gate" in path else Embedding(packed))
        assert divergence(with_logits(model), dense) < 3e-3

    @pytest.mark.parametrize(
        "options",
        [{}, {"repetition_penalty": 3.0}, {"suppress_tokens": range(0, 300, 2)}, {"do_sample": True, "top_k": 1}],
        ids=["greedy", "penalty", "suppressed", "top 1"],
    )
    def test_the_device_chooses_as_torch_does(self, options, build, device, monkeypatch):
        model, _ = build()
        expected = with_logits(model, **options).sequences
        monkeypatch.setattr(fused.Request, "_chosen_by_torch", None)
        assert torch.equal(generate(model, **options), expected)

    def test_a_seed_repeats(self, build, device):
        model, texts = build()[0], []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            texts.append(generate(model, do_sample=True, temperature=1.5, top_p=0.9, min_p=0.01).tolist())
        assert texts[0] == texts[1] != texts[2]

    def test_stop_tokens_padding_streamers_and_criteria(self, build, device):
        model, prompts = build()[0], padded(4, 4)[0]
        free, streamed = generate(model, prompts), []
        stop = int(free[0, 4])
        streamer = type(
            "Streamer",
            (),
            {"put": lambda _, ids: streamed.append(ids.tolist()), "end": lambda _: streamed.append(None)},
        )
        criteria = [lambda ids, scores: (ids.shape[1] >= 8) & (ids[:, -1] >= 0)]
        result = generate(model, prompts, eos_token_id=stop, streamer=streamer(), stopping_criteria=criteria)
        assert result.tolist() == [[*free[0, :5].tolist(), 0, 0, 0], free[1, :8].tolist()]
        assert streamed == [prompts.tolist(), *result[:, 4:].T.tolist(), None]
        assert stop not in generate(model, prompts, eos_token_id=stop, min_new_tokens=6)[0, 4:]

    @pytest.mark.parametrize("family", ["llama", "mistral"])
    def test_a_returned_cache_continues_here_and_in_the_forward_pass(self, family, build, device):
        (model, dense), (ids, mask) = build(family), padded(12, 5)
        stop = int(generate(model, ids, mask, max_new_tokens=1)[1, -1])
        first = generate(model, ids, mask, max_new_tokens=4, eos_token_id=stop, return_dict_in_generate=True)
        assert first.cache.get_seq_length() == 15
        ids, mask = (
            torch.cat([first.sequences.cpu(), padded(3, 3)[0]], 1),
            torch.nn.functional.pad(mask, (0, 7), value=1),
        )
        kept = copy.deepcopy(first.cache)
        second = with_logits(model, ids, mask, cache=first.cache, max_new_tokens=2)
        assert divergence(second, dense, mask) < 3e-3
        assert first.cache.get_seq_length() == 20
        inputs = {"input_ids": ids[:, 15:], "attention_mask": mask, "position_ids": mask.cumsum(1)[:, 15:] - 1}
        logits = model(**{name: x.to(model.device) for name, x in inputs.items()}, cache=kept).logits[:, -1]
        torch.testing.assert_close(logits, second.logits[0], atol=0.15, rtol=0)

    def test_the_cache_grows_with_the_text(self, build, device, monkeypatch):
        monkeypatch.setattr("qgen.runtime.cuda.step.cache._PLACES_AT_ONCE", 16)
        monkeypatch.setattr(head_start, "FIRST_ROOM", 1)
        model, dense = build(max_position_embeddings=1 << 30)
        assert divergence(with_logits(model, max_new_tokens=9), dense) < 3e-3

    def test_prompts_of_other_lengths_and_a_wrong_guess_at_the_prompt(self, build, device):
        model, dense = build("qwen3_moe")
        for length in (5, 70, 9, 65):
            assert divergence(with_logits(model, *padded(length), max_new_tokens=1), dense) < 3e-3
        ids = torch.tensor([[0, 0, 7, 9]])  # without a mask, transformers hides the padding
        result = model.generate(
            ids.to(model.device), max_new_tokens=2, return_dict_in_generate=True, output_logits=True
        )
        assert divergence(result, dense, ids.bool().long()) < 3e-3

    def test_a_change_to_the_model_is_seen(self, build, device):
        model, dense = build()
        generate(model, max_new_tokens=2)
        model = pickle.loads(pickle.dumps(model))
        generate(model, max_new_tokens=2)
        for twin in (model, dense):
            twin.model.norm.weight = torch.nn.Parameter(-twin.model.norm.weight, requires_grad=False)
        assert divergence(with_logits(model, max_new_tokens=2), dense) < 3e-3

    def test_bad_tokens_broken_logits_and_an_interrupt_leave_the_model_usable(self, build, device):
        model, _ = build()
        expected = generate(model, max_new_tokens=3)

        def interrupt(ids, scores):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            generate(model, stopping_criteria=[interrupt])
        with pytest.raises(qgen.Error, match="the id 300 names no token"):
            generate(model, [[1, 300]])
        with pytest.raises(qgen.Error, match="every token is banned"):
            generate(model, suppress_tokens=range(300))
        assert torch.equal(generate(model, max_new_tokens=3), expected)

    @pytest.mark.gpu
    def test_two_threads_a_thousand_calls_and_memory_that_runs_out(self, build):
        model, _ = build("qwen3_moe", torch.bfloat16)

        def call(n):
            return generate(
                model, *padded(*range(1 + n % 50, 300, 130)[: 1 + n % 3]), max_new_tokens=1 + n % 5
            ).tolist()

        def memory():
            gc.collect()
            return torch.cuda.memory_allocated()

        expected, before = [call(n) for n in range(150)], memory()
        assert [call(n) for n in range(1050)] == 7 * expected
        assert memory() == before
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(call, range(150))) == expected
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.002)
        try:
            with pytest.raises(torch.OutOfMemoryError):
                generate(model, *padded(*[30000] * 16))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert call(7) == expected[7]


def set_to(path, value):
    *owners, name = path.split(".")
    return lambda model, patch: patch.setattr(reduce(getattr, owners, model), name, value, raising=False)


FOLLOWED = {
    "the window": ("qwen3_moe", set_to("config.sliding_window", 4)),
    "the rotation's factor": ("llama", set_to("model.rotary_emb.attention_scaling", 3.0)),
    "a router's top k": ("mixtral", set_to("model.layers.0.mlp.gate.top_k", 1)),
}
DECLINED = {
    "its attention is of another kind": set_to("config.is_causal", False),
    "its configuration has another number of layers": set_to("config.num_hidden_layers", 1),
    "its embedding has a max_norm": set_to("model.embed_tokens.max_norm", 0.1),
    "it holds a Tanh": set_to("model.layers.0.mlp.act_fn", torch.nn.Tanh()),
    "its norms or its attention scales differ": set_to("model.layers.1.self_attn.scaling", 1.0),
    "has been replaced": lambda model, patch: patch.setattr(type(model.model.norm), "forward", lambda _, x: x),
    "a replaced method": set_to("prepare_inputs_for_generation", print),
}


@pytest.mark.parametrize(("family", "change"), FOLLOWED.values(), ids=FOLLOWED)
def test_a_setting_that_changes_between_calls_is_followed(family, change, build, device, only_fused, monkeypatch):
    model, dense = build(family)
    before = with_logits(model, max_new_tokens=1)
    for twin in (model, dense):
        change(twin, monkeypatch)
    assert 5 * divergence(with_logits(model, max_new_tokens=1), dense) < divergence(before, dense)


@pytest.mark.parametrize("reason", DECLINED)
def test_a_change_that_the_step_cannot_follow_is_declined(reason, build, device, monkeypatch):
    model, _ = build()
    assert isinstance(engines.engine_of(model), engines.Engine)
    DECLINED[reason](model, monkeypatch)
    assert reason in engines.engine_of(model)


def test_a_users_length_criterion_and_layers_without_experts(build, device):
    longer = [transformers.MaxLengthCriteria(len(PROMPT[0]) + 3)]
    assert generate(build()[0], max_new_tokens=1, stopping_criteria=longer).shape[1] == len(PROMPT[0]) + 3
    assert engines.engine_of(build("qwen3_moe", mlp_only_layers=[1])[0]) == "layer 1 is not like its family's"


def test_hooks_adapters_and_dense_layers_keep_a_model_off_the_fused_step(build, device):
    model, dense = build()
    assert isinstance(engines.engine_of(model), engines.Engine)
    generate(model, output_hidden_states=True, return_dict_in_generate=True, max_new_tokens=1)
    assert isinstance(engines.engine_of(model), engines.Engine)
    calls = []
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        generate(model)
    assert len(calls) == 6
    model.model.layers[0].mlp.up_proj = dense.model.layers[0].mlp.up_proj.to(model.device)
    assert engines.engine_of(model) == "a matrix of its layers is not quantized"
    model.model.layers[0].mlp.up_proj = torch.nn.Sequential(model.model.layers[0].mlp.up_proj)
    assert engines.engine_of(model) == "it holds a Sequential"


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model cannot be captured")
@pytest.mark.parametrize("case", ["gpt2", "cohere2", "beams", "beams in a window", "adapter", "experts' beams"])
def test_graph_replay_gives_the_eager_loops_tokens(case, build, monkeypatch):
    family = {"beams": "llama", "adapter": "qwen3", "beams in a window": "mistral", "experts' beams": "qwen3_moe"}.get(
        case, case
    )
    model, _ = build(family, **{"sliding_window": 9} if case == "cohere2" else {})
    if case == "adapter":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        ).eval()
    monkeypatch.setattr(replay, "_SLOTS_AT_ONCE", 16)
    forward, calls = replay._Replaying._capture, []
    monkeypatch.setattr(replay._Replaying, "_capture", lambda *given: (calls.append(1), forward(*given)))
    ids, mask = padded(12, 5)
    options = {"input_ids": ids.cuda(), "attention_mask": mask.cuda(), "num_beams": 3 if "beams" in case else 1}
    options |= {"max_new_tokens": 60, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**options)
    assert len(calls) == 2
    monkeypatch.setattr(replay, "_can_replay", lambda *_: False)
    expected = model.generate(**options)
    torch.testing.assert_close(torch.stack(result.logits[:8]), torch.stack(expected.logits[:8]), atol=0.1, rtol=0)
    assert [(type(a), a.keys.shape) for a in result.cache.layers] == [
        (type(b), b.keys.shape) for b in expected.cache.layers
    ]
    if "beams" not in case:  # the steps after the cache has grown, against one pass over their tokens
        mask = torch.nn.functional.pad(mask, (0, 59), value=1).cuda()
        whole = model(
            input_ids=result.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)
        )
        torch.testing.assert_close(result.logits[-1], whole.logits[:, -1], atol=0.25, rtol=0)
