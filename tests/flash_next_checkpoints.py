"""Writes a tiny random Qwen3.8 Flash Next with its MTP head, in both layouts, with their logits in float32.

    python tests/flash_next_checkpoints.py    # needs what tests/drafters.py does

The logits of `qwen4_exp` come from transformers. Those of `qwen4_exp-4bit`, and of both heads, come from mlx-vlm.
tests/stream_fixtures.py describes the files.
"""

from typing import Any

import mlx.core as mx
import torch
from checkpoints import SPECIAL, TINY
from hybrid_checkpoints import TINY_TEXT, TINY_VISION
from hybrid_checkpoints import TOKENS as PLAIN_TOKENS
from mlx_vlm.models import qwen4_exp
from mlx_vlm.speculative.drafters.qwen4_exp_mtp.config import Qwen4ExpMTPConfig
from mlx_vlm.speculative.drafters.qwen4_exp_mtp.qwen4_exp_mtp import Qwen4ExpMTPDraftModel
from stream_fixtures import (
    AFFINE,
    Weights,
    by_ending,
    check_agreement,
    check_features,
    check_rounding,
    fresh,
    head_rounds,
    noise,
    pack,
    renamed,
    to_mlx,
    to_torch,
    transformers_logits,
    under,
    without_ties,
    write_checkpoint,
    write_expected,
    zeroed,
)
from torch import Tensor
from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration

NAME, SEED = "qwen4_exp", 0
# Not the tokenizer's end token, which must reset nothing, nor 0, which hashes as a missing token might.
RESET, END = SPECIAL.index("<|im_start|>"), TINY["eos_token_id"]
# One reset ends the first page of keys, and one falls among the last tokens, which tests decode singly.
MARKS = {0: 0, 17: RESET, 30: END, 40: RESET, 41: RESET, 63: RESET, 75: RESET}
TOKENS = [MARKS.get(at, token) for at, token in enumerate(PLAIN_TOKENS)]
SHARDS = 12
TEXT: dict[str, Any] = {
    **{key: value for key, value in TINY_TEXT.items() if key != "intermediate_size"},
    "model_type": "qwen4_exp_text",
    "dtype": "bfloat16",
    "eos_token_id": RESET,
    "hidden_size": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 32,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 8,
    "ple_layer_ids": [3],
    "ple_conv_kernel_size": 4,
    "ple_embed_dim": 4 * 96,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": SHARDS,
    "split_ngram_parts": SHARDS,
    "mtp": {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1, "rope_theta": 1e7},
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "tie_word_embeddings": False,
}
VISION = {"patch_size": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [], "model_type": NAME}
CONFIG: dict[str, Any] = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": NAME,
    "text_config": TEXT,
    "vision_config": {**TINY_VISION, **VISION},
    "tie_word_embeddings": False,
}
STACK = "model.language_model."
TABLE = f"{STACK}layers.2.ple.ple_embedding.ngram_embedding."
# A sublayer's input is about half a normed row, and a hyper-connection divides what it projects by four.
GAINS = {
    "input_mix_weight_down": 4,
    "input_mix_weight_up": 2,
    "block_inject_weight": 3,
    "mlp.gate": 4,
    "gate_up_proj": 2,
    "gate_proj": 2,
    "up_proj": 2,
    "down_proj": 0.7,
    "in_proj_qkv": 2,
    "in_proj_z": 2,
    "v_proj": 2,
    "o_proj": 2,
    "out_proj": 0.7,
    "ple.conv1d": 0.7,
}
MLX_NAMES = {
    f"^{STACK}": "language_model.model.",
    "^model.visual.": "vision_tower.",
    "^lm_head.": "language_model.lm_head.",
    "^mtp.": "language_model.mtp.",
}


def is_offset_norm(name: str) -> bool:
    return "norm" in name and not any(part in name for part in ("linear_attn.", "visual.", "vision_tower."))


def random_tensor(name: str, like: Tensor) -> Tensor:
    if not like.is_floating_point():
        return like
    values = noise(name, like.shape, SEED)
    if like.ndim == 1:
        values = by_ending(name, {"A_log": values - 3, "dt_bias": values, "attn.norm": 1 + values / 4}, values / 4)
    elif "embed_tokens" not in name and TABLE not in name:
        values *= by_ending(name, GAINS, 1) / like.shape[-1] ** 0.5
    return values.bfloat16()


def random_weights() -> Weights:
    """The head has the shapes of an attention layer of the target, and of its last mixer."""
    own = Qwen4ExpForConditionalGeneration(Qwen4ExpConfig.from_dict(fresh(CONFIG))).state_dict()
    own |= {f"{TABLE}shard_{at}.weight": rows for at, rows in enumerate(own.pop(f"{TABLE}weight").chunk(SHARDS))}
    own |= under(own, f"{STACK}layers.1.", "mtp.layers.0.")
    own |= under(own, f"{STACK}hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    width = TEXT["hidden_size"]
    for part, streams in {"embedding": 1, "hidden": TEXT["hc_count"]}.items():
        own[f"mtp.fc_{part}.weight"] = torch.empty(width, width)
        own[f"mtp.pre_fc_norm_{part}.weight"] = torch.empty(streams * width)
    return {name: random_tensor(name, like) for name, like in own.items()}


def in_mlx_layout(weights: Weights) -> Weights:
    moved = {}
    for name, value in renamed(weights, MLX_NAMES).items():
        experts = name.split(".experts.")[0] + ".switch_mlp"
        if name.endswith("experts.gate_up_proj"):
            moved[f"{experts}.gate_proj.weight"], moved[f"{experts}.up_proj.weight"] = value.chunk(2, 1)
        elif name.endswith("experts.down_proj"):
            moved[f"{experts}.down_proj.weight"] = value
        elif value.ndim > 2:
            moved[name] = value.movedim(1, -1)
        else:
            moved[name] = value + 1 if is_offset_norm(name) else value
    return moved


def from_transformers(weights: Weights, dtype: torch.dtype = torch.float32, **changes: Any) -> Tensor:
    config = {**CONFIG, "text_config": TEXT | changes}
    return transformers_logits(Qwen4ExpForConditionalGeneration, config, weights, dtype, TOKENS)


def from_mlx(weights: Weights) -> dict[str, Tensor]:
    """Takes either layout's names, and offset norms without their 1."""
    arrays = to_mlx(weights)
    model = qwen4_exp.Model(qwen4_exp.ModelConfig.from_dict(fresh(CONFIG)))
    model.load_weights(list(model.sanitize(arrays).items()))
    head = Qwen4ExpMTPDraftModel(Qwen4ExpMTPConfig.from_dict({"text_config": fresh(TEXT)}))
    head.load_weights(list(head.sanitize({name: x for name, x in arrays.items() if "mtp." in name}).items()))
    target, streams = model.eval().language_model, []
    final = target.model(mx.array([TOKENS]), cache=target.make_cache(), capture_layer_ids=[], hidden_sink=streams)

    def step(tokens: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
        mixed, states = head._forward_hidden(target.model.embed_tokens(tokens), states, tokens, head.make_cache())
        return target.lm_head(mixed[:, -1]), states[:, -1:]

    return {"logits": to_torch(target.lm_head(final[0])), "head_logits": head_rounds(TOKENS, streams[0], step)}


def write_dense(weights: Weights) -> None:
    with without_ties():
        logits, second = from_transformers(weights), from_mlx(weights)
    check_agreement(logits, second["logits"])
    check_rounding(NAME, logits, from_transformers(weights, torch.bfloat16))
    without = {
        "selection": from_transformers(weights, indexer_budget=128),
        "resets": from_transformers(weights, eos_token_id=END),
        "the sigmoid gate": from_transformers(weights, output_gate_type="silu"),
    }
    for part in ("ple.value_proj", "ple.key_proj", "ple.conv1d", "input_mix_weight_up", "block_inject_weight"):
        without[part] = from_transformers(zeroed(weights, part))
    check_features(logits, without)
    write_expected(write_checkpoint(NAME, CONFIG, weights), TOKENS, **second | {"logits": logits})


def write_packed(weights: Weights) -> None:
    def packing_of(name: str) -> dict[str, Any] | None:
        return None if any(part in name for part in ("vision_tower.", "conv1d.", "mlp.gate.")) else AFFINE

    stored, exact = pack(in_mlx_layout(weights), packing_of)
    with without_ties():
        expected = from_mlx({name: x.float() - 1 if is_offset_norm(name) else x for name, x in exact.items()})
    config = fresh(CONFIG) | {"quantization": AFFINE, "quantization_config": AFFINE, "eos_token_id": [END, RESET]}
    rope = config["text_config"]["rope_parameters"]
    rope["type"] = rope.pop("rope_type")
    write_expected(write_checkpoint(f"{NAME}-4bit", config, stored), TOKENS, **expected)


def main() -> None:
    weights = random_weights()
    write_dense(weights)
    write_packed(weights)


if __name__ == "__main__":
    main()
