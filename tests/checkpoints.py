"""Writes random checkpoints with the logits that transformers gives for them in float32.

    python tests/checkpoints.py fixtures    # the tiny ones in tests/fixtures; needs mlx and mlx-lm too
    python tests/checkpoints.py wide DIR    # Llama 3.1 8B's width, 2 GB; needs only torch and transformers

Each folder gets an expected.safetensors, with `tokens` and their `logits`, for src/models/tests.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PretrainedConfig, Qwen3Config

FIXTURES = Path(__file__).parent / "fixtures"
# A token for each byte, so it is longer than one page of keys.
TEXT = "<|im_start|>user\nA draft may change how fast a reply comes, and never a bit of it. Voilà!<|im_end|>\n"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY: dict[str, Any] = {
    "vocab_size": len(SPECIAL) + 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": SPECIAL.index("<|im_end|>"),
}


def llama3_rope(window: int) -> dict[str, Any]:
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": window, **scaling}


def random_model(config: PretrainedConfig, dtype: torch.dtype) -> Any:
    """Matrices keep their input's variance and gains are far from 1, so that every tensor matters to the logits."""
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data.copy_(noise / weight.shape[1] ** 0.5 if weight.ndim == 2 else 1 + noise / 4)
    return model


def write_expected(folder: Path, tokens: list[int], weights: dict[str, torch.Tensor]) -> None:
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    if config.tie_word_embeddings:
        weights = {**weights, "lm_head.weight": weights["model.embed_tokens.weight"]}
    model.load_state_dict(weights)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    save_expected(folder, tokens, logits)


def save_expected(folder: Path, tokens: list[int], logits: torch.Tensor) -> None:
    save_file({"tokens": torch.tensor(tokens, dtype=torch.int32), "logits": logits}, folder / "expected.safetensors")


def add_yardstick(folder: Path, model: Any, logits_of: Callable[[], torch.Tensor]) -> None:
    """Adds what the model gives in bfloat16 to the expected logits. Buffers, such as RoPE's, stay in float32."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16() if weight.is_floating_point() else weight.data
    path = folder / "expected.safetensors"
    save_file({name: it.clone() for name, it in load_file(path).items()} | {"bfloat16": logits_of().float()}, path)


def byte_tokenizer() -> Tokenizer:
    vocabulary = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def write_tokenizer(folder: Path) -> None:
    byte_tokenizer().save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def finish_fixture(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    write_tokenizer(folder)
    write_expected(folder, byte_tokenizer().encode(TEXT).ids, weights)


def write_dense(name: str, config: PretrainedConfig, dtype: torch.dtype, shard_size: str = "1GB") -> None:
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    model = random_model(config, dtype)
    model.save_pretrained(FIXTURES / name, max_shard_size=shard_size)
    finish_fixture(FIXTURES / name, model.state_dict())


def write_mlx(name: str, source: str, bits: int, overrides: dict[str, Any]) -> None:
    """Converts with mlx-lm, and gives transformers the exact values of the packed weights."""
    import mlx.core as mx
    from mlx_lm import convert

    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    convert(
        str(FIXTURES / source),
        str(folder),
        quantize=True,
        q_bits=bits,
        q_group_size=64,
        quant_predicate=lambda module, *_: overrides.get(module, True),
    )
    for extra in ("README.md", "chat_template.jinja"):
        (folder / extra).unlink(missing_ok=True)
    weights = load_file(folder / "model.safetensors")
    for module in [key.removesuffix(".scales") for key in weights if key.endswith(".scales")]:
        codes = mx.array(weights[f"{module}.weight"].numpy())
        scales, biases = (mx.array(weights.pop(f"{module}.{part}").float().numpy()) for part in ("scales", "biases"))
        packing = overrides.get(module, {"bits": bits, "group_size": 64})
        weights[f"{module}.weight"] = torch.tensor(mx.dequantize(codes, scales, biases, **packing).tolist())
    finish_fixture(folder, weights)


def write_packing() -> None:
    """One awkward matrix in each float type, beside what mx.quantize makes of it."""
    import mlx.core as mx

    mx.random.seed(0)
    noise = mx.random.normal((8, 128))
    ties = mx.arange(128) % 31 / 2
    flat = [mx.zeros(128), mx.full(128, 0.3), mx.full(128, -2.0), mx.full(128, 1e-9)]
    edges = [*flat, ties, -ties, ties - 7.5, mx.abs(noise[0]) + 1, noise[1] * 1e-6, noise[2] * 1e3, noise[3] ** 5]
    matrix = mx.concatenate([noise / 50, mx.stack(edges)])
    tensors: dict[str, mx.array] = {}
    quantization: dict[str, Any] = {"bits": 4, "group_size": 64}
    for name, dtype in {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}.items():
        tensors[f"{name}.weight"] = matrix.astype(dtype)
        for bits in (4, 8):
            packed = mx.quantize(matrix.astype(dtype), group_size=64, bits=bits)
            tensors |= {f"{name}.{bits}.{part}": array for part, array in zip(("weight", "scales", "biases"), packed)}
            quantization[f"{name}.{bits}"] = {"bits": bits, "group_size": 64}
    folder = FIXTURES / "packing"
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps({"quantization": quantization}) + "\n")


def write_fixtures() -> None:
    llama = LlamaConfig(
        **TINY, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2, rope_parameters=llama3_rope(64)
    )
    # Groups of 64 do not divide these 96 inputs, so MLX leaves each down projection dense.
    qwen3 = Qwen3Config(
        **TINY, intermediate_size=96, num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True
    )
    write_dense("llama", llama, torch.bfloat16)
    write_dense("qwen3", qwen3, torch.float32, shard_size="300KB")
    write_dense("qwen3-f16", qwen3, torch.float16)
    write_mlx("llama-4bit", "llama", 4, {})
    overrides = {
        "model.layers.0.self_attn.v_proj": {"bits": 4, "group_size": 32},
        "model.layers.1.self_attn.o_proj": {"bits": 8, "group_size": 128},
        "model.layers.1.mlp.up_proj": False,
    }
    write_mlx("qwen3-8bit", "qwen3-f16", 8, overrides)
    write_packing()


def write_wide(folder: Path) -> None:
    sizes: dict[str, Any] = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336}
    heads: dict[str, Any] = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(
        **sizes, **heads, num_hidden_layers=3, max_position_embeddings=131072, rope_parameters=llama3_rope(8192)
    )
    model = random_model(config, torch.bfloat16)
    model.save_pretrained(folder)
    tokens = torch.randint(config.vocab_size, (300,), generator=torch.Generator().manual_seed(0))
    write_expected(folder, tokens.tolist(), model.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fixtures")
    commands.add_parser("wide").add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.command == "wide":
        write_wide(args.folder)
    else:
        write_fixtures()


if __name__ == "__main__":
    main()
