"""Writes a few random layers of a published model with experts, and the logits of transformers in float32 and
in bfloat16.

    python tests/wide_mixtures.py CONFIG DIR [--layers 8] [--experts N]    # needs only torch and transformers

CONFIG is that of Qwen3.6-35B-A3B, Nemotron 3.5 Lightning or Gemma 4 26B-A4B. Every width is kept, but the vocabulary's.
The layers start as the model's do, and end with one of full attention.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from checkpoints import add_yardstick, save_expected, write_tokenizer
from hybrid_checkpoints import write
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 32000
# Past Gemma's window.
TOKENS = 1200


def shortened(published: dict[str, Any], layers: int, experts: int | None) -> Any:
    settings = published.get("text_config", published) | {"vocab_size": VOCABULARY, "num_hidden_layers": layers}
    settings |= {key: experts for key in ("num_experts", "n_routed_experts") if experts and key in settings}
    settings |= {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    if "layers_block_type" in settings:
        settings["layers_block_type"] = [*settings["layers_block_type"][: layers - 1], "attention"]
        settings["use_mamba_kernels"] = False
    else:
        settings["layer_types"] = [*settings["layer_types"][: layers - 1], "full_attention"]
    return AutoConfig.for_model(settings.pop("model_type"), **settings)


def randomise(model: Any) -> Any:
    """Matrices keep their input's variance, and attention is no sharper where it has no scale."""
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        noise, last = torch.randn_like(weight), name.split(".")[-1]
        if weight.ndim > 1:
            values = noise / weight.shape[-1] ** 0.5
        else:
            values = {"A_log": noise - 3, "dt_bias": noise}.get(last, weight + noise / 8)
        if model.config.model_type.startswith("gemma") and name.endswith(("q_norm.weight", "router.scale")):
            values *= len(weight) ** (-0.5 if "norm" in name else 0.5)
        weight.copy_(values.bfloat16())
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, help="fewer than it has, to save memory")
    args = parser.parse_args()
    config = shortened(json.loads(args.config.read_text()), args.layers, args.experts)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = randomise(AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False))
    tokens = torch.randint(VOCABULARY, (TOKENS,)).tolist()

    def logits() -> torch.Tensor:
        return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]

    if config.model_type == "nemotron_h":
        args.folder.mkdir(parents=True, exist_ok=True)
        write_tokenizer(args.folder)
        save_expected(args.folder, tokens, logits())
        add_yardstick(args.folder, model, logits)
        # Only this way of saving gives its published names.
        model.bfloat16().save_pretrained(args.folder)
    else:
        write(args.folder, model, tokens)
        add_yardstick(args.folder, model, logits)


if __name__ == "__main__":
    main()
