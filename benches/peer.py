"""Times tensorfold beside llama.cpp's server on the CPU, and checks the project's targets.

    python3 benches/peer.py target/release/tensorfold LLAMA_SERVER MODEL.gguf DRAFTER.gguf MODEL [SERVE FLAGS...]

All the servers stay up, and each cell goes round them in turn, so that a machine whose speed drifts treats them alike.
Needs Linux, for the memory figure.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

CONTEXT = 2048
MODES = ("ours plain", "ours drafted", "peer plain", "peer drafted")
DRAFTED_TARGETS = {"code": 1.6, "rewrite": 2.0}


@dataclass
class Server:
    url: str
    peak_bytes: int = 0


@contextmanager
def started(command: list[str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}")
            threading.Thread(target=watch_memory, args=(server, process), daemon=True).start()
            while not is_healthy(server):
                if process.poll() is not None:
                    sys.exit(f"this command failed: {' '.join(command)}")
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()


def is_healthy(server: Server) -> bool:
    try:
        with urllib.request.urlopen(f"{server.url}/health", timeout=600):
            return True
    except OSError:
        return False


def rate(binary: str, server: Server, cell: str, flags: list[str]) -> float:
    command = [binary, "bench", server.url, "--json", "--reps", "1", "--cells", cell, "--prompt-tokens", "512", *flags]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(report["results"][0]["tokens_per_second"])


def watch_memory(server: Server, process: subprocess.Popen[bytes]) -> None:
    """Linux keeps a peak only for all resident memory, mapped files included, so the rest is sampled."""
    with suppress(OSError, StopIteration):
        while process.returncode is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            held = 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
            server.peak_bytes = max(server.peak_bytes, held)
            time.sleep(0.1)


def shortfalls(cell: str, streams: int, rates: dict[str, float]) -> list[str]:
    better = max("peer plain", "peer drafted", key=rates.__getitem__)
    if cell == "prompt":
        targets = [("ours plain", better, 1.5), ("ours drafted", better, 1.5)]
    elif streams > 1:
        targets = [("ours drafted", better, 1.5), ("ours drafted", "ours plain", 0.95)]
    else:
        targets = [("ours plain", "peer plain", 1.2), ("ours drafted", "ours plain", 0.95)]
        targets += [("ours drafted", better, DRAFTED_TARGETS[cell])] if cell in DRAFTED_TARGETS else []
    ratios = [(ours, other, rates[ours] / rates[other], target) for ours, other, target in targets]
    return [
        f"{ours} is {ratio:.2f}x {other}, under {target}x" for ours, other, ratio, target in ratios if ratio < target
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="visits to each server for each cell")
    parser.add_argument("--cells", default="code:0,code:1,chat:0,chat:1,rewrite:0,prompt:0", help="cell:temperature")
    parser.add_argument("--streams", type=int, default=1, help="requests at once, whose rates are added")
    for name in ("binary", "llama_server", "gguf", "drafter_gguf"):
        parser.add_argument(name)
    parser.add_argument("serve", nargs=argparse.REMAINDER, help="the model and flags for `tensorfold serve`")
    args = parser.parse_args()

    threads = str(len(os.sched_getaffinity(0)))
    ours = [args.binary, "serve", *args.serve, "--backend", "cpu", "--threads", threads, "--context", str(CONTEXT)]
    ours += ["--prompt-cache-gib", "0"]
    peer = [args.llama_server, "-m", args.gguf, "-t", threads, "-c", str(CONTEXT), "--cache-ram", "0"]
    peer += ["-np", str(args.streams)]
    peer_drafted = [*peer, "-md", args.drafter_gguf, "--spec-type", "draft-simple,ngram-simple"]
    missed = []
    with ExitStack() as stack:
        own, plain, drafted = (stack.enter_context(started(command)) for command in (ours, peer, peer_drafted))
        visits = list(zip(MODES, (own, own, plain, drafted), (["--no-drafts"], [], [], []), strict=True))
        print(f"{'median tok/s':<14}" + "".join(f"{mode:>14}" for mode in MODES))
        for label in args.cells.split(","):
            cell, temperature = label.split(":")
            runs: dict[str, list[float]] = {mode: [] for mode in MODES}
            for mode, server, flags in visits * args.rounds:
                load = ["--temperatures", temperature, "--streams", str(args.streams)]
                runs[mode].append(rate(args.binary, server, cell, [*load, *flags]))
            rates = {mode: statistics.median(runs[mode]) for mode in MODES}
            print(f"{label:<14}" + "".join(f"{rates[mode]:>14.1f}" for mode in MODES), flush=True)
            missed += [f"{label}: {shortfall}" for shortfall in shortfalls(cell, args.streams, rates)]
        print(f"tensorfold held at most {own.peak_bytes / 1e6:.0f} MB, mapped files aside")
    print("\n".join(missed) or "Every speed target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
