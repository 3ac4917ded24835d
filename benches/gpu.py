"""Times whole rounds on a GPU, with random weights, and checks the project's targets for an H100.

    python3 tests/shapes.py CHECKPOINTS DIR
    python3 benches/gpu.py target/release/tensorfold DIR [CASE...]

Without a CASE it runs all but flash-next, which needs an H200. The exit status says whether every target was met.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from client import Json

CONTEXT, PROMPT, LONG = 1024, 8192, 32_768


class Figure(NamedTuple):
    name: str
    value: float
    least: float = 0
    most: float = math.inf

    def is_met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        target = f"at least {self.least:g}" if self.least else f"at most {self.most:g}" * (self.most < math.inf)
        return f"{self.name:<44}{self.value:>10.2f}  {target}{'' if self.is_met() else ': MISSED'}"


@dataclass(frozen=True)
class Report:
    fields: Json

    def ms(self, rows: int = 1, streams: int = 1, context: int = CONTEXT, part: str = "median_ms") -> float:
        rounds = {(it["rows"], it["streams"], it["context"]): it for it in self.fields["rounds"]}
        return float(rounds[rows, streams, context][part])

    def with_proposal(self, rows: int, streams: int) -> float:
        return self.ms(rows, streams) + self.ms(rows, streams, part="proposal_ms")

    def prompt(self, tokens: int = PROMPT) -> float:
        return float(next(it["tokens_per_second"] for it in self.fields["prompts"] if it["tokens"] == tokens))

    def share_of_bandwidth(self) -> float:
        return float(100 * self.fields["read_ms"] / self.ms())


# A shape's name, and flags for `tensorfold bench`.
Bench = Callable[[str, str], Report]
USUAL = f"--rows 1,8,16 --context {CONTEXT},{PROMPT}"


def llama(bench: Bench) -> Iterator[Figure]:
    report = bench("8b", "--rows 1,16")
    yield Figure("1 row over the read", 100 / report.share_of_bandwidth(), most=1.8)
    yield Figure("16 rows over 1", report.ms(16) / report.ms(), most=1.3)


def dense(bench: Bench) -> Iterator[Figure]:
    alone = bench("27b", f"--rows 1,2,4,8,16,32,64,128 --context {CONTEXT},{PROMPT},{LONG}")
    yield Figure("1 row, ms", alone.ms(), most=5.9)
    yield Figure("16 rows, ms", alone.ms(16), most=8.5)
    yield Figure("16 rows at 32k, ms", alone.ms(16, context=LONG), most=10)
    yield Figure("prompt, tok/s", alone.prompt(), least=10_000)
    yield Figure("32 streams of 1 row, ms", bench("27b", "--rows 1 --streams 32").ms(1, 32), most=11)
    drafted = bench("27b", "--rows 8,16 --streams 1,8 --drafter 27b-dflash2")
    yield Figure("a proposal, ms", drafted.ms(16, part="proposal_ms"), most=1.5)
    yield Figure("16 rows with their proposal, ms", drafted.with_proposal(16, 1), most=7.7)
    yield Figure("8 streams of 8 rows, ms", drafted.ms(8, 8), most=14)
    yield Figure("8 streams of 8 rows with proposals, ms", drafted.with_proposal(8, 8), most=12)


def tower(bench: Bench) -> Iterator[Figure]:
    yield Figure("an image, ms", bench("27b", "--vision").fields["median_ms"], most=60)


def formats(bench: Bench) -> Iterator[Figure]:
    nvfp4, fp8, exl3 = (bench(f"27b-{name}", USUAL) for name in ("nvfp4", "fp8", "exl3"))
    narrow = bench("27b-fp8", f"{USUAL} --precision checkpoint")
    for name, report in {"NVFP4": nvfp4, "FP8": fp8}.items():
        yield Figure(f"{name}, % of bandwidth", report.share_of_bandwidth(), least=65)
    for name, report in {"NVFP4": nvfp4, "FP8": fp8, "FP8 activations": narrow, "EXL3": exl3}.items():
        yield Figure(f"{name}, 16 rows over 1", report.ms(16) / report.ms(), most=1.3)
    yield Figure("EXL3 over affine", exl3.ms() / bench("27b", "--rows 1").ms(), most=1.3)
    yield Figure("prompt, FP8 activations over bf16", narrow.prompt() / fp8.prompt(), least=1.25)


def mixture(shape: str, least: float, bench: Bench) -> Iterator[Figure]:
    report = bench(shape, USUAL)
    yield Figure("one stream, tok/s", 1000 / report.ms(), least=least)
    yield Figure("8 rows less 1, ms", report.ms(8) - report.ms(), most=2.2)
    yield Figure("prompt, tok/s", report.prompt(), least=25_000)


def nemotron(bench: Bench) -> Iterator[Figure]:
    yield from mixture("nemotron", 500, bench)
    yield Figure("32 streams, tok/s", 32_000 / bench("nemotron", "--rows 1 --streams 32").ms(1, 32), least=3000)


def first_layers(shape: str, bench: Bench) -> Iterator[Figure]:
    yield Figure("% of bandwidth", bench(f"{shape}-part", "--rows 1,8").share_of_bandwidth(), least=40)


def flash_next(bench: Bench) -> Iterator[Figure]:
    yield Figure("one stream, tok/s", 1000 / bench("flash-next", USUAL).ms(), least=250)


CASES: dict[str, Callable[[Bench], Iterator[Figure]]] = {
    "8b": llama,
    "27b": dense,
    "tower": tower,
    "formats": formats,
    "nemotron": nemotron,
    "qwen3.6": partial(mixture, "qwen3.6", 400),
    "gemma": partial(mixture, "gemma", 400),
    "glm": partial(first_layers, "glm"),
    "deepseek": partial(first_layers, "deepseek"),
    "flash-next": flash_next,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("binary", "shapes"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--backend", default="cuda")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    @cache
    def bench(shape: str, flags: str) -> Report:
        """Its whole report goes to standard error."""
        command = [args.binary.resolve(), "bench", shape, "--random-weights", "--json", "--backend", args.backend]
        done = subprocess.run([*command, *flags.split()], cwd=args.shapes, check=True, stdout=subprocess.PIPE)
        fields = json.loads(done.stdout)
        print(json.dumps(fields), file=sys.stderr, flush=True)
        return Report(fields)

    met = True
    for case in args.cases or [case for case in CASES if case != "flash-next"]:
        try:
            for figure in CASES[case](bench):
                print(f"{case:<12}{figure}", flush=True)
                met &= figure.is_met()
        except subprocess.CalledProcessError:
            print(f"{case:<12}FAILED", flush=True)
            met = False
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
