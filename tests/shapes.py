"""Writes a folder with a config.json for each shape and format that is measured on a GPU.

    python3 tests/shapes.py CHECKPOINTS DIR

CHECKPOINTS holds the published configs, as src/models/published.rs reads them.
"""

import argparse
import json
from pathlib import Path

import published_sizes
from published_sizes import Settings

AFFINE: Settings = {"group_size": 64, "bits": 4, "mode": "affine"}
MXFP4_EXPERTS: Settings = {
    f"model.layers.{layer}.ffn.switch_mlp.{part}_proj": {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    for layer in range(43)
    for part in ("gate", "up", "down")
}
WIDE_ROUTERS: Settings = {
    f"language_model.model.layers.{layer}.router.proj": {"group_size": 64, "bits": 8} for layer in range(30)
}
# A published config, the quantisation that replaces its own, and the layers that fit an H100.
SHAPES: dict[str, tuple[str, Settings | None, int | None]] = {
    "27b": ("qwen3.8-27b-mlx-4bit", None, None),
    "27b-dflash2": ("qwen3.8-27b-dflash2", None, None),
    "27b-nvfp4": ("qwen3.8-27b", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, None),
    "27b-fp8": ("qwen3.8-27b", {"quant_method": "modelopt", "quant_algo": "FP8"}, None),
    "27b-exl3": ("qwen3.8-27b", {"quant_method": "exl3", "bits": 3, "codebook": "mcg"}, None),
    "bonsai": ("ternary-bonsai-2-27b-mlx-2bit", None, None),
    "nemotron": ("nemotron-3.5-lightning-30b-a3b", None, None),
    "qwen3.6": ("qwen3.6-35b-a3b-mlx-4bit", None, None),
    "gemma": ("gemma-4-26b-a4b", AFFINE | WIDE_ROUTERS, None),
    "gemma-assistant": ("gemma-4-26b-a4b-assistant", None, None),
    "flash-next": ("qwen3.8-flash-next-mlx-6bit-mtp", AFFINE | {"group_size": 32}, None),
    "glm": ("glm-5.3-flash", AFFINE, None),
    "glm-part": ("glm-5.3-flash", AFFINE, 19),
    "deepseek": ("deepseek-v4-flash", AFFINE | MXFP4_EXPERTS, None),
    "deepseek-part": ("deepseek-v4-flash", AFFINE | MXFP4_EXPERTS, 18),
}
LLAMA_8B: Settings = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "quantization": AFFINE,
}
ASSUMED = Path(__file__).parent / "fixtures" / "assumed_drafters.json"


def drafters(checkpoints: Path) -> dict[str, Settings]:
    """Those with no config among the checkpoints. GLM's and DeepSeek's read the few layers that tests/gpu.sh keeps."""
    assumed = json.loads(ASSUMED.read_text())
    glm = assumed["glm-5.3-flash-dflash2"] | {"num_target_layers": 7}
    glm["dflash_config"] |= {"target_layer_ids": [0, 2, 3, 5, 6]}
    release, _ = published_sizes.read(checkpoints / "deepseek-v4-flash" / "config.0731-dspark.json", None)
    dspark = {key: value for key, value in release.items() if key.startswith("dspark_")}
    return {
        "gemma-dflash": assumed["gemma-4-26b-a4b-dflash"],
        "glm-dflash2": glm,
        "deepseek-mtp": {"model_type": "deepseek_v4_mtp"},
        "deepseek-dspark": dspark | {"model_type": "deepseek_v4_dspark", "dspark_target_layer_ids": [3, 4, 5]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("checkpoints", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    configs = {"8b": LLAMA_8B} | drafters(args.checkpoints)
    for name, (source, quantization, layers) in SHAPES.items():
        configs[name], _ = published_sizes.read(args.checkpoints / source / "config.json", layers)
        if quantization:
            configs[name] |= dict.fromkeys(("quantization", "quantization_config"), quantization)
    for name, config in configs.items():
        (args.folder / name).mkdir(parents=True, exist_ok=True)
        published_sizes.write(args.folder / name, config)


if __name__ == "__main__":
    main()
