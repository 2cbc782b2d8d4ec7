"""The MLP of GPT-2's first block, on OpenAI's weights: with its biases and GELU fused, and then with int4 weights.

The model (548 MB) comes from the Hugging Face hub, unless --weights names a .safetensors file.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from harness import DEVICE, GPU, OURS, relative_error, timed
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch.nn import functional

import flexgemm as fg
from flexgemm.epilogues import GELU, Bias

# "When the rain stopped, the children went down to the water and played there."
TOKENS = [2215, 262, 6290, 5025, 11, 262, 1751, 1816, 866, 284, 262, 1660, 290, 2826, 612, 13]


def mlp(x, w1, b1, w2, b2):
    hidden = fg.matmul(x, w1, epilogue=Bias(b1) | GELU(tanh=True))
    return fg.matmul(hidden, w2, epilogue=Bias(b2))


def in_pytorch(x, w1, b1, w2, b2):
    return torch.addmm(b2, functional.gelu(torch.addmm(b1, x, w1), approximate="tanh"), w2)


def load(path):
    """The MLP's input and parameters. The sentence goes through all that comes before it in the model."""
    with safe_open(path, "pt") as file:

        def layer(name):
            return [file.get_tensor(f"h.0.{name}.{part}").float() for part in ("weight", "bias")]

        x = file.get_tensor("wte.weight")[TOKENS].float() + file.get_tensor("wpe.weight")[: len(TOKENS)]
        (w_in, b_in), (w_out, b_out) = layer("attn.c_attn"), layer("attn.c_proj")
        heads = (functional.layer_norm(x, [768], *layer("ln_1")) @ w_in + b_in).view(-1, 3, 12, 64).permute(1, 2, 0, 3)
        x += functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1) @ w_out + b_out
        return functional.layer_norm(x, [768], *layer("ln_2")), *layer("mlp.c_fc"), *layer("mlp.c_proj")


def dequantised(layout):
    return torch.from_numpy(fg.Gemm().reference(torch.eye(layout.shape[0], device=DEVICE), layout)).float()


def main(full: bool = GPU, weights: Path | None = None):
    exact = load(weights or hf_hub_download("openai-community/gpt2", "model.safetensors"))
    x, w1, b1, w2, b2 = (tensor.to(DEVICE, torch.float16) for tensor in exact)
    copies, q1, q2 = 512 if full else 1, fg.quantise(w1, bits=4), fg.quantise(w2, bits=4)
    x = x.repeat(copies, 1)

    print(f"GPT-2's first MLP on {len(x):,} tokens, in float16")
    fused = timed(OURS, lambda: mlp(x, w1, b1, w2, b2), warm=GPU)
    int4 = timed(f"{OURS}, int4 weights", lambda: mlp(x, q1, b1, q2, b2), warm=GPU)
    timed(f"PyTorch ({DEVICE})", lambda: in_pytorch(x, w1, b1, w2, b2))
    if GPU:
        addmm_gelu = torch._addmm_activation
        timed("PyTorch, with cuBLASLt's GELU", lambda: torch.addmm(b2, addmm_gelu(b1, x, w1, use_gelu=True), w2))

    rounded = exact[0], dequantised(q1), exact[2], dequantised(q2), exact[4]
    expected, expected_int4 = (in_pytorch(*tensors).to(DEVICE).repeat(copies, 1) for tensors in (exact, rounded))
    errors = relative_error(fused, expected), relative_error(int4, expected_int4)
    np.testing.assert_array_less(errors, 1e-3)
    print(f"Both match PyTorch in float32 on the same weights, with errors of {errors[0]:.2%} and {errors[1]:.2%}.")
    change = (int4 - expected).norm(dim=1) / expected.norm(dim=1)  # each token's, as the first dwarfs the rest
    print(f"int4 weights move a token's output by {change.mean():.0%} on average, and at most by {change.max():.0%}.")


if __name__ == "__main__":
    typer.run(main)
