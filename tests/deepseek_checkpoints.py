"""Writes a tiny random DeepSeek-V4-Flash, its MTP layer and DSpark, in both layouts, with their logits in float32.

    python tests/deepseek_checkpoints.py    # needs what tests/drafters.py does

The logits come from transformers, and the drafters' from mlx-vlm. tests/stream_fixtures.py describes the files.
As published, only the release holds its MTP layer. The drafters in folders of their own draft for `deepseek_v4`, and
their files are those of tests/drafters.py. DSpark's `logits` are without the Markov term; `markov_logits` add it for
the text's tokens, and `path` is the greedy draft.
"""

from typing import Any

import mlx.core as mx
import torch
from checkpoints import TINY
from drafters import STRIDE
from hybrid_checkpoints import TOKENS
from mlx_vlm.models.deepseek_v4 import ModelConfig
from mlx_vlm.models.deepseek_v4.language import CompressedAttention, LanguageModel
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.config import DeepseekV4DsparkConfig
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.deepseek_v4_dspark import DeepseekV4DsparkDraftModel
from mlx_vlm.speculative.drafters.deepseek_v4_mtp.config import DeepseekV4MTPConfig
from mlx_vlm.speculative.drafters.deepseek_v4_mtp.deepseek_v4_mtp import DeepseekV4MTPDraftModel
from stream_fixtures import (
    Shapes,
    Weights,
    check_agreement,
    check_features,
    check_rounding,
    fresh,
    head_rounds,
    hyper_connections,
    noise,
    pack,
    random_tensors,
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
from transformers import DeepseekV4ForCausalLM

NAME, SEED = "deepseek_v4", 0
WIDTH, EXPERTS, VOCABULARY = 64, 4, TINY["vocab_size"]
# Stands in for 128, which a short text would never fill.
COARSE = 16
RATIOS = [0, 4, COARSE, 4]
# With this base and window, YaRN changes frequencies that turn noticeably within the text.
YARN = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 512}
CONFIG: dict[str, Any] = {
    **TINY,
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": NAME,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "max_position_embeddings": 8192,
    "hidden_size": WIDTH,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": len(RATIOS),
    "num_nextn_predict_layers": 1,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 24,
    "qk_rope_head_dim": 16,
    "rope_theta": 10000,
    "rope_scaling": YARN,
    "compress_rope_theta": 160,
    "compress_ratios": [*RATIOS, 0],
    "index_n_heads": 12,
    "index_head_dim": 32,
    "index_topk": 8,
    "num_hash_layers": 2,
    "moe_intermediate_size": 64,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
    "tie_word_embeddings": False,
}
STAGES = 3
DSPARK: dict[str, Any] = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 258,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 32,
}
GAINS = {"w2": 0.7, "wo_b": 2, "ffn.gate": 1.5, "hc_head_fn": 3, "_fn": 1.5}
# A sink of 3 weighs about as much as half of a window's keys. Wide bases drive the streams apart.
SPREADS = {
    "embed": (0, 1),
    "markov_w1": (0, 1),
    "attn_sink": (3, 1),
    "hc_head_base": (0, 1),
    "_base": (0, 2),
    "ape": (0, 1),
    "bias": (0, 0.3),
}
WIDE = ("_fn", "_base", "_scale", "attn_sink", "ape", "gate.bias")
AFFINE = {"group_size": 64, "bits": 4, "mode": "affine"}
MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
BLOCK_NAMES = {
    "hc_attn_": "attn_hc.",
    "hc_ffn_": "ffn_hc.",
    "hc_head_": "hc_head.",
    "ffn.gate.bias": "ffn.gate.e_score_correction_bias",
    **{f".{old}.": f".{new}." for old, new in PROJECTIONS.items()},
}
STACK_NAMES = {"^": "^model.", "^model.embed.": "model.embed_tokens.", "^model.head.": "lm_head."}
LAST_MIX: Shapes = {"hc_head_fn": (4, 4 * WIDTH), "hc_head_base": (4,), "hc_head_scale": (1,), "norm.weight": (WIDTH,)}


def compressor(ratio: int, head: int) -> Shapes:
    outputs = 2 * head if ratio == 4 else head
    shapes = {"wkv.weight": (outputs, WIDTH), "wgate.weight": (outputs, WIDTH), "ape": (ratio, outputs)}
    return under({**shapes, "norm.weight": (head,)}, "", "compressor.")


def attention(ratio: int) -> Shapes:
    heads, head, rank, groups = (CONFIG[k] for k in ("num_attention_heads", "head_dim", "q_lora_rank", "o_groups"))
    shapes = {
        "attn_sink": (heads,),
        "wq_a.weight": (rank, WIDTH),
        "q_norm.weight": (rank,),
        "wq_b.weight": (heads * head, rank),
        "wkv.weight": (head, WIDTH),
        "kv_norm.weight": (head,),
        "wo_a.weight": (groups * CONFIG["o_lora_rank"], heads * head // groups),
        "wo_b.weight": (WIDTH, groups * CONFIG["o_lora_rank"]),
    }
    if ratio:
        shapes |= compressor(ratio, head)
    if ratio == 4:
        heads, head = CONFIG["index_n_heads"], CONFIG["index_head_dim"]
        own = {"wq_b.weight": (heads * head, rank), "weights_proj.weight": (heads, WIDTH)}
        shapes |= under(own | compressor(ratio, head), "", "indexer.")
    return shapes


def block(prefix: str, ratio: int = 0, hashed: bool = False) -> Shapes:
    shapes = hyper_connections(WIDTH) | under(attention(ratio), "", "attn.")
    shapes |= {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,), "ffn.gate.weight": (EXPERTS, WIDTH)}
    if not hashed:
        shapes["ffn.gate.bias"] = (EXPERTS,)
    inner = CONFIG["moe_intermediate_size"]
    for owner in ["shared_experts", *(f"experts.{index}" for index in range(EXPERTS))]:
        matrices = {"w1": (inner, WIDTH), "w2": (WIDTH, inner), "w3": (inner, WIDTH)}
        shapes |= {f"ffn.{owner}.{name}.weight": shape for name, shape in matrices.items()}
    return under(shapes, "", prefix)


def random_target() -> Weights:
    shapes = {"embed.weight": (VOCABULARY, WIDTH), "head.weight": (VOCABULARY, WIDTH), **LAST_MIX}
    tables = {}
    for index, ratio in enumerate(RATIOS):
        hashed, table = index < CONFIG["num_hash_layers"], f"layers.{index}.ffn.gate.tid2eid"
        shapes |= block(f"layers.{index}.", ratio, hashed)
        if hashed:
            tables[table] = noise(table, (VOCABULARY, EXPERTS), SEED).argsort()[:, : CONFIG["num_experts_per_tok"]]
    return random_tensors(shapes, SEED, GAINS, SPREADS, WIDE) | tables


def random_head() -> Weights:
    shapes = block("mtp.0.") | under(LAST_MIX, "", "mtp.0.")
    for part in "eh":
        shapes |= {f"mtp.0.{part}_proj.weight": (WIDTH, WIDTH), f"mtp.0.{part}norm.weight": (WIDTH,)}
    return random_tensors(shapes, SEED, GAINS, SPREADS, WIDE)


def random_dspark() -> Weights:
    """Under another seed, as its first block has the MTP layer's names."""
    rank, taps = DSPARK["dspark_markov_rank"], len(DSPARK["dspark_target_layer_ids"])
    shapes = {"mtp.0.main_proj.weight": (WIDTH, taps * WIDTH), "mtp.0.main_norm.weight": (WIDTH,)}
    for stage in range(STAGES):
        shapes |= block(f"mtp.{stage}.")
    last = {f"markov_head.markov_w{index}.weight": (VOCABULARY, rank) for index in (1, 2)}
    shapes |= under({**last, **LAST_MIX, "confidence_head.proj.weight": (1, WIDTH + rank)}, "", f"mtp.{STAGES - 1}.")
    return random_tensors(shapes, SEED + 1, GAINS, SPREADS, WIDE)


def packing_of(name: str) -> dict[str, Any] | None:
    if any(part in name for part in ("ffn.gate.", "markov_head.", "confidence_head.")):
        return None
    return MXFP4 if ".experts." in name else AFFINE


def packed(weights: Weights, prefixes: dict[str, str]) -> tuple[Weights, Weights]:
    """The tensors of the MLX layout, and their exact values under the release's names."""
    singly, exact = pack(weights, packing_of)
    stored = {name: x for name, x in singly.items() if ".experts." not in name and "confidence_head." not in name}
    for name in (name for name in singly if ".experts.0." in name):
        stack = [singly[name.replace(".experts.0.", f".experts.{index}.")] for index in range(EXPERTS)]
        stored[name.replace(".experts.0.", ".switch_mlp.")] = torch.stack(stack)
    return renamed(stored, BLOCK_NAMES | prefixes), exact


def from_transformers(weights: Weights, dtype: torch.dtype = torch.float32, **changes: Any) -> Tensor:
    """It takes the coarse ratio from a key of its own, and reads 128 only as the name of a kind of layer."""
    ratios = {"compress_ratios": [128 if ratio == COARSE else ratio for ratio in RATIOS], "compress_rate_hca": COARSE}
    return transformers_logits(DeepseekV4ForCausalLM, CONFIG | ratios | changes, weights, dtype, TOKENS)


def mlx_config() -> dict[str, Any]:
    return fresh(CONFIG) | {"compress_ratios": [0 if ratio == COARSE else ratio for ratio in RATIOS], "index_block": 0}


class Target:
    """mlx-vlm's model, after one pass over the text."""

    def __init__(self, weights: Weights) -> None:
        config = ModelConfig.from_dict(mlx_config())
        self.model = LanguageModel(config)
        # Its config refuses ratios that the release does not use, but its layers take any.
        config.compress_ratios, coarse = RATIOS, RATIOS.index(COARSE)
        self.model.layers[coarse].attn = CompressedAttention(config, coarse)
        self.model.load_weights(list(self.model.sanitize(to_mlx(weights)).items()))
        streams, taps = [], []
        sinks = {"hidden_sink": streams, "capture_sink": taps, "capture_layer_ids": DSPARK["dspark_target_layer_ids"]}
        final = self.model.eval().model(mx.array([TOKENS]), self.model.make_cache(), **sinks)
        self.logits = to_torch(self.model.lm_head(final[0]))
        self.streams, self.taps = streams[0], mx.concatenate(taps, axis=-1)

    def head_logits(self, weights: Weights) -> Tensor:
        head = DeepseekV4MTPDraftModel(DeepseekV4MTPConfig.from_dict({"text_config": mlx_config()}))
        head.load_weights(list(head.sanitize(to_mlx(weights)).items()))

        def step(tokens: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
            embedded = self.model.model.embed_tokens(tokens)
            normed, states = head._forward_hidden(embedded, states, tokens, head.make_cache())
            return self.model.lm_head(normed[:, -1]), states[:, -1:]

        with without_ties():
            return head_rounds(TOKENS, self.streams, step)

    def dspark_rounds(self, weights: Weights) -> dict[str, Tensor]:
        """Each round commits one row. Given several at once, the ring would show more than its window."""
        size, mask = DSPARK["dspark_block_size"], DSPARK["dspark_noise_token_id"]
        own = {"target_layer_ids": DSPARK["dspark_target_layer_ids"], "markov_rank": DSPARK["dspark_markov_rank"]}
        config = DeepseekV4DsparkConfig(text_config=mlx_config(), n_mtp_layers=STAGES, **own)
        drafter = DeepseekV4DsparkDraftModel(config)
        drafter.load_weights(list(drafter.sanitize(to_mlx(weights)).items()))
        cache, markov, rounds = drafter.reset(self.model), drafter.markov_head, []
        with without_ties():
            for at in range(1, len(TOKENS) - size + 1):
                rows, text = mx.array([[TOKENS[at]] + [mask] * (size - 1)]), mx.array([TOKENS[at : at + size]])
                logits = drafter._logits(drafter._hidden(rows, self.taps[:, at - 1 : at], cache))
                path = markov.sample_block(logits, first_prev_tokens=text[:, 0], sampler=lambda row: row.argmax(-1))
                rounds.append([to_torch(x) for x in (logits, markov.apply_step_logits(logits, text), path)])
        logits, adjusted, paths = zip(*rounds)
        kept = {"logits": torch.cat(logits)[..., ::STRIDE], "markov_logits": torch.cat(adjusted)[..., ::STRIDE]}
        return {**kept, "path": torch.cat(paths).int()}


def checked_logits(name: str, weights: Weights) -> Tensor:
    with without_ties():
        logits = from_transformers(weights)
    check_agreement(logits, Target(weights).logits)
    check_rounding(name, logits, from_transformers(weights, torch.bfloat16))
    without = {
        "selection": from_transformers(weights, index_topk=32),
        "the window": from_transformers(weights, sliding_window=128),
        "YaRN": from_transformers(weights, rope_scaling=None),
        "clamps": from_transformers(weights, swiglu_limit=100.0),
        "balancing": from_transformers(weights, hc_sinkhorn_iters=1),
    }
    coarse = f"{RATIOS.index(COARSE)}.attn.compressor.wkv"
    for part in ("attn_sink", "ape", "wgate", coarse, "tid2eid", "gate.bias", "hc_attn_fn", "hc_head_fn"):
        without[part] = from_transformers(zeroed(weights, part))
    check_features(logits, without)
    return logits


def write_drafter(ending: str, config: dict[str, Any], stored: Weights, **expected: Tensor) -> None:
    write_expected(write_checkpoint(f"{NAME}-{ending}", config, stored, tokenizer=False), TOKENS, **expected)


def main() -> None:
    weights, head, dspark = random_target(), random_head(), random_dspark()
    target = Target(weights)
    expected = {"logits": checked_logits(NAME, weights), "head_logits": target.head_logits(head)}
    write_expected(write_checkpoint(NAME, CONFIG, weights | head), TOKENS, **expected)

    stored, exact = packed(weights, STACK_NAMES)
    experts = {name.removesuffix(".scales"): MXFP4 for name in stored if "switch_mlp" in name and "scales" in name}
    config = CONFIG | {"quantization": AFFINE | experts, "quantization_config": AFFINE | experts}
    logits = checked_logits(f"{NAME}-4bit", exact)
    write_expected(write_checkpoint(f"{NAME}-4bit", config, stored), TOKENS, logits=logits)

    # The published drafters' configs say no more than these do: the rest is the target's.
    stored, exact = packed(head, {"^mtp.0.": "mtp."})
    write_drafter("mtp-4bit", {"model_type": f"{NAME}_mtp"}, stored, logits=target.head_logits(exact))
    stored, exact = packed(dspark, {"^mtp.": "dspark."})
    write_drafter("dspark-4bit", {"model_type": f"{NAME}_dspark", **DSPARK}, stored, **target.dspark_rounds(exact))

    # The later release, less the target's tensors.
    config = CONFIG | DSPARK | {"compress_ratios": RATIOS + [0] * STAGES}
    write_drafter("dspark", config, dspark, **target.dspark_rounds(dspark))


if __name__ == "__main__":
    main()
