"""Runs SmolLM2 on these kernels, and compares its greedy tokens with those of `transformers`.

    python examples/llm/smollm.py "What is the capital of France?"
    python examples/llm/smollm.py --random  # The same architecture with random weights, so nothing is downloaded.

`transformers` supplies the weights and the tokenizer. All the arithmetic is gridwork's, on `GRIDWORK_DEVICE`.
"""

import argparse
import functools
import sys

import numpy as np
from attention import attention
from decoding import paged_attention
from linear import linear, swiglu
from rmsnorm import EPSILON, rmsnorm
from rope import rope

import gridwork as gw

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": EPSILON,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0},
    "tie_word_embeddings": True,
}
PAGE = 16


@gw.kernel
def embed(table, tokens, out):
    for i in gw.block.range(out.shape[1]):
        out[gw.block_idx.x, i] = table[tokens[gw.block_idx.x], i]


@gw.kernel
def remember(k, v, positions, pages, keys, values):
    """Put each token's key and value in its page."""
    token = gw.block_idx.x
    page, slot = divmod(positions[token], PAGE)
    for i in gw.block.range(k[token].size):
        keys[pages[page], slot].flat[i], values[pages[page], slot].flat[i] = k[token].flat[i], v[token].flat[i]


class Model:
    """A Llama on `ctx`, from its twin in `transformers`. Unless `tune`, each kernel takes its last config."""

    def __init__(self, ctx, source, dtype=gw.f32, tune=True):
        self.ctx, self.dtype, self.tune, config = ctx, dtype, tune, source.config
        self.heads, self.groups, self.width = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.frequencies = ctx.tensor(source.model.rotary_emb.inv_freq.numpy())

        def weights(*modules):
            return ctx.tensor(np.concatenate([module.weight.detach().numpy() for module in modules]), dtype)

        self.embeddings, self.norm = weights(source.model.embed_tokens), weights(source.model.norm)
        self.layers = [
            {
                "first_norm": weights(layer.input_layernorm),
                "qkv": weights(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                "out": weights(layer.self_attn.o_proj),
                "second_norm": weights(layer.post_attention_layernorm),
                "gate": weights(layer.mlp.gate_proj),
                "up": weights(layer.mlp.up_proj),
                "down": weights(layer.mlp.down_proj),
            }
            for layer in source.model.layers
        ]

    def call(self, function):
        return function if self.tune else functools.partial(function, **function.configs[-1])

    def make(self, function, shape, *inputs):
        self.call(function)(*inputs, out := self.ctx.empty(shape, self.dtype))
        return out

    def project(self, x, weight):
        return self.make(linear, (len(x), len(weight)), x, weight)

    def logits(self, tokens, start, pages, cache):
        """Those after the last of `tokens`, which are a whole prompt, or else one token at the position `start`."""
        ctx, count, heads, groups, width = self.ctx, len(tokens), self.heads, self.groups, self.width
        positions, length = ctx.tensor(np.arange(start, start + count)), ctx.tensor([start + count])
        x = ctx.empty((count, self.embeddings.shape[1]), self.dtype)
        embed[count, 128](self.embeddings, ctx.tensor(tokens), x)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            qkv = self.project(self.make(rmsnorm, x.shape, x, layer["first_norm"]), layer["qkv"])
            qkv = qkv.reshape(count, heads + 2 * groups, width)
            qk = self.make(rope, (count, heads + groups, width), qkv[:, :-groups], positions, self.frequencies)
            q, k, v = qk[:, :heads], qk[:, heads:], qkv[:, -groups:]
            remember[count, 128](k, v, positions, pages, keys, values)
            if start:
                mixed = self.make(paged_attention, q.shape, q, keys, values, pages[None], length)
            else:
                mixed, lse = ctx.empty(q.shape, self.dtype), ctx.empty((1, heads, count), gw.f32)
                self.call(attention)(*(t.permute(1, 0, 2)[None] for t in (q, k, v, mixed)), lse, causal=True)
            x += self.project(mixed.reshape(count, -1), layer["out"])
            normal = self.make(rmsnorm, x.shape, x, layer["second_norm"])
            hidden = self.make(swiglu, (count, len(layer["up"])), normal, layer["gate"], layer["up"])
            x += self.project(hidden, layer["down"])
        return self.project(self.make(rmsnorm, x[-1:].shape, x[-1:], self.norm), self.embeddings)[0]

    def generate(self, prompt, count):
        """Yield that many greedy tokens, each with the logits that chose it."""
        size = gw.ceildiv(len(prompt) + count, PAGE)
        pages = self.ctx.tensor(np.arange(size)[::-1], gw.i32)  # A server would hand out whichever were free.
        shape = size, PAGE, self.groups, self.width
        cache = [(self.ctx.zeros(shape, self.dtype), self.ctx.zeros(shape, self.dtype)) for _ in self.layers]
        tokens, start = prompt, 0
        for _ in range(count):
            logits = self.logits(tokens, start, pages, cache)
            tokens, start = [logits.argmax().item()], start + len(tokens)
            yield tokens[0], logits


def pretrained(question):
    """The model in `transformers`, its tokenizer, and the question's tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, chat = AutoTokenizer.from_pretrained(NAME), [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), tokenizer, prompt


def random_model():
    """The model in `transformers`, and a prompt."""
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    # Smaller weights would leave the embedding to decide, and the last token would repeat.
    source = LlamaForCausalLM(LlamaConfig(**ARCHITECTURE, initializer_range=0.04))
    return source.eval(), np.random.default_rng(0).integers(source.config.vocab_size, size=45).tolist()


def reference(source, prompt, count):
    """The greedy tokens that `transformers` gives, up to the end of its answer, and their logits."""
    import torch

    ids, options = torch.tensor([prompt]), {"output_logits": True, "return_dict_in_generate": True}
    found = source.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return found.sequences[0, len(prompt) :].tolist(), torch.cat(found.logits).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--random", action="store_true", help="random weights and a random prompt")
    parser.add_argument(
        "--dtype", choices=["f32", "f16", "bf16"], default="f32", help="16 bits may change a close call"
    )
    parser.add_argument("--no-tune", dest="tune", action="store_false", help="start sooner, and run slower")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens is at least 1.")

    if options.random:
        (source, prompt), tokenizer = random_model(), None
    else:
        source, tokenizer, prompt = pretrained(options.question)
    wanted, wanted_logits = reference(source, prompt, options.tokens)
    model, error = Model(gw.DeviceContext(), source, getattr(gw, options.dtype), options.tune), 0.0
    for step, (token, logits) in enumerate(model.generate(prompt, len(wanted))):
        print(tokenizer.decode(token, skip_special_tokens=True) if tokenizer else f"{token} ", end="", flush=True)
        if token != wanted[step]:
            sys.exit(f"\nToken {step} is {token}, but transformers gives {wanted[step]}.")
        error = max(error, np.abs(logits.numpy() - wanted_logits[step]).max())
    print(f"\nAll {len(wanted)} tokens on {model.ctx.device.name} match transformers', and the logits to {error:.1e}.")


if __name__ == "__main__":
    main()
