"""PEFT on packed models. The oracle is the same adapter on a dense model with the decoded weights."""

import copy
from functools import cache

import gguf
import pytest
import safetensors.torch
import torch
import transformers
from models import changed_model, tiny_model

import qgen
from qgen.models.loading import build_model
from qgen.torch import Linear, load_model, quantize_model, unpack_model
from qgen.torch.packed import packed_in

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(3, 300, 19)[None]
SMALL = {"hidden_size": 64, "num_hidden_layers": 1}
MODELS = {
    "untied": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", {"head_dim": 16}),
    "shared expert": ("qwen2_moe", {}),
    "gpt2": ("gpt2", {}),
}
MLP = ["gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "head": ("untied", {"modules_to_save": ["lm_head"]}),
    "embedding and block": ("untied", {"modules_to_save": ["embed_tokens", "mlp"]}),
    "tied head": ("tied", {"modules_to_save": ["lm_head"]}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("untied", {"trainable_token_indices": {"embed_tokens": [3, 22], "lm_head": [41]}}),
    "tied tokens": ("tied", {"trainable_token_indices": [3, 22]}),
    "lora on both ends": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "experts as modules": ("experts", {"target_modules": ["q_proj", *MLP]}),
    "experts as parameters": ("experts", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "router": ("experts", {"modules_to_save": ["gate"]}),
    "all linear": ("shared expert", {"target_modules": "all-linear"}),
    "shared and routed": ("shared expert", {"target_modules": MLP}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_proj"]}),
    "dora": ("untied", {"target_modules": ["embed_tokens", "q_proj", "up_proj", "lm_head"], "use_dora": True}),
    "dora on conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    def quantize(tensors):
        kind = gguf.GGMLQuantizationType.Q8_0
        for name, values in tensors.items():
            if values.ndim > 1 and "gate_inp" not in name and "position" not in name:
                tensors[name] = gguf.quantize(values, kind), kind

    @cache
    def write(kind):
        folder, (arch, changes) = tmp_path_factory.mktemp("model"), MODELS[kind]
        tiny_model(folder / "f32.gguf", arch, **SMALL, **changes)
        return changed_model(folder / "f32.gguf", edit=quantize)

    return write


def dense_model(path):
    return build_model(qgen.read_gguf(path), "cpu", None, packed=False)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def disturbed(model):
    """As if it had been trained."""
    torch.manual_seed(1)
    for parameter in trainable(model).values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def distance(one, other):
    return float((one.detach().cpu() - other.detach().cpu()).norm() / other.detach().norm())


def logits(model):
    return model(IDS.to(model.device)).logits


@pytest.mark.parametrize(("kind", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_acts_and_trains_as_on_the_dense_model(kind, settings, file_of, tmp_path, place):
    path, bar = file_of(kind), 1e-4 if place == "cpu" else 0.08
    dense = disturbed(peft.get_peft_model(dense_model(path), lora(**settings))).eval()
    dense.save_pretrained(tmp_path / "dense")
    base = load_model(path, place, torch.float32)
    before, parameters = logits(base), len(list(base.parameters()))
    model = peft.PeftModel.from_pretrained(base, tmp_path / "dense", is_trainable=True).eval()
    assert distance(logits(model), logits(dense)) < min(bar, distance(before, logits(dense)) / 2)
    assert trainable(model).keys() == trainable(dense).keys()
    assert model.get_nb_trainable_parameters() == dense.get_nb_trainable_parameters()
    for each in (model, dense):
        each(IDS.to(each.device), labels=IDS.to(each.device)).loss.backward()
    assert all(distance(p.grad, trainable(dense)[name].grad) < bar for name, p in trainable(model).items())

    model.save_pretrained(tmp_path / "packed")
    for fresh in (load_model(path, "cpu"), dense_model(path)):
        assert distance(logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "packed")), logits(dense)) < 1e-4
    with model.disable_adapter():
        assert distance(logits(model), before) < bar
    assert len(list(model.unload().parameters())) == parameters


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"),
        peft.LNTuningConfig(target_modules=["q_proj"]),
        lora(layer_replication=[[0, 1], [0, 1]]),
    ],
    ids=["prompt", "copies", "replicas"],
)
def test_other_methods_train_what_they_train_on_the_dense_model(config, file_of):
    path = file_of("tied")
    model, dense = (peft.get_peft_model(m, copy.deepcopy(config)) for m in (load_model(path, "cpu"), dense_model(path)))
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == list(trainable(dense))
    assert all(parameter.numel() for parameter in model.parameters())


def test_a_second_adapter_gets_a_head_of_its_own(file_of):
    model = peft.get_peft_model(load_model(file_of("tied"), "cpu"), lora(modules_to_save=["lm_head"]))
    model.add_adapter("second", lora(modules_to_save=["lm_head"]))
    for active in ("default", "second"):
        model.set_adapter(active)
        assert [name.split(".")[-2] for name in trainable(model) if "lm_head" in name] == [active]


def test_an_adapter_whose_file_holds_a_packed_head_loads(file_of, tmp_path):
    base = load_model(file_of("untied"), "cpu")
    other = base.model.embed_tokens.packed
    peft.get_peft_model(base, lora(modules_to_save=["lm_head"])).save_pretrained(tmp_path)
    state = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    del state["base_model.model.lm_head.weight"]
    safetensors.torch.save_file(state | other.state_dict(prefix="base_model.model.lm_head.packed."), file)
    model = peft.PeftModel.from_pretrained(load_model(file_of("untied"), "cpu"), tmp_path)
    assert torch.equal(model.lm_head.weight, other.dequantize())
    original = model.lm_head.original_module
    model.lm_head.modules_to_save.default.load_state_dict(original.state_dict())
    assert torch.equal(model.lm_head.weight, original.packed.dequantize())


def test_a_classification_head_trains():
    config = transformers.LlamaConfig(**SMALL, vocab_size=300, num_attention_heads=2, intermediate_size=64)
    base = quantize_model(transformers.LlamaForSequenceClassification(config), "Q8_0")
    assert isinstance(base.score, Linear)
    peft.get_peft_model(base, lora(task_type="SEQ_CLS"))(IDS, labels=torch.tensor([1])).loss.backward()
    assert base.score.modules_to_save.default.weight.grad.any()


@pytest.mark.parametrize("settings", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3]}])
def test_new_layers_follow_the_cast_of_prepare_model_for_kbit_training(settings, file_of, place):
    base = peft.prepare_model_for_kbit_training(load_model(file_of("tied"), place, torch.bfloat16))
    model = peft.get_peft_model(base, lora(**settings))
    logits(model).sum().backward()
    assert {parameter.grad.dtype for parameter in trainable(model).values()} == {torch.float32}


def test_quantizing_leaves_an_adapter_trainable(file_of):
    model = peft.get_peft_model(dense_model(file_of("experts")), lora(target_modules="all-linear", r=32))
    names, before = trainable(model).keys(), logits(disturbed(model))
    assert trainable(quantize_model(model, "Q8_0")).keys() == names
    assert distance(logits(model), before) < 0.02


def train(model, folder, checkpoint=None, reentrant=False):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        use_cpu=model.device.type == "cpu",
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}])
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainable(model.eval())


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_after_add_adapter_a_checkpoint_holds_the_adapter(kind, file_of, tmp_path):
    model = load_model(file_of(kind), "cpu")
    model.add_adapter(lora(target_modules=["q_proj", *MLP], modules_to_save=["lm_head"]))
    train(model, tmp_path)
    model.save_pretrained(tmp_path / "saved")
    for folder in ("checkpoint-4", "saved"):
        fresh = load_model(file_of(kind), "cpu")
        assert distance(logits(fresh), logits(model)) > 0.1
        fresh.load_adapter(str(tmp_path / folder))
        assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize(("kind", "reentrant"), [("experts", True), ("tied", False)])
def test_a_trainer_with_gradient_checkpointing_resumes_where_it_was(kind, reentrant, file_of, tmp_path, place):
    def model():
        config = lora(target_modules=["q_proj", *MLP], modules_to_save=["lm_head"])
        return peft.get_peft_model(load_model(file_of(kind), place, torch.float32), config)

    whole = train(model(), tmp_path / "whole", reentrant=reentrant)
    resumed = train(model(), tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"), reentrant)
    assert whole.keys() == resumed.keys() and len(whole) > 4
    assert all(p.any() and distance(resumed[name], p) < 1e-4 for name, p in whole.items())


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("experts", {"modules_to_save": ["experts"]}, "packed experts cannot be trained"),
        ("untied", {"target_parameters": ["k_proj.weight"]}, "name the layer in target_modules"),
        ("untied", {"init_lora_weights": "pissa"}, "has no values"),
    ],
)
def test_what_cannot_act_is_refused(kind, settings, cause, file_of):
    model = load_model(file_of(kind), "cpu")
    before = logits(model)
    with pytest.raises(qgen.Error, match=cause):
        peft.get_peft_model(model, lora(**settings))
    assert torch.equal(logits(model), before)
    assert all(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("kind", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_a_merged_model_is_saved_and_gives_the_adapters_logits(kind, settings, file_of, tmp_path):
    model = disturbed(peft.get_peft_model(load_model(file_of(kind), "cpu"), lora(**settings))).eval()
    adapted, merged = logits(model), model.merge_and_unload()
    assert distance(logits(merged), adapted) < 1e-4
    assert packed_in(merged)
    unpack_model(merged).save_pretrained(tmp_path)
    assert distance(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), adapted) < 1e-4


def test_a_merge_that_leaves_nothing_packed_is_saved_with_its_tie(file_of, tmp_path):
    config = lora(**ADAPTERS["kept tied"][1], target_modules="all-linear")
    merged = disturbed(peft.get_peft_model(load_model(file_of("tied"), "cpu"), config)).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert distance(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(merged)) < 1e-4


@pytest.mark.parametrize("adapter", ["dora on conv1d", "experts as parameters"])
def test_a_merge_can_be_undone(adapter, file_of):
    kind, settings = ADAPTERS[adapter]
    base = load_model(file_of(kind), "cpu")
    before, model = logits(base), disturbed(peft.get_peft_model(base, lora(**settings))).eval()
    adapted = logits(model)
    for step in (model.merge_adapter, model.unmerge_adapter):
        step()
        assert distance(logits(model), adapted) < 1e-4
    assert distance(logits(model.unload()), before) < 1e-4


@pytest.mark.parametrize("kind", MODELS)
def test_an_unpacked_model_is_the_dense_one(kind, file_of):
    model, dense, calls = load_model(file_of(kind), "cpu"), dense_model(file_of(kind)), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert unpack_model(model) is model
    torch.testing.assert_close(dict(model.named_parameters()), dict(dense.named_parameters()), rtol=0, atol=0)
    assert model.config.tie_word_embeddings == dense.config.tie_word_embeddings
    assert model.all_tied_weights_keys == dense.all_tied_weights_keys
    assert logits(model.bfloat16()).dtype == torch.float32
    assert calls == [1]


def test_experts_outside_their_model_are_not_unpacked(file_of):
    layer = load_model(file_of("experts"), "cpu").model.layers[0]
    before = packed_in(layer)
    with pytest.raises(qgen.Error, match="only within the transformers model"):
        unpack_model(layer)
    assert packed_in(layer) == before


@pytest.mark.parametrize(("kind", "size", "multiple"), [("tied", 301, 64), ("untied", 303, None), ("untied", 290, 5)])
def test_a_resized_vocabulary_stays_packed_and_keeps_its_rows(kind, size, multiple, file_of):
    model, dense = load_model(file_of(kind), "cpu"), dense_model(file_of(kind))
    before = logits(model)[..., :size]
    for each in (model, dense):
        torch.manual_seed(0)
        assert each.resize_token_embeddings(size, multiple) is each.get_input_embeddings()
    assert model.config.vocab_size == dense.config.vocab_size >= size
    assert (model.lm_head.packed is model.get_input_embeddings().packed) == (kind == "tied")
    assert distance(logits(model)[..., : before.shape[-1]], before) < 1e-6
    for layer in ("lm_head", "model.embed_tokens"):
        last_row = model.get_submodule(layer).packed.dequantize()[-1]
        assert distance(last_row, dense.get_submodule(layer).weight[-1]) < 0.02
    assert logits(model.bfloat16()).dtype == logits(dense.bfloat16()).dtype == torch.float32


def test_a_refused_resizing_loses_nothing(file_of):
    model = load_model(file_of("tied"), "cpu")
    before = dict(model.named_modules())
    with pytest.raises(ValueError, match="multiple"):
        model.resize_token_embeddings(310, pad_to_multiple_of=2.5)
    assert dict(model.named_modules()) == before
    adapted = peft.get_peft_model(model, lora(target_modules=["lm_head"]))
    with pytest.raises(qgen.Error, match="before adding the adapter"):
        adapted.resize_token_embeddings(310)
    assert logits(adapted).shape[-1] == adapted.resize_token_embeddings(300).num_embeddings == 300
