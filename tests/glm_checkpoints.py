"""Writes a tiny random GLM-5.3-Flash with its MTP layer, dense and packed, with their logits in float32.

    python tests/glm_checkpoints.py    # needs what tests/drafters.py does

The logits come from transformers, and the head's from mlx-vlm. tests/stream_fixtures.py describes the files.
mlx-vlm zeroes the embedding in the head's first row; `unmasked_head_logits` is what it gives when it does not.
"""

from typing import Any

import mlx.core as mx
import torch
from checkpoints import TINY
from hybrid_checkpoints import TOKENS
from mlx_vlm.models import glm5_next
from mlx_vlm.speculative.drafters.glm5_next_mtp.config import Glm5NextMTPConfig
from mlx_vlm.speculative.drafters.glm5_next_mtp.glm5_next_mtp import Glm5NextMTPDraftModel
from mlx_vlm.speculative.drafters.glm5_next_mtp.split import Glm5NextMTPSplitter
from stream_fixtures import (
    AFFINE,
    Shapes,
    Weights,
    check_agreement,
    check_features,
    check_rounding,
    fresh,
    head_rounds,
    hyper_connections,
    pack,
    random_tensors,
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
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration

# Under this seed, rounding changes few choices of pools and experts.
NAME, SEED = "glm5_next", 6
WIDTH, LAYERS, EXPERTS = 64, 4, 6
KDA = {"num_heads": 3, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
TEXT: dict[str, Any] = {
    **TINY,
    "model_type": "glm5_next_text",
    "dtype": "bfloat16",
    "eos_token_id": [0, TINY["eos_token_id"]],
    "pad_token_id": 0,
    "hidden_size": WIDTH,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
    "linear_attn_config": {**KDA, "kda_layers": [0, 2], "full_attn_layers": [1, 3]},
    "mhc": True,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 0,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "mla_use_nope": True,
    "qk_head_dim": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 0,
    "v_head_dim": 32,
    "indexer_types": ["full"] * LAYERS,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 32,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "index_share_for_mtp_iteration": True,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1),
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "moe_router_dtype": "float32",
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.0,
    "tie_word_embeddings": False,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
CONFIG: dict[str, Any] = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": NAME,
    "text_config": TEXT,
    "vision_config": {**VISION, "out_hidden_size": WIDTH, "projection_intermediate_size": 8},
    "tie_word_embeddings": False,
}
STACK = "model.language_model."
HEAD = f"{STACK}layers.{LAYERS}."
# Routed experts are weak, so that it matters less when rounding changes one.
GAINS = {"shared_experts.down_proj": 0.7, "mlp.down_proj": 0.7, "down_proj": 0.4, "mlp.gate": 1.5}
# Most channels of the delta rule then remember for some tens of tokens. Wide bases drive the streams apart.
SPREADS = {
    "embed_tokens": (0, 1.5),
    "A_log": (0, 0.3),
    "dt_bias": (-4, 1.5),
    "_base": (0, 2),
    "_ape": (0, 1.5),
    "correction_bias": (0, 0.3),
    "bias": (0, 1),
}
WIDE = ("_base", "_scale", "A_log", "dt_bias", "correction_bias")


def delta_attention() -> Shapes:
    heads, head = KDA["num_heads"], KDA["head_dim"]
    shapes = {"b_proj": (heads, WIDTH), "o_norm": (head,), "o_proj": (WIDTH, heads * head)}
    for part in "qkv":
        shapes |= {f"{part}_proj": (heads * head, WIDTH), f"{part}_conv1d": (heads * head, 1, 4)}
    for part in "fg":
        shapes |= {f"{part}_a_proj": (head, WIDTH), f"{part}_b_proj": (heads * head, head)}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | {"A_log": (heads,), "dt_bias": (heads * head,)}


def latent_attention() -> Shapes:
    rank, latent, key = TEXT["q_lora_rank"], TEXT["kv_lora_rank"], TEXT["index_head_dim"]
    queries, values = (TEXT["num_attention_heads"] * TEXT[head] for head in ("qk_head_dim", "v_head_dim"))
    return {
        "q_a_proj.weight": (rank, WIDTH),
        "q_a_layernorm.weight": (rank,),
        "q_b_proj.weight": (queries, rank),
        "kv_a_proj_with_mqa.weight": (latent, WIDTH),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (queries + values, latent),
        "o_proj.weight": (WIDTH, values),
        "indexer.wq_b.weight": (TEXT["index_n_heads"] * key, rank),
        "indexer.wk.weight": (key, WIDTH),
        "indexer.k_norm.weight": (key,),
        "indexer.k_norm.bias": (key,),
        "indexer.weights_proj.weight": (TEXT["index_n_heads"], WIDTH),
        "indexer.index_kpool_compress_ape": (TEXT["index_kpool"], key),
        "indexer.index_kpool_compress_gate": (key, WIDTH),
    }


def swiglu(inner: int) -> Shapes:
    return {"gate_proj.weight": (inner, WIDTH), "up_proj.weight": (inner, WIDTH), "down_proj.weight": (WIDTH, inner)}


def experts() -> Shapes:
    shapes = {"gate.weight": (EXPERTS, WIDTH), "gate.e_score_correction_bias": (EXPERTS,)}
    for owner in ["shared_experts", *(f"experts.{index}" for index in range(EXPERTS))]:
        shapes |= under(swiglu(TEXT["moe_intermediate_size"]), "", f"{owner}.")
    return shapes


def layer(index: int) -> Shapes:
    attention = delta_attention() if index in TEXT["linear_attn_config"]["kda_layers"] else latent_attention()
    mlp = swiglu(TEXT["intermediate_size"]) if index < TEXT["first_k_dense_replace"] else experts()
    shapes = under(attention, "", "self_attn.") | under(mlp, "", "mlp.")
    norms = ["input_layernorm", "post_attention_layernorm"]
    if index < LAYERS:
        shapes |= hyper_connections(WIDTH)
    else:
        shapes["eh_proj.weight"] = (WIDTH, 2 * WIDTH)
        norms += ["enorm", "hnorm", "shared_head.norm"]
    return shapes | {f"{norm}.weight": (WIDTH,) for norm in norms}


def random_weights() -> Weights:
    """The vision tower is there only to be passed over."""
    own = Glm5NextForConditionalGeneration(Glm5NextConfig.from_dict(fresh(CONFIG))).state_dict()
    shapes = {name: tuple(value.shape) for name, value in own.items() if not name.startswith(f"{STACK}layers.")}
    for index in range(LAYERS + 1):
        shapes |= under(layer(index), "", f"{STACK}layers.{index}.")
    return random_tensors(shapes, SEED, GAINS, SPREADS, WIDE)


def from_transformers(weights: Weights, dtype: torch.dtype = torch.float32, **changes: Any) -> Tensor:
    config = {**CONFIG, "text_config": TEXT | changes}
    target = {name: value for name, value in weights.items() if not name.startswith(HEAD)}
    return transformers_logits(Glm5NextForConditionalGeneration, config, target, dtype, TOKENS)


def from_mlx(weights: Weights) -> dict[str, Tensor]:
    """Takes a packed checkpoint's exact values, as mlx-vlm would pack `kv_b_proj` again along its other axis."""
    arrays = to_mlx(weights)
    model = glm5_next.Model(glm5_next.ModelConfig.from_dict(fresh(CONFIG)))
    model.language_model.load_weights(list(under(model.sanitize(arrays), "language_model.").items()))
    head = Glm5NextMTPDraftModel(Glm5NextMTPConfig.from_dict({"text_config": fresh(TEXT)}))
    head.load_weights(list(head.sanitize(Glm5NextMTPSplitter().rename(arrays, TEXT)).items()))
    target = model.eval().language_model
    final = target.model(mx.array([TOKENS]), cache=target.make_cache())

    def step(tokens: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
        normed, states = head._forward_hidden(target.model.embed_tokens(tokens), states, tokens, head.make_cache())
        return target.lm_head(normed[:, -1]), states[:, -1:]

    expected = {"logits": to_torch(target.lm_head(final[0]))}
    # Nothing but the zeroing reads a position.
    for name, first in {"head_logits": 0, "unmasked_head_logits": 1}.items():
        head._next_position = first
        expected[name] = head_rounds(TOKENS, final, step)
    return expected


def write(name: str, config: dict[str, Any], stored: Weights, weights: Weights) -> None:
    with without_ties():
        logits, second = from_transformers(weights), from_mlx(weights)
    check_agreement(logits, second["logits"])
    check_rounding(name, logits, from_transformers(weights, torch.bfloat16))
    without = {
        "selection": from_transformers(weights, index_topk=128),
        "the tail": from_transformers(weights, index_kpool_always_select_tail=False),
        "clamps": from_transformers(weights, swiglu_limit=100.0),
        "balancing": from_transformers(weights, hc_sinkhorn_iters=1),
    }
    for part in ("compress_ape", "compress_gate", "k_norm.bias", "correction_bias", "f_b_proj", "A_log", "_fn"):
        without[part] = from_transformers(zeroed(weights, part))
    check_features(logits, without)
    write_expected(write_checkpoint(name, config, stored), TOKENS, **second | {"logits": logits})


def packing_of(name: str) -> dict[str, Any] | None:
    return None if any(part in name for part in ("visual.", "conv1d.", "mlp.gate.")) else AFFINE


def main() -> None:
    weights = random_weights()
    write(NAME, CONFIG, weights, weights)
    write(f"{NAME}-4bit", CONFIG | {"quantization": AFFINE, "quantization_config": AFFINE}, *pack(weights, packing_of))


if __name__ == "__main__":
    main()
