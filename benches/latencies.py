"""Times what an agent waits for, as a client sees it, and checks the targets for an H100 with Qwen3.8-27B.

    python3 benches/latencies.py http://127.0.0.1:8080 [--tokens 32000] [--serve "tensorfold serve MODEL ..."]

With --serve, the script starts that server itself, which must listen at the URL, and also times a turn after a restart.
The system may still have the saved files in memory then. The exit status says whether every target was met.
"""

import argparse
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from client import CHAT, Client, Json, events, prose, serving

FOLLOW_UP_TOKENS = 100
BACKGROUND_REQUESTS = 4
# Each name's target, in milliseconds.
TARGETS = {
    "first token of a follow-up": 150,
    "first token after a restart": 2000,
    "first token behind background replies": 200,
    "first token behind background prompts": 200,
    "longest gap while a long prompt fills": 150,
}


class Bench:
    def __init__(self, client: Client) -> None:
        # Unseeded, so that no earlier run's prefixes are found.
        self.client, self.dice = client, random.Random()
        self.tokens_a_word = client.json("/v1/tokenize", {"prompt": prose(self.dice, 1000)})["count"] / 1000

    def says(self, tokens: int) -> Json:
        return {"role": "user", "content": prose(self.dice, round(tokens / self.tokens_a_word))}

    def first_token(self, messages: list[Json]) -> tuple[float, Json]:
        """The seconds until a reply of one token has come, and its usage."""
        started = time.perf_counter()
        reply = self.client.json(CHAT, {"messages": messages, "max_tokens": 1})
        return time.perf_counter() - started, reply["usage"]

    def follow_up(self, messages: list[Json]) -> float:
        messages += [{"role": "assistant", "content": "Noted."}, self.says(FOLLOW_UP_TOKENS)]
        seconds, usage = self.first_token(messages)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"  {cached} of {usage['prompt_tokens']} tokens cached", file=sys.stderr)
        return seconds

    def behind_background(self, prompt_tokens: int, decoding: bool) -> float:
        with ExitStack() as running:
            for _ in range(BACKGROUND_REQUESTS):
                request = endless(self.says(prompt_tokens)) | {"priority": "background"}
                response = running.enter_context(self.client.open(CHAT, request))
                if decoding:
                    next(filter(has_text, events(response)))
            time.sleep(0.1 + self.dice.random() / 10)
            return self.first_token([self.says(FOLLOW_UP_TOKENS)])[0]

    def longest_gap(self, tokens: int) -> float:
        filling = threading.Thread(target=self.first_token, args=([self.says(tokens)],))
        with self.client.open(CHAT, endless(self.says(20))) as response:
            arrivals = (time.perf_counter() for _ in filter(has_text, events(response)))
            times = [next(arrivals)]
            filling.start()
            for arrival in arrivals:
                times.append(arrival)
                if not filling.is_alive():
                    return max(later - earlier for earlier, later in itertools.pairwise(times))
        raise RuntimeError("the stream ended before the prompt had filled")


def endless(message: Json) -> Json:
    return {"messages": [message], "stream": True, "ignore_eos": True, "temperature": 1}


def has_text(event: Json) -> bool:
    return any(choice["delta"].get(part) for choice in event["choices"] for part in ("content", "reasoning_content"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--serve", metavar="COMMAND")
    parser.add_argument("--tokens", type=int, default=32_000, help="in the conversation, and in the long prompt")
    parser.add_argument("--reps", type=int, default=3)
    args = parser.parse_args()
    met = []

    def report(name: str, run: Callable[[], float], reps: int = args.reps) -> None:
        runs = [1000 * run() for _ in range(reps)]
        median, target = statistics.median(runs), TARGETS[name]
        met.append(median < target)
        print(f"{name:40}{median:7.0f} ms (worst {max(runs):.0f}, target {target})", flush=True)

    with serving(args.serve) if args.serve else nullcontext():
        bench = Bench(Client(args.url))
        report("first token behind background replies", lambda: bench.behind_background(FOLLOW_UP_TOKENS, True))
        report("first token behind background prompts", lambda: bench.behind_background(args.tokens // 4, False))
        report("longest gap while a long prompt fills", lambda: bench.longest_gap(args.tokens))
        conversation = [bench.says(args.tokens)]
        print(f"{'first token with nothing cached':40}{1000 * bench.first_token(conversation)[0]:7.0f} ms")
        report("first token of a follow-up", lambda: bench.follow_up(conversation))
    if args.serve:
        with serving(args.serve):
            report("first token after a restart", lambda: bench.follow_up(conversation), reps=1)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
