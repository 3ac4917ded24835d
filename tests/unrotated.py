"""Gives a Ternary Bonsai 2 checkpoint the logits of transformers in float32, with each rotation folded into its matrix.

    python tests/full_size.py CONFIG LIST DIR --layers 8
    python tests/unrotated.py DIR    # needs only torch and transformers

So its real widths can be checked where MLX is not installed.
"""

import argparse
import json
from pathlib import Path

import torch
from checkpoints import save_expected
from safetensors.torch import load_file
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

TOKENS = 300
BITS = 2


def unpacked(stored: dict[str, torch.Tensor], module: str) -> torch.Tensor:
    words, scales, biases = (stored[f"{module}.{part}"] for part in ("weight", "scales", "biases"))
    codes = words.view(torch.int32)[..., None] >> torch.arange(0, 32, BITS, dtype=torch.int32) & (2**BITS - 1)
    return (codes.view(*scales.shape, -1) * scales.float()[..., None] + biases.float()[..., None]).flatten(1)


def folded(matrix: torch.Tensor, signs: torch.Tensor, block: int) -> torch.Tensor:
    """The same serves a table, whose rows are rotated back."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < block:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    return (matrix.view(len(matrix), -1, block) @ (hadamard / block**0.5)).flatten(1) * signs


def model_of(folder: Path) -> Qwen3_5ForCausalLM:
    config = json.loads((folder / "config.json").read_text())
    blocks = {module["path"]: module["block"] for module in config["modules"]}
    stored = load_file(folder / "model.safetensors", str(torch.get_default_device()))
    stored = {name.removeprefix("language_model."): value for name, value in stored.items()}
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**config["text_config"])).float()
    for name, weight in model.state_dict().items():
        module = name.removesuffix(".weight")
        values = unpacked(stored, module) if f"{module}.scales" in stored else stored[name].float()
        if blocks.get(module):
            values = folded(values, stored[f"{module}.signs"], blocks[module])
        # transformers stores these gains less one.
        is_offset = module.endswith("norm") and not module.endswith("linear_attn.norm")
        weight.copy_(values.view_as(weight) - float(is_offset))
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    with torch.no_grad(), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = model_of(folder)
        tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
        save_expected(folder, tokens[0].tolist(), model(tokens, use_cache=False).logits[0])


if __name__ == "__main__":
    main()
