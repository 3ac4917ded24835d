"""Trains mlx-vlm's DSpark for the tiny target that tests/drafters.py has written.

    python tests/trained_dspark.py    # needs what tests/drafters.py does; takes a few minutes

The target has one stream, so a tap is a layer's output. tests/deepseek_checkpoints.py has DSpark on DeepSeek itself.
"""

import random
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import torch
from checkpoints import FIXTURES
from deepseek_checkpoints import CONFIG, DSPARK
from drafters import walk
from mlx.utils import tree_flatten
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.config import DeepseekV4DsparkConfig
from mlx_vlm.speculative.drafters.deepseek_v4_dspark.deepseek_v4_dspark import DeepseekV4DsparkDraftModel
from stream_fixtures import fresh, renamed, write_checkpoint
from transformers import Qwen3_5ForCausalLM

STEPS, WARMING, BLOCKS, TAPS = 1500, 100, 24, [0, 2]
SIZES = {"hidden_size": 128, "n_routed_experts": 2, "moe_intermediate_size": 32, "swiglu_limit": 10.0}
SETTINGS = CONFIG | DSPARK | SIZES | {"compress_ratios": [0] * 4, "dspark_target_layer_ids": TAPS}
NAMES = {"^stages.": "dspark.", "^markov_head.": "dspark.0.markov_head."}


def main() -> None:
    mx.random.seed(0)
    target = Qwen3_5ForCausalLM.from_pretrained(FIXTURES / "trained", dtype=torch.float32)
    texts = torch.tensor([walk(160) for _ in range(96)])
    states = target(texts, output_hidden_states=True, use_cache=False).hidden_states
    taps, texts = mx.array(torch.cat([states[at + 1] for at in TAPS], -1).numpy()), mx.array(texts.numpy())
    table, head = (mx.array(module.weight.numpy()) for module in (target.model.embed_tokens, target.lm_head))

    size, mask, rank = (SETTINGS[f"dspark_{key}"] for key in ("block_size", "noise_token_id", "markov_rank"))
    config = DeepseekV4DsparkConfig(
        text_config=fresh(SETTINGS), n_mtp_layers=1, target_layer_ids=TAPS, markov_rank=rank
    )
    drafter = DeepseekV4DsparkDraftModel(config)
    drafter.bind(SimpleNamespace(embed_tokens=lambda tokens: table[tokens], lm_head=lambda x: x @ head.T))

    def loss(chosen: mx.array, at: int) -> mx.array:
        block, context = texts[chosen, at : at + size + 1], taps[chosen, max(0, at - SETTINGS["sliding_window"]) : at]
        rows = mx.concatenate([block[:, :1], mx.full((BLOCKS, size - 1), mask)], axis=1)
        logits = drafter._logits(drafter._hidden(rows, context, drafter.make_cache()))
        both = (logits, drafter.markov_head.apply_step_logits(logits, block[:, :-1]))
        return sum(mlx.nn.losses.cross_entropy(each, block[:, 1:], reduction="mean") for each in both)

    rates = [mlx.optimizers.linear_schedule(0, 3e-3, WARMING), mlx.optimizers.cosine_decay(3e-3, STEPS - WARMING)]
    optimiser = mlx.optimizers.Adam(mlx.optimizers.join_schedules(rates, [WARMING]), bias_correction=True)
    for _ in range(STEPS):
        chosen, at = mx.random.randint(0, len(texts), (BLOCKS,)), random.randrange(2, texts.shape[1] - size)
        last, gradients = mlx.nn.value_and_grad(drafter, loss)(chosen, at)
        optimiser.update(drafter, mlx.optimizers.clip_grad_norm(gradients, 1.0)[0])
        mx.eval(drafter.parameters(), optimiser.state)
    print(f"DSpark: loss {last.item():.3f}")

    weights = {name: torch.tensor(value.tolist()).bfloat16() for name, value in tree_flatten(drafter.parameters())}
    write_checkpoint("trained-dspark", SETTINGS | {"model_type": "deepseek_v4_dspark"}, renamed(weights, NAMES), False)


if __name__ == "__main__":
    main()
