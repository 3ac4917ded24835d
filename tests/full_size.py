"""Writes a checkpoint of random weights with a published config and tensor list, for loading and serving at full size.

    python tests/full_size.py CONFIG LIST DIR [--layers N] [--uniform-routing]    # needs torch and tokenizers

LIST is a table of tensors in either form that src/models/published.rs reads. The tokenizer has a token for each byte,
and a made-up word for every other id.
"""

import argparse
import json
import math
import re
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path

import published_sizes
import torch
from checkpoints import write_tokenizer

Entry = tuple[str, str, list[int]]
TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U32": torch.int32}
TYPES |= {"U8": torch.uint8, "I64": torch.int64}
# Larger tensors repeat a run of this many values. It is prime, so no two rows are alike.
RUN = 4_194_301


def numbers(text: str) -> list[int]:
    spans = [span.split("-") for span in text.split(",")] if text != "-" else [["0"]]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def entries(table: Path) -> Iterator[Entry]:
    header, *lines = (line.split("\t") for line in table.read_text().splitlines() if not line.startswith("#"))
    for name, *fields in lines:
        if header[1] == "dtype":
            dtype, shape, layers, experts = fields
            for layer, expert in product(numbers(layers), numbers(experts)):
                yield name.format(L=layer, E=expert), dtype, json.loads(f"[{shape}]")
        else:
            times, dtype, shape = fields
            indices = (index for index in count() if ("{G}" if index % 4 == 3 else "{A}") not in name)
            for index in islice(indices, int(times)):
                yield name.format(**dict.fromkeys("LGABS", index)), dtype, json.loads(shape)


def kept(table: Path, layers: int, published: int) -> Iterator[Entry]:
    """Those of the first layers. Any layer past the published ones is a drafter's, and follows them."""
    for name, dtype, shape in entries(table):
        index = int(match[1]) if (match := re.search(r"layers\.(\d+)\.", name)) else 0
        if not layers <= index < published:
            yield name.replace(f"layers.{published}.", f"layers.{layers}."), dtype, shape


def values(entry: Entry, shapes: dict[str, list[int]], group: int) -> torch.Tensor:
    """Matrices keep their input's variance, gains are near 1, and recurrent state decays slowly."""
    name, dtype, shape = entry
    module, _, last = name.rpartition(".")
    length = min(math.prod(shape), RUN)
    if dtype == "U32":
        return torch.randint(-(2**31), 2**31, (length,), dtype=torch.int32)
    if dtype == "U8":
        # Powers of two for MXFP4, whose codes have a deviation near 3.
        return torch.full((length,), 127 - round(math.log2(3 * (32 * shape[-1]) ** 0.5)))
    if last == "tid2eid":
        return torch.randint(shapes[f"{module}.weight"][0], (length,))
    if last == "layer_multipliers":
        return torch.randint(2**44, (length,))
    if last.startswith("ngram_heads_"):
        rows = sum(own[0] for key, own in shapes.items() if ".ngram_embedding." in key and key.endswith("weight"))
        return (torch.arange(length) if last.endswith("offsets") else torch.ones(length).long()) * (rows // length)
    noise = torch.randn(length)
    if last in ("scales", "biases"):
        inputs = shape[-1] * group
        steps, limit = 2 ** (32 * shapes[f"{module}.weight"][-1] // inputs) - 1, (3 / inputs) ** 0.5
        return torch.full((length,), 2 * limit / steps if last == "scales" else -limit)
    if len(shape) > 1:
        return noise / max(shape[-2:] if "conv1d" not in name else shape[1:]) ** 0.5
    return {"signs": noise.sign(), "A_log": noise - 3}.get(last, noise / 8 + ("bias" not in last))


def uniform_routing_gain(name: str) -> int:
    """Layers add much the same vector to every row, so rows choose alike unless their embeddings outweigh it."""
    if re.search(r"\.(embeddings|embed_tokens)\.(scales|biases)$", name):
        return 2**14
    return 0 if name.endswith("correction_bias") else 1


def fill_vocabulary(folder: Path, size: int) -> None:
    """Otherwise a random reply would have no text to stream."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("config", "list", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--layers", type=int, help="fewer than it has, to save disk and memory")
    parser.add_argument("--uniform-routing", action="store_true", help="for timing; the embeddings must be packed")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    (config, _), (_, whole) = (published_sizes.read(args.config, layers) for layers in (args.layers, None))
    published_sizes.write(args.folder, config)
    write_tokenizer(args.folder)
    fill_vocabulary(args.folder, whole.get("vocab_size", 0))

    published = whole.get("num_hidden_layers", 1 << 10)
    tensors, header, end = list(kept(args.list, args.layers or published, published)), {}, 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * TYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    shapes = {name: shape for name, _, shape in tensors}
    group = config.get("quantization", {}).get("group_size", 64)
    torch.manual_seed(0)
    with (args.folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in tensors:
            run, length = values(entry, shapes, group).to(TYPES[entry[1]]), math.prod(entry[2])
            if args.uniform_routing:
                run *= uniform_routing_gain(entry[0])
            for start in range(0, length, RUN):
                file.write(run[: length - start].view(torch.uint8).numpy().data)


if __name__ == "__main__":
    main()
