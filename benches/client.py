"""What the benchmarks of one server share: starting it, requests to it, and text for their prompts."""

import json
import os
import random
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
SENTENCE = "the a ship leaves at dawn and tide turns when wind drops so crew waits for news of cargo from north"


def prose(dice: random.Random, words: int) -> str:
    return " ".join(dice.choices(SENTENCE.split(), k=words))


@contextmanager
def serving(command: str) -> Iterator[dict[str, str]]:
    """Gives the lines that the server prints as it starts, by their first words."""
    with subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE, text=True) as server:
        try:
            summary: dict[str, str] = {}
            for line in server.stdout or []:
                name, _, text = line.partition(" ")
                summary[name] = text.strip()
                if name == "url":
                    break
            else:
                raise RuntimeError("the server did not start")
            yield summary
        finally:
            server.terminate()


class Client:
    """Sends TENSORFOLD_API_KEY's first key, if that is set."""

    def __init__(self, url: str, timeout: float = 600) -> None:
        self.address = urlsplit(url).netloc
        self.timeout = timeout
        key = os.environ.get("TENSORFOLD_API_KEY", "").split(",")[0]
        self.headers = {"x-api-key": key} if key else {}

    @contextmanager
    def connect(self) -> Iterator[HTTPConnection]:
        connection = HTTPConnection(self.address, timeout=self.timeout)
        try:
            yield connection
        finally:
            connection.close()

    @contextmanager
    def open(self, path: str, body: Json | bytes | None = None) -> Iterator[HTTPResponse]:
        """Leaving early closes the connection, which cancels the request."""
        with self.connect() as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, self.headers)
            with connection.getresponse() as response:
                yield response

    def json(self, path: str, body: Json | None = None) -> Json:
        with self.open(path, body) as response:
            reply: Json = json.load(response)
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {reply}")
            return reply

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            lines = (line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[:1] != "#")
            return {name.removeprefix("tensorfold:"): float(value) for name, value in lines}


def events(response: HTTPResponse) -> Iterator[Json]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])
