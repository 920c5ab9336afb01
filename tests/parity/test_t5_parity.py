"""T5's encoder and its tokenization against transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.helpers import relative_error
from visuomotor.backbones.t5 import T5Encoder, offset_buckets
from visuomotor.backbones.t5_import import find_t5, load_t5
from visuomotor.backbones.text import TextEncoder

TEXTS = ["put the banana in the bowl", "", "Öffne  die Schublade!", "move " * 150]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_weights(name):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    with torch.inference_mode():
        expected = transformers.T5EncoderModel.from_pretrained(name).eval()(**inputs).last_hidden_state.numpy()
    tokens, mask = inputs.input_ids.numpy(), inputs.attention_mask.numpy() > 0
    shape, params = load_t5(find_t5(name))
    error = relative_error(np.asarray(T5Encoder(shape).apply({"params": params}, tokens, mask))[mask], expected[mask])
    print(f"{name}: {error:.1e}")
    assert error < 1e-4

    states, seen = TextEncoder(find_t5(name), tokens.shape[1], "float32")(TEXTS)
    assert (seen == mask).all() and relative_error(states[mask], expected[mask]) < 5e-4  # They are kept in float16.


def test_offset_buckets():
    offsets = torch.arange(300) - torch.arange(300)[:, None]
    expected = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket(offsets)
    np.testing.assert_array_equal(offset_buckets(300, 32, 128), expected)
