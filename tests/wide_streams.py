"""Writes the first random layers of a published model with four streams, and the logits of transformers in float32
and in bfloat16.

    python tests/wide_streams.py CONFIG DIR [--layers 8] [--experts N]    # needs only torch and transformers

CONFIG is that of Qwen3.8 Flash Next, GLM-5.3-Flash or DeepSeek-V4-Flash, and four layers reach each of their kinds of
attention. Every width is kept, but those of the vocabulary, the n-gram table and the vision tower.
"""

import argparse
from copy import deepcopy
from pathlib import Path
from typing import Any

import published_sizes
import torch
import transformers
from checkpoints import add_yardstick, save_expected, write_tokenizer
from safetensors.torch import load_file, save_file

VOCABULARY = 32000
# Past 2,048, rows choose their keys.
TOKENS = 2560
# Means and deviations. Recurrent state then lasts, and a router's bias moves some choices.
SPREADS = {"A_log": (-2, 0.5), "dt_bias": (-2, 1), "correction_bias": (0, 0.05), "base": (0, 1), "sinks": (3, 1)}


def shortened(path: Path, layers: int, experts: int | None) -> Any:
    whole, text = published_sizes.read(path, layers)
    whole.pop("quantization_config", None)
    whole.get("vision_config", {}).update(depth=1)
    text |= {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"num_experts": experts, "n_routed_experts": experts, "ngram_vocab_size_base": 4000}
    text |= {key: size for key, size in sizes.items() if size and key in text}
    return getattr(transformers, whole["architectures"][0]), whole


def randomise(model: Any) -> Any:
    """Matrices keep their input's variance."""
    torch.manual_seed(0)
    settings = model.config.get_text_config()
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), settings.n_routed_experts).argsort()[:, : weight.shape[1]])
        elif weight.is_floating_point():
            is_table, last = "embed" in name, weight.shape[-1]
            usual = (0, 1 if is_table else last**-0.5) if weight.ndim > 1 else (weight.nan_to_num().round(), 1 / 8)
            mean, deviation = next((spread for end, spread in SPREADS.items() if name.endswith(end)), usual)
            weight.copy_((mean + deviation * torch.randn_like(weight)).bfloat16())
    return model.eval()


def logits_of(model: Any, tokens: list[int]) -> torch.Tensor:
    """In chunks, since Kimi's rule takes gigabytes for every few hundred tokens."""
    cache, logits = None, []
    for chunk in torch.tensor([tokens], device=model.device).split(256, dim=1):
        output = model(chunk, past_key_values=cache, use_cache=True)
        cache, logits = output.past_key_values, [*logits, output.logits[0]]
    return torch.cat(logits)


def restore_names(path: Path) -> None:
    """Saving gives only some of DeepSeek's tensors their published names."""
    weights = load_file(path)
    for old, new in {"model.": "", "embed_tokens": "embed", "head.hc_": "head_", "attn.norm": "attn.kv_norm"}.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    save_file(weights, path, {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, help="fewer than it has, to save memory")
    args = parser.parse_args()
    model_class, config = shortened(args.config, args.layers, args.experts)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = randomise(
            model_class(model_class.config_class.from_dict(deepcopy(config))).float().requires_grad_(False)
        )
    tokens = torch.randint(VOCABULARY, (TOKENS,)).tolist()
    args.folder.mkdir(parents=True, exist_ok=True)
    save_expected(args.folder, tokens, logits_of(model, tokens))
    add_yardstick(args.folder, model, lambda: logits_of(model, tokens))
    # The config that this writes has other keys than the published one.
    model.bfloat16().save_pretrained(args.folder, max_shard_size="1000GB")
    if config["model_type"] == "deepseek_v4":
        restore_names(args.folder / "model.safetensors")
    published_sizes.write(args.folder, config)
    write_tokenizer(args.folder)


if __name__ == "__main__":
    main()
