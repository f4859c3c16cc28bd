"""The kernels that choose a token, on given logits."""

import numpy as np
import pytest

from qgen.codegen.step_arguments import CHOICE, CHOSEN_STEPS, SAMPLING, SEQUENCE
from qgen.codegen.targets.cuda.step_kernels import CHOOSE, DRAW, DRAW_MEMORY
from qgen.runtime.cuda.plan.launches import Launch


def choose(device, logits, seen=(), temperature=0, **settings):
    """A token for each row."""
    (count, vocabulary), stride, tokens = logits.shape, -(-logits.shape[1] // 32) * 32, np.empty(len(logits), np.int32)
    sampling = SAMPLING(**{"penalty": 1, "top_p": 1, "temperature": temperature} | settings)
    arrays = {
        "logits": np.pad(logits.astype(np.float32), ((0, 0), (0, stride - vocabulary)), constant_values=np.nan),
        "sampling": np.frombuffer(sampling, np.uint8),
        "seen": np.packbits(np.isin(np.arange(stride), seen), bitorder="little")[None].repeat(count, 0),
        "sequences": np.zeros(count * SEQUENCE.size, np.uint8),
        **{name: np.zeros((count, 2 * CHOSEN_STEPS), np.int32) for name in ("tokens", "chosen", "parts", "counters")},
    }
    with device:
        buffers = {name: device.to_device(array) for name, array in arrays.items()}
        arguments = CHOICE(**{name: buffer.pointer for name, buffer in buffers.items()})
        arguments.vocabulary, arguments.stride, arguments.splits, arguments.is_greedy = (
            vocabulary,
            stride,
            3,
            not temperature,
        )
        launches = [
            Launch(CHOOSE, 3 * count, 64, 16),
            *[Launch(DRAW, count, 1024, DRAW_MEMORY.bytes)] * bool(temperature),
        ]
        device.launch(device.bind_launches(*launches), arguments, 0)
        device.download(arguments.tokens, tokens)
    return tokens


def test_the_likeliest_token_the_first_of_equals_and_none_of_broken_logits(any_device):
    logits = np.random.default_rng(0).normal(size=(6, 5003))
    logits[1, [4000, 70]], logits[2, -1], logits[3, 9], logits[4], logits[5, :5000] = 9, 9, np.nan, -np.inf, -np.inf
    expected = logits.argmax(axis=1)
    expected[3:5] = -1
    np.testing.assert_array_equal(choose(any_device, logits), expected)
    np.testing.assert_array_equal(choose(any_device, logits[2:], temperature=5, top_k=1), expected[2:])


def test_the_penalty_divides_high_logits_and_multiplies_low_ones(device):
    logits = np.array([[3, 2.1, 0], [3, 1.9, 0], [-1, -1.4, -9], [-1, -1.6, -9]])
    assert choose(device, logits, seen=[0], penalty=1.5).tolist() == [1, 0, 1, 0]


def test_a_ban_holds_for_its_steps(device):
    logits = -np.arange(300.0)[None] % 300
    assert choose(device, logits, bans=((1, 1), (2, 9), (3, 0), (299, 1)), ban_count=4).tolist() == [3]


def probabilities(logits, temperature, top_k=0, top_p=1, least_share=0):
    """As transformers cuts them."""
    p = np.exp((logits - logits.max()) / temperature)
    p[np.argsort(-p)[top_k or len(p) :]] = 0
    higher = np.array([p[p > own].sum() for own in p])
    p[(higher >= top_p * p.sum()) | (p < least_share)] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 4}, {"top_p": 0.7}, {"least_share": 0.2}, {"top_k": 6, "top_p": 0.8, "least_share": 0.05}],
    ids=str,
)
def test_draws_follow_the_cut_distribution(settings, device):
    count, logits = 120 if device.is_emulated else 20000, np.full(1100, -5.0)
    logits[[3, 1027, 64, 1099, 500, 7, 8, 1024]] = [2, 1.8, 1.2, 1, 0.6, 0.3, 0, -0.5]
    p = probabilities(logits, 0.8, **settings)
    tokens = choose(device, np.tile(logits, (count, 1)), temperature=0.8, seed_low=5, **settings)
    assert (p[tokens] > 0).all()
    for group in (*np.flatnonzero(logits > -5)[:, None], np.flatnonzero(logits == -5)):
        expected = count * p[group].sum()
        assert abs(np.isin(tokens, group).sum() - expected) <= 4 * expected**0.5


@pytest.mark.parametrize("kept", [1, 2048, 2049, 4000])
def test_a_cut_draws_what_a_ban_on_the_rest_would(kept, device):
    """Up to 2048 tokens are gathered after a cut, and more are not."""
    rng, count = np.random.default_rng(kept), 4 if device.is_emulated else 500
    logits, is_kept = np.tile(rng.random(5000), (count, 1)), rng.permutation(5000) < kept
    expected = choose(device, np.where(is_kept, logits, -np.inf), temperature=1)
    np.testing.assert_array_equal(choose(device, logits - 2 * ~is_kept, temperature=1, top_k=kept), expected)
    assert is_kept[expected].all()


def test_a_seed_repeats_and_another_does_not(device):
    logits = np.zeros((3, 3000))
    first, again, other = (choose(device, logits, temperature=1, seed_high=seed).tolist() for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 6
