"""The only test of this package that downloads a model."""

import jax
import numpy as np
import pytest

from jaxrt import CheckpointError
from jaxrt.formats import download
from jaxrt.models import Tokenizer, from_pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_minilm_from_the_hub_finds_the_sentences_that_mean_the_same():
    try:
        download(MINILM)
    except CheckpointError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer, model = Tokenizer.from_pretrained(MINILM), from_pretrained(f"hf://{MINILM}")
    sentences = [
        "A man is eating food.",
        "Someone has a meal.",
        "The comet passed close to Jupiter last year.",
    ]
    rows = [tokenizer.encode(sentence) for sentence in sentences]
    ids = np.array([row + [0] * (16 - len(row)) for row in rows])
    vectors = np.einsum("btd,bt->bd", jax.jit(lambda model: model(ids, ids > 0))(model), ids > 0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]
