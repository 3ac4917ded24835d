"""Cuts a published config down, for the scripts that write checkpoints of real widths."""

import json
from pathlib import Path
from typing import Any

Settings = dict[str, Any]
# Each has an entry for every layer.
LISTS = ("layer_types", "layers_block_type", "mlp_layer_types", "indexer_types", "compress_ratios")


def read(config: Path, layers: int | None) -> tuple[Settings, Settings]:
    """The config with only its first layers, and the part of it that describes the text model."""
    whole = json.loads(config.read_text())
    text = whole.get("text_config", whole)
    if layers:
        published = text.get("num_hidden_layers", 0)
        text |= {key: text[key][:layers] for key in LISTS if key in text} | {"num_hidden_layers": layers}
        linear = text.get("linear_attn_config", {})
        linear |= {key: [at for at in value if at < layers] for key, value in linear.items() if key.endswith("_layers")}
        # Bonsai names each rotated matrix.
        dropped = tuple(f"model.layers.{at}." for at in range(layers, published))
        if "modules" in whole:
            whole["modules"] = [module for module in whole["modules"] if not module["path"].startswith(dropped)]
    return whole, text


def write(folder: Path, config: Settings) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
