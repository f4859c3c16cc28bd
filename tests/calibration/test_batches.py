"""`quantize_model(calibration=...)`, and the sums behind it."""

import copy

import pytest
import torch
from models import tiny_model
from torch import nn

import qgen
from qgen.calibration import rounding
from qgen.calibration.moments import Sums
from qgen.calibration.replay import Batch, find_chain
from qgen.torch import quantize_model


def correlated(tokens, columns, seed):
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(seed)).cumsum(dim=1) / 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.twice = nn.Sequential(nn.Softsign())

    def forward(self, x):
        x += self.inner(self.twice(x) + self.twice(3 * x))
        return x


class Net(nn.Module):
    """With `skips`, it also uses a layer's output later, as a U-Net does."""

    def __init__(self, layers=3, skips=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.skips = nn.Linear(64, 64), nn.Linear(64, 32), skips
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        outputs = [self.first(x)]
        for block in self.blocks:
            outputs.append(block(outputs[-1].clone() if self.skips else outputs[-1]))
        return self.last(outputs[-1] + outputs[1] if self.skips else outputs[-1])


def errors(model, batches, run, **options):
    """Of the model's output, with and without the calibration."""
    versions = [quantize_model(copy.deepcopy(model), "Q4_0", calibration=c, **options) for c in (batches, None)]
    with torch.no_grad():
        return [float((run(version) - run(model)).square().mean()) for version in versions]


@pytest.mark.parametrize(("layers", "skips"), [(3, False), (3, True), (6, True)])
def test_any_model_gains(layers, skips):
    model, batches = (
        Net(layers, skips),
        [correlated(300, 64, 0), (correlated(300, 64, 1),), {"x": correlated(9, 64, 2)}],
    )
    with torch.no_grad():
        assert find_chain(model, Batch((batches[0],), {})) == ([] if skips else list(model.blocks))
    calibrated, plain = errors(model, batches, lambda model: model(correlated(300, 64, 3)))
    assert calibrated < 0.3 * plain


@pytest.mark.parametrize("arch", ["gpt2", "llama", "qwen3_moe"])
def test_a_transformers_model_gains(arch, tmp_path, place):
    if place == "cuda":
        pytest.importorskip("cupy")
    model = tiny_model(tmp_path / "m.gguf", arch, hidden_size=64).to(place)
    ids = torch.randint(3, 30, (20, 64), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert len(find_chain(model, Batch((ids[:1].to(place),), {}))) == 2
    batches = ({"input_ids": batch} for batch in ids[:16].split(8))
    calibrated, plain = errors(model, batches, lambda model: model(ids[16:].to(place)).logits, device=place)
    assert calibrated < 0.6 * plain


def test_threads_share_the_rows(monkeypatch):
    monkeypatch.setattr(rounding, "_LEAST_SHARE", 64)
    fmt, weights, x = qgen.load_format("Q4_0"), correlated(50, 64, 0), correlated(300, 64, 1)
    alone, shared = (rounding.Rounder("cpu", threads).pack("w", fmt, weights, x.T @ x) for threads in (1, 3))
    assert (alone == shared).mean() > 0.99


def test_padding_does_not_count(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", "llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    ids, mask = torch.randint(3, 300, (4, 64)), (torch.arange(64) < 40).expand(4, 64)
    batches = [{"input_ids": ids.where(mask, pad), "attention_mask": mask} for pad in (5, 6)]
    torch.testing.assert_close(
        *(quantize_model(copy.deepcopy(model), "Q4_0", calibration=b).state_dict() for b in batches)
    )


def test_layers_that_are_shared_unreached_or_skipped():
    model = Net().train()
    model.unused, model.blocks[1].inner[0] = nn.Linear(64, 8), model.blocks[0].inner[0]
    model.last.eval()
    with pytest.warns(UserWarning, match="no batch of the calibration reaches unused") as notes:
        quantize_model(model, "Q4_0", calibration=correlated(300, 64, 0), skip=["first"])
    assert len(notes) == 1
    assert [type(layer) for layer in (model.first, model.unused)] == [nn.Linear, qgen.torch.Linear]
    assert model.blocks[1].inner[0] is model.blocks[0].inner[0]
    assert model.training and model.first.training and not model.last.training


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([], "no batches"),
        ("some text", "batches of the model's inputs, not str"),
        (["some text"], "tokenize any text first"),
        ([torch.ones(3, 64), torch.full((3, 64), torch.nan)], "the inputs or weights of first hold a NaN"),
        ([torch.ones(3, 64), {"y": torch.ones(3, 64)}], "unexpected keyword"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, cause):
    model = Net()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((qgen.Error, TypeError), match=cause):
        quantize_model(model, "Q4_0", calibration=batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(m.training and not m._forward_pre_hooks and "forward" not in vars(m) for m in model.modules())


def test_a_token_with_a_huge_stream_does_not_drown_the_others():
    torch.manual_seed(0)
    weights, x, stream = torch.randn(16, 32), torch.randn(500, 32), torch.randn(500, 16)
    stream[0] *= 3000
    sums = Sums(weights, has_lag=True)
    sums.add_to_stream(x, x, 1.01 * stream, stream)
    assert (sums.finish("w", None)[0] - weights).abs().max() < 0.01


@pytest.mark.parametrize("rows", [16, 700])
def test_the_aim_makes_up_for_changed_inputs_and_a_lagging_stream(rows):
    torch.manual_seed(0)
    weights, x = torch.randn(rows, 600), torch.randn(6000, 600)
    original, lag = x + 0.2 * x.roll(1, 1), 5 * x[:, torch.arange(rows) % 600]
    sums = Sums(weights, has_lag=True)
    for part in torch.arange(6000).split(2500):
        sums.add(x[part], original[part], lag[part])
    aim, moments = sums.finish("w", None)
    wanted = original @ weights.T + lag
    assert (x @ aim.T - wanted).square().mean() < 0.3 * (x @ weights.T - wanted).square().mean()
    torch.testing.assert_close(moments, x.T @ x / len(x), atol=0.01, rtol=0)
