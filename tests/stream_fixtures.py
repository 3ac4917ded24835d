"""What the scripts for the families with four residual streams share. It writes nothing by itself.

Their expected.safetensors hold `tokens` and `logits` as tests/checkpoints.py writes them. Where the checkpoint has an
MTP head, `head_logits` is what tests/drafters.py calls `logits`: [round, depth, every `STRIDE`th logit].
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import torch
from checkpoints import FIXTURES, write_tokenizer
from drafters import MTP_DEPTH, STRIDE
from safetensors.torch import save_file
from torch import Tensor

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Spreads = dict[str, tuple[float, float]]
Names = tuple[str, ...]
AFFINE = {"group_size": 32, "bits": 4, "mode": "affine"}
# Scores this far apart, as a share of their row's largest, keep their order in any float32 arithmetic.
LEAST_MARGIN = 2e-5

torch.set_grad_enabled(False)
# A compiled function would hide its scores from `without_ties`.
mx.disable_compile()


def noise(name: str, shape: Any, seed: int) -> Tensor:
    """Depends on no other tensor, so that resizing one leaves the rest as they were."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode(), seed)))


def by_ending(name: str, table: dict[str, Any], default: Any) -> Any:
    return next((value for ending, value in table.items() if name.removesuffix(".weight").endswith(ending)), default)


def random_tensors(shapes: Shapes, seed: int, gains: dict[str, float], spreads: Spreads, wide: Names) -> Weights:
    """A matrix keeps its input's variance, times its gain. `spreads` gives other tensors a mean and a deviation.

    Names with an ending in `wide` stay in float32, with values that bfloat16 cannot hold.
    """
    weights = {}
    for name, shape in shapes.items():
        usual = (0, by_ending(name, gains, 1) / shape[-1] ** 0.5) if len(shape) > 1 else (1, 0.25)
        mean, deviation = by_ending(name, spreads, usual)
        values = mean + deviation * noise(name, shape, seed)
        weights[name] = values if name.endswith(wide) else values.bfloat16()
    return weights


def hyper_connections(width: int) -> Shapes:
    """Those of one layer of GLM or DeepSeek."""
    parts = {"fn": (24, 4 * width), "base": (24,), "scale": (3,)}
    return {f"hc_{site}_{part}": shape for site in ("attn", "ffn") for part, shape in parts.items()}


def renamed(weights: dict[str, Any], changes: dict[str, str]) -> dict[str, Any]:
    """Makes the changes in order. A key that starts with ^ matches only at the start of a name."""
    for old, new in changes.items():
        weights = {f"^{name}".replace(old, new).removeprefix("^"): value for name, value in weights.items()}
    return weights


def under(weights: dict[str, Any], prefix: str, new: str = "") -> dict[str, Any]:
    return {new + name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def to_mlx(weights: Weights) -> dict[str, mx.array]:
    """Floats are widened."""
    return {name: mx.array((x.float() if x.is_floating_point() else x).numpy()) for name, x in weights.items()}


def to_torch(array: mx.array) -> Tensor:
    types = {mx.uint32: torch.uint32, mx.uint8: torch.uint8, mx.bfloat16: torch.bfloat16, mx.float32: torch.float32}
    return torch.tensor(array.tolist(), dtype=types[array.dtype])


def pack(weights: Weights, packing_of: Callable[[str], dict[str, Any] | None]) -> tuple[Weights, Weights]:
    """The tensors to store, and the exact values that they stand for under the names of `weights`."""
    stored, exact = {}, dict(weights)
    for name, value in weights.items():
        if not (name.endswith(".weight") and value.ndim > 1 and (packing := packing_of(name))):
            stored[name] = value
            continue
        parts = mx.quantize(mx.array(value.float().numpy()).astype(mx.bfloat16), **packing)
        stored |= {name.removesuffix("weight") + k: to_torch(x) for k, x in zip(("weight", "scales", "biases"), parts)}
        wide = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
        exact[name] = to_torch(mx.dequantize(*wide, **packing).astype(mx.float32))
    return stored, exact


def write_checkpoint(name: str, config: dict[str, Any], weights: Weights, tokenizer: bool = True) -> Path:
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    layout = "mlx" if any(name.endswith(".scales") for name in weights) else "pt"
    save_file({k: x.contiguous().clone() for k, x in weights.items()}, folder / "model.safetensors", {"format": layout})
    if tokenizer:
        write_tokenizer(folder)
    return folder


def write_expected(folder: Path, tokens: list[int], **tensors: Tensor) -> None:
    tensors = {name: value.contiguous() for name, value in tensors.items()}
    save_file({"tokens": torch.tensor(tokens, dtype=torch.int32), **tensors}, folder / "expected.safetensors")


def fresh(config: dict[str, Any]) -> dict[str, Any]:
    """The references edit the configs that they are given."""
    return json.loads(json.dumps(config))


def transformers_logits(model_class: Any, config: Any, weights: Weights, dtype: Any, tokens: list[int]) -> Tensor:
    """Its own loader reads the names, and must find a place for each and no place left empty."""
    config = model_class.config_class.from_dict(fresh(config))
    options = {"config": config, "state_dict": dict(weights), "dtype": dtype, "output_loading_info": True}
    model, report = model_class.from_pretrained(None, **options)
    assert not any(report.values()), report
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def head_rounds(tokens: list[int], states: mx.array, step: Callable[..., tuple[mx.array, mx.array]]) -> Tensor:
    """Each token in turn is the newest, and the text after it stands in for drafts that are then all rejected.

    `step(tokens, states)` runs the head from an empty cache, and gives its last logits and its last state.
    """
    logits = []
    for at in range(1, len(tokens) - MTP_DEPTH + 1):
        fed = states[:, :at]
        for depth in range(MTP_DEPTH):
            row, state = step(mx.array([tokens[1 : at + depth + 1]]), fed)
            logits.append(row.reshape(-1)[::STRIDE].tolist())
            fed = mx.concatenate([fed, state], axis=1)
    return torch.tensor(logits).unflatten(0, (-1, MTP_DEPTH))


@contextmanager
def without_ties() -> Iterator[None]:
    """Fails if any choice of experts or of blocks, in either package, has all but equal scores across its cut."""
    margins, topk, argpartition = [], torch.Tensor.topk, mx.argpartition

    def note(scores: Tensor, count: int) -> None:
        if 0 < count < scores.shape[-1]:
            ranked = scores.float().flatten(0, -2).sort(descending=True).values
            ranked = ranked[ranked[:, count] > -1e30]
            largest = ranked.where(ranked > -1e30, 0).abs().amax(-1)
            margins.extend(((ranked[:, count - 1] - ranked[:, count]) / (largest + 1e-30)).tolist())

    def watched_topk(scores: Tensor, k: int, *args: Any, **options: Any) -> Any:
        note(scores, k)
        return topk(scores, k, *args, **options)

    def watched_partition(scores: mx.array, kth: int, axis: int = -1) -> mx.array:
        values = to_torch(scores)
        note(*((values, -kth) if kth < 0 else (-values, kth + 1)))
        return argpartition(scores, kth, axis)

    with (
        patch.object(torch, "topk", watched_topk),
        patch.object(torch.Tensor, "topk", watched_topk),
        patch.object(mx, "argpartition", watched_partition),
    ):
        yield
    assert min(margins) > LEAST_MARGIN, f"a choice hangs on {min(margins):.1e}: try another seed"


def errors(exact: Tensor, got: Tensor) -> Tensor:
    return (got.float() - exact).norm(dim=-1) / exact.norm(dim=-1)


def check_agreement(exact: Tensor, got: Tensor) -> None:
    worst = errors(exact, got).max()
    assert worst < 5e-6, f"the references differ by {worst:.1e}"


def check_rounding(name: str, exact: Tensor, rounded: Tensor) -> None:
    """A changed choice takes a few rows far off, however well the rest are conditioned."""
    off = errors(exact, rounded)
    print(f"{name} in bfloat16: median {off.median():.1e}, worst {off.max():.1e}, {(off > 0.03).sum()} rows over 3e-2")
    assert off.median() < 0.02 and (off > 0.06).sum() <= 4


def check_features(exact: Tensor, without: dict[str, Tensor]) -> None:
    """Each feature must move more rows than a test of a backend excuses, and further than it allows."""
    moved = {feature: float(errors(exact, logits).flatten().topk(12).values[-1]) for feature, logits in without.items()}
    print("12 rows move by at least:", ", ".join(f"{by:.2f} without {feature}" for feature, by in moved.items()))
    assert min(moved.values()) > 0.1


def zeroed(weights: Weights, *parts: str) -> Weights:
    assert all(any(part in name for name in weights) for part in parts)
    return {name: x * 0 if any(part in name for part in parts) else x for name, x in weights.items()}
