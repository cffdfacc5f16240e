"""`static-cache` leaves a model's tokens as they are."""

import pytest
import torch

from truelap.features.optimization import remedies
from truelap.features.optimization.treatment import treat_process

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=50, max_position_embeddings=64
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def answer(model):
    return model.generate(torch.arange(5, 12)[None], max_new_tokens=6, pad_token_id=0).tolist()


@pytest.mark.parametrize(("checked", "length"), [("LlamaForCausalLM", 64), ("Other", None)])
def test_only_checked_classes_get_a_cache_and_no_longer_one_than_they_allow(checked, length):
    model, lengths = llama(), set()

    def note(module, args, options):
        (cache,) = (each for each in options.values() if isinstance(each, transformers.Cache))
        lengths.add(getattr(cache.layers[0], "max_cache_len", None))

    model.register_forward_pre_hook(note, with_kwargs=True)
    with treat_process(remedies.named(["static-cache"]), [checked]):
        answer(model)
    assert lengths == {length}


def test_autocast_may_come_and_go():
    def answers(model):
        first = answer(model)
        with torch.autocast("cpu", torch.bfloat16):
            second = answer(model)
        return first, second, answer(model)

    expected = answers(llama())
    with treat_process(remedies.named(["static-cache"]), None):
        assert answers(llama()) == expected
