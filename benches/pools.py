"""Times a model on an NVIDIA GPU with its experts resident and in pools, and checks the replies and the memory.

    python3 benches/pools.py target/release/tensorfold MODEL 28 "16 --ssd-experts 9.6" "8 --ssd-experts 1.9"

Each case is a budget in GiB, and any flags. Nothing else may use the card. The exit status says whether every case gave
the first one's replies, within its budget. Check replies without `full_size.py --uniform-routing`, under which the layers
barely change them.
"""

import argparse
import os
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from client import Client, Json, prose, serving

PROMPT_WORDS, REPLY_TOKENS = 60, 96


def used_gib() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) / 1024


def with_peak(work: Callable[[], list[Json]]) -> tuple[list[Json], float]:
    with ThreadPoolExecutor(1) as pool:
        working, peak = pool.submit(work), 0.0
        while not working.done():
            peak = max(peak, used_gib())
            time.sleep(0.5)
        return working.result(), max(peak, used_gib())


def replies(client: Client) -> list[Json]:
    """The first fills the pool. The second has other tokens, or it would find just its own experts there."""

    def reply(seed: int) -> Json:
        request = {"prompt": prose(random.Random(seed), PROMPT_WORDS), "max_tokens": REPLY_TOKENS, "seed": seed}
        return client.json("/v1/completions", request | {"temperature": 1, "ignore_eos": True})

    return [reply(seed) for seed in (1, 2)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("binary", "model"):
        parser.add_argument(name)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    args = parser.parse_args()
    if "--ssd-experts" in args.cases[0] or len(args.cases) < 2:
        parser.error("the first case must be resident, and others must follow it")
    serve = f"{shlex.join([args.binary, 'serve', args.model])} --backend cuda --port 0 --context 4096 --no-drafts"
    hashes, fits = set(), True
    for case in args.cases:
        budget, _, flags = case.partition(" ")
        os.environ["TENSORFOLD_CUDA_MEMORY_LIMIT_GB"] = budget
        started = time.perf_counter()
        with serving(f"{serve} --snapshot-dir none {flags}") as summary:
            loading = time.perf_counter() - started
            both, peak = with_peak(partial(replies, Client(summary["url"])))
        shas, timed = tuple(reply["tensorfold"]["token_sha"] for reply in both), both[-1]["tensorfold"]
        hashes.add(shas)
        fits &= peak <= float(budget)
        if "--ssd-experts" in flags and "experts" not in summary.get("disk", ""):
            sys.exit(f"{case}: that pool holds every expert")
        rates = f"start {loading:.1f} s, reply {timed['tokens_per_second']:.1f} tok/s"
        print(f"{case}: {rates}, {peak:.1f} GiB, {' '.join(shas)}; {summary.get('disk', 'all resident')}", flush=True)
    return int(len(hashes) > 1 or not fits)


if __name__ == "__main__":
    sys.exit(main())
