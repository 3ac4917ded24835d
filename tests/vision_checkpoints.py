"""Writes tiny vision towers for four of the tiny checkpoints, with what transformers makes of a prompt with images.

    python tests/vision_checkpoints.py    # needs torch, transformers and pillow

It also writes the image files: three for those prompts, and one of each awkward kind beside the picture that it shows.
"""

import json
import shutil
from typing import Any

import numpy as np
import torch
import transformers
from checkpoints import FIXTURES
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

IMAGES = FIXTURES / "images"
SIZES = {"small.png": (9, 14), "large.png": (150, 77), "middling.png": (43, 26)}
OPEN, ROW, CLOSE = 10, 0, 11
PREFIX = "model.visual."
# Qwen's heads of 16, and MLPs and patches that are no multiple of 32 wide, are all padded at load.
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "num_position_embeddings": 25}
GLM = {"depth": 2, "hidden_size": 64, "intermediate_size": 40, "num_heads": 2, "projection_intermediate_size": 48}
GLM |= {"rms_norm_eps": 1e-5, "swiglu_limit": 1.5}
PATCH = 4
TOKENS = (6, 64)
MODELS = {
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "qwen4_exp": "Qwen4Exp",
    "glm5_next": "Glm5Next",
}


def write_images() -> None:
    IMAGES.mkdir(exist_ok=True)
    generator = np.random.default_rng(0)
    for name, (width, height) in SIZES.items():
        coarse = generator.integers(4, size=(height // 3 + 1, width // 3 + 1, 3)) * 85
        Image.fromarray(coarse.repeat(3, 0).repeat(3, 1)[:height, :width].astype(np.uint8)).save(IMAGES / name)

    squares = [[(220, 30, 40), (20, 180, 60), (30, 60, 200)], [(250, 240, 10), (0, 0, 0), (128, 128, 140)]]
    colours = Image.fromarray(np.array(squares, np.uint8).repeat(16, 0).repeat(16, 1))
    colours.save(IMAGES / "colours.png")
    jpeg, (turned, mirrored) = {"quality": 100, "subsampling": 0}, (Image.Exif(), Image.Exif())
    turned[0x112], mirrored[0x112] = 6, 5
    colours.transpose(Image.Transpose.ROTATE_90).save(IMAGES / "turned.jpg", exif=turned, **jpeg)
    colours.transpose(Image.Transpose.TRANSPOSE).save(IMAGES / "mirrored.webp", exif=mirrored, lossless=True)
    colours.save(IMAGES / "progressive.jpg", progressive=True, **jpeg)
    colours.convert("CMYK").save(IMAGES / "cmyk.jpg", **jpeg)
    colours.quantize(6).save(IMAGES / "palette.png")
    colours.quantize(6).save(IMAGES / "animated.gif", save_all=True, append_images=[colours.rotate(180).quantize(6)])
    grey = colours.convert("L")
    grey.save(IMAGES / "grey.png")
    grey.convert("RGB").save(IMAGES / "greys.png")
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(IMAGES / "grey-16-bit.png")
    clear = Image.merge("RGBA", (*colours.split(), grey.rotate(180)))
    clear.save(IMAGES / "transparent.png")
    Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB").save(IMAGES / "over-white.png")


def random_tower(tower: Any) -> dict[str, torch.Tensor]:
    """Gains are far from 1 and biases from 0, so that every tensor matters."""
    torch.manual_seed(0)
    weights = {}
    for name, like in tower.state_dict().items():
        noise = torch.randn(like.shape)
        spread = like[0].numel() ** -0.5 if like.ndim > 1 and "pos_embed" not in name else 1 / 4
        weights[PREFIX + name] = (noise * spread + (like.ndim == 1 and name.endswith("weight"))).bfloat16()
    return weights


def in_mlx_layout(tower: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    moved = {name: value.movedim(1, -1).contiguous() if value.ndim > 2 else value for name, value in tower.items()}
    return {name.replace(PREFIX, "vision_tower."): value for name, value in moved.items()}


def write(name: str) -> None:
    folder, is_glm = FIXTURES / "vision" / name, name == "glm5_next"
    config = json.loads((FIXTURES / name / "config.json").read_text())
    config["vision_config"] |= (GLM if is_glm else QWEN) | {"patch_size": PATCH + is_glm}
    kind = "image" if is_glm else "vision"
    config |= {f"{kind}_start_token_id": OPEN, "image_token_id": ROW, f"{kind}_end_token_id": CLOSE}
    if is_glm:
        # Its rows take every expert and key. Otherwise near ties put a third of them far off, in bfloat16 as well.
        config["text_config"] |= {"num_experts_per_tok": config["text_config"]["n_routed_experts"], "index_topk": 128}
        settings: dict[str, Any] = {"min_image_tokens": TOKENS[0], "max_image_tokens": TOKENS[1]}
    else:
        least, most = (count * (2 * PATCH) ** 2 for count in TOKENS)
        settings = {"size": {"shortest_edge": least, "longest_edge": most}, "image_mean": [0.5, 0.4, 0.6]}
        settings["image_std"] = [0.5, 0.5, 0.5]
    processor = (Glm5NextImageProcessorPil if is_glm else Qwen2VLImageProcessorPil)(
        patch_size=PATCH + is_glm, **settings
    )
    inputs = processor([Image.open(IMAGES / image) for image in SIZES], return_tensors="pt")

    model_class = getattr(transformers, MODELS[name] + "ForConditionalGeneration")
    parsed = model_class.config_class.from_dict(json.loads(json.dumps(config)))
    tower = random_tower(model_class(parsed).model.visual)
    stored = load_file(FIXTURES / name / "model.safetensors")
    weights = {key: value for key, value in stored.items() if not key.startswith(PREFIX)} | tower
    options = {"config": parsed, "state_dict": weights, "dtype": torch.float32, "output_loading_info": True}
    model, report = model_class.from_pretrained(None, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report

    first, second, third = ([OPEN, *[ROW] * (int(grid.prod()) // 4), CLOSE] for grid in inputs["image_grid_thw"])
    tokens = torch.tensor([[1, 70, 80, *first, *range(90, 96), *second, *third, *range(100, 120)]])
    logits = model(tokens, mm_token_type_ids=(tokens == ROW).int(), use_cache=False, **inputs).logits[0]
    features = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output

    folder.mkdir(parents=True)
    for file, contents in {"config.json": config, "preprocessor_config.json": settings}.items():
        (folder / file).write_text(json.dumps(contents, indent=2) + "\n")
    save_file(in_mlx_layout(tower) if name == "qwen3_5_moe" else tower, folder / "tower.safetensors")
    expected = {"tokens": tokens[0].int(), "patches": inputs["pixel_values"].half(), "features": features}
    save_file(expected | {"logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write_images()
    shutil.rmtree(FIXTURES / "vision", ignore_errors=True)
    for checkpoint in MODELS:
        write(checkpoint)
