"""Generation on a virtual clock: a prompt's call takes 50 ms, a later one 4 ms, and sampling 1."""

import pytest
import torch
from pytest import approx

import truelap
from tests.helpers import codes, words
from tests.watching.planted import loader
from truelap.backends.pytorch.model_inputs import bytes_for_a_token


class Language(torch.nn.Module):
    def __init__(self, ms):
        super().__init__()
        self.ms, self.is_new = ms, True

    def forward(self, input_ids, past_key_values=None):
        self.ms(50 if self.is_new else 4)()
        self.is_new = False


def ids(length):
    return torch.zeros(2, length, dtype=torch.long)


CALLS = {
    "with a cache": lambda model, prompt, made: model(ids(1 if made else prompt)),
    "by keyword": lambda model, _, made: model(past_key_values=made, input_ids=ids(1)),
    "without a cache": lambda model, prompt, made: model(ids(prompt + made)),
    "in a window": lambda model, prompt, made: model(ids(min(20, prompt + made))),
}


@pytest.mark.parametrize("with_loader", [False, True])
@pytest.mark.parametrize("style", CALLS)
def test_a_loop_written_by_hand(ms, style, with_loader):
    model = Language(ms)
    prompts = [9] if style == "by keyword" and not with_loader else [9, 5, 12]
    with truelap.watch() as w, torch.no_grad():
        for _, prompt in zip(loader(3) if with_loader else prompts, prompts, strict=True):
            model.is_new = True
            for made in range(16):
                CALLS[style](model, prompt, made)
                ms(1)()
            ms(300)()
    made = w.result.generation
    assert (made.prompts, made.tokens) == (len(prompts), 16 * len(prompts))
    figures = made.first_token, made.per_token, made.tokens_per_second
    assert figures == approx((0.051, 0.005, 400), rel=0.01)
    assert "each token 5.00 ms, 400 tokens/s" in words(w.result)


@pytest.mark.parametrize("lengths", [[7] * 20, [1] * 20, [3, 4, 9, 1, 5, 6, 2, 8] * 3])
def test_other_inference_on_token_ids_is_no_generation(ms, lengths):
    model = Language(ms)
    with truelap.watch() as w, torch.no_grad():
        for length in lengths:
            model(ids(length))
    assert (w.result.steps, w.result.generation) == (len(lengths), None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decoder", "encoder and decoder"])
def test_generate(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    if kind == "decoder":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    else:
        sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    with truelap.watch() as w:
        for length in (9, 5, 7):
            model.eval().generate(ids(length) + 5, max_new_tokens=12, min_new_tokens=12)
    assert (w.result.generation.prompts, w.result.generation.tokens) == (3, 36)
    assert "slow-line" not in codes(w.result)
    w.result.save(tmp_path / "run.json")
    assert truelap.load(tmp_path / "run.json") == [w.result]


def test_a_token_reads_all_weights_but_an_embedding_table_of_its_own():
    model = torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100, bias=False))
    assert (bytes_for_a_token(model, "cpu"), bytes_for_a_token(model, "cuda:0")) == (3200, None)
    model[1].weight = model[0].weight
    assert bytes_for_a_token(model, "cpu") == 3200
