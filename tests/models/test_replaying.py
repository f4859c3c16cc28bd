"""Each family's `generate` by graph replay, against transformers' own loop."""

from types import SimpleNamespace

import pytest
import torch
from families import CASES
from generating import padded
from models import PARTICULARS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten

from qgen.models.generation import fused, replay
from qgen.torch import load_model

each_family = pytest.mark.parametrize("case", [case for case in CASES if case not in PARTICULARS])
_WAITS = ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "_unique2", "masked_select", "lift_fresh")


class Recording(TorchDispatchMode):
    """Stands for a CUDA graph on the CPU: it repeats one call's operators on the same memory, with no Python."""

    def __init__(self):
        super().__init__()
        self.steps, self.has_run_ahead = [], True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.overloadpacket.__name__ not in _WAITS, "the host would wait for the GPU"
        results = operator(*arguments, **keywords or {})
        self.steps.append((operator, arguments, keywords or {}, results))
        return results

    def replay(self, stream):
        if self.has_run_ahead:  # capturing computes nothing, but recording has
            self.has_run_ahead = False
            return
        for operator, arguments, keywords, results in self.steps:
            for old, new in zip(tree_leaves(results), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Rehearsing(replay._Replaying):
    def _capture(self, leaves, tree):
        fixed = [x.clone() if torch.is_tensor(x) else x for x in leaves]
        with Recording() as graph:
            outputs = self._model(cache=self._cache, **tree_unflatten(fixed, tree))
        self._graph = graph.replay, fixed, outputs


def rehearse(loop, model, input_ids, **settings):
    """`replay.decode` for the CPU."""
    if not replay._can_replay(model, settings):
        return loop(model, input_ids, **settings)
    replaying = Rehearsing(model, settings["cache"], None)
    try:
        return loop(replaying, input_ids, **settings)
    finally:
        replaying.restore_cache()


def assert_replay_is_eager(model, kind, bar, monkeypatch):
    """The text passes every window, and the length at which LongRoPE changes. The eager loop gets the same tokens."""
    captures, capture = [], kind._capture
    monkeypatch.setattr(kind, "_capture", lambda *given: (captures.append(1), capture(*given)))
    ids, mask = (part.to(model.device) for part in padded(19, 5))
    options = {"attention_mask": mask, "max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, **options)
    assert len(captures) == 1 + (model.config.rope_parameters.get("rope_type") == "longrope")
    monkeypatch.setattr(replay, "_can_replay", lambda *_: False)
    expected = model.generate(
        ids, **options, prefix_allowed_tokens_fn=lambda row, so_far: [int(result.sequences[row, len(so_far)])]
    )
    errors = (torch.stack(result.logits) - torch.stack(expected.logits)).abs().amax(dim=-1)
    assert errors.quantile(0.8) < bar  # on a GPU, rounding may send a token to another expert
    assert list(map(type, result.cache.layers)) == list(map(type, expected.cache.layers))
    assert result.cache.get_seq_length() == expected.cache.get_seq_length()
    return errors


@each_family
def test_a_recording_of_the_forward_pass_gives_the_eager_loops_logits(case, converted, monkeypatch):
    monkeypatch.setattr(replay, "decode", rehearse)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    assert (
        assert_replay_is_eager(load_model(converted(case, "Q8_0"), "cpu"), Rehearsing, 1e-4, monkeypatch).max() < 1e-3
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model cannot be captured")
@each_family
def test_graph_replay_gives_the_eager_loops_logits(case, converted, monkeypatch):
    monkeypatch.setattr(fused, "request_for", lambda *_, **__: None)
    assert_replay_is_eager(load_model(converted(case, "Q8_0"), "cuda", "float32"), replay._Replaying, 0.1, monkeypatch)
    assert load_model(converted(case, "Q8_0"))(padded(40)[0].cuda()).logits.isfinite().all()  # in bfloat16
