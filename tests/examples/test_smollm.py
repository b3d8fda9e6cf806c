"""A whole language model on the kernels of `examples/llm/`, against `transformers`."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import gridwork as gw

pytest.importorskip("torch", reason="needs PyTorch")
pytest.importorskip("transformers", minversion="5", reason="needs transformers")
pytestmark = pytest.mark.no_ptxas
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "llm"))
smollm = importlib.import_module("smollm")


def same_tokens(ctx, source, prompt, count):
    wanted, wanted_logits = smollm.reference(source, prompt, count)
    assert len(prompt) // smollm.PAGE < (len(prompt) + len(wanted) - 2) // smollm.PAGE, "decoding must open a page"
    tokens, logits = zip(*smollm.Model(ctx, source, tune=False).generate(prompt, len(wanted)), strict=True)
    assert list(tokens) == wanted
    np.testing.assert_allclose([row.numpy() for row in logits], wanted_logits, atol=2e-3, rtol=0)
    return wanted


def test_the_real_model_on_the_cpu():
    try:
        source, tokenizer, prompt = smollm.pretrained(
            "Answer in one short sentence, please: what is the capital of France?"
        )
    except OSError as error:
        pytest.skip(f"needs to download the model: {error}")
    assert all(getattr(source.config, name) == value for name, value in smollm.ARCHITECTURE.items())
    with gw.DeviceContext("cpu") as ctx:
        assert "Paris" in tokenizer.decode(same_tokens(ctx, source, prompt, 8))


def test_random_weights_on_a_gpu(gpu):
    assert len(set(same_tokens(gpu, *smollm.random_model(), 8))) > 1
