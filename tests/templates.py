"""Renders the publishers' chat templates with transformers, as references for a test of the server's own renderer.

    python tests/templates.py ../shared/checkpoints /tmp/references.json
    TEMPLATE_REFERENCES=/tmp/references.json cargo test --release --lib chat::tests::published -- --ignored

It needs transformers and jinja2, but not torch, and fetches SmolLM2's tokenizer from the Hub.
"""

import json
import random
import re
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

WORDS = [
    "a<b & 'c'",
    '"é" 🦀',
    "\n",
    "\n\n",
    "  ",
    "\t",
    "\\n",
    "\u00a0",
    "\u3000",
    "{{ x }}",
    "Word",
    "42",
    "\r\n",
    "\x1c",
]
NUMBERS = [0, -7, 2**53 + 1, 1.0, 0.1, 1e-05, 1e16, -2.5e-100, 0.1 + 0.2, 123456.78901234567]
EFFORTS = ["low", "medium", "high", "xhigh", "max"]

PROPERTIES = {
    "path": {"type": "string", "description": " Where it's <kept>. \n", "minLength": 1},
    "Mode": {"type": "string", "enum": ["é", "b"], "default": "b"},
    "limit": {"type": ["integer", "null"], "default": None, "minimum": 1e-05, "exclusiveMaximum": 1e16},
    "force": {"type": "boolean", "default": False, "nullable": True},
    "items": {"type": "array", "items": {"type": ["string", "null"], "maxLength": 3}},
    "edits": {
        "type": "array",
        "items": {"type": "object", "properties": {"old": {"type": "string"}}, "required": ["old"]},
    },
    "options": {"type": "object", "properties": {"z": {"type": "number"}, "a": {}}, "additionalProperties": False},
    "bag": {"type": "object", "additionalProperties": {"type": "string"}},
    "either": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}], "title": "Either"},
    "type": {"const": 1.5},
}


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(3))) + "x" + "".join(rng.choices(WORDS, k=rng.randrange(3)))


def value(rng, depth=2):
    makers = [lambda: words(rng), lambda: rng.choice(NUMBERS), lambda: rng.choice([True, False, None, ""])]
    if depth:
        makers += [lambda: [value(rng, depth - 1) for _ in range(rng.randrange(3))], lambda: mapping(rng, depth - 1)]
    return rng.choice(makers)()


def mapping(rng, depth=2):
    return {key: value(rng, depth) for key in rng.sample(sorted(PROPERTIES), rng.randrange(4))}


def tool(rng, name):
    keys = rng.sample(sorted(PROPERTIES), rng.randrange(6))
    parameters = {"type": "object", "properties": {key: PROPERTIES[key] for key in keys}}
    if keys:
        parameters |= {"required": keys[:2], "$defs": {"node": {"type": "object"}}, "additionalProperties": False}
    description = {"description": words(rng)} if rng.random() < 0.8 else {}
    return {"type": "function", "function": {"name": name, **description, "parameters": parameters}}


def conversation(rng):
    """A few turns in the form that the server normalises to, with call ids numbered as it numbers them."""
    names = ["read", "List Open Files", "web.search"][: rng.randrange(4)]
    messages = [{"role": "system", "content": words(rng)}] if rng.random() < 0.5 else []
    calls_made = 0

    def assistant(content):
        reasoning = {"reasoning_content": words(rng)} if rng.random() < 0.6 else {}
        messages.append({"role": "assistant", "content": content, **reasoning})

    for turn in range(rng.randint(1, 3)):
        if turn:
            assistant(rng.choice(["", "<think>\nEarlier.\n</think>\n\n"]) + words(rng))
        messages.append({"role": "user", "content": words(rng)})
        for _ in range(rng.randrange(3) if names else 0):
            assistant(rng.choice(["", words(rng)]))
            called = {f"call{calls_made + at:05}": rng.choice(names) for at in range(rng.randint(1, 3))}
            calls_made += len(called)
            messages[-1]["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": mapping(rng)}}
                for id, name in called.items()
            ]
            messages += [
                {"role": "tool", "content": words(rng), "tool_call_id": id, "name": name} for id, name in called.items()
            ]

    opening = rng.choice(["turn"] * 4 + ["nothing", "continue"])
    if opening == "continue":
        assistant(words(rng))
    variables = {flag: rng.random() < 0.5 for flag in ["preserve_thinking", "clear_thinking"] if rng.random() < 0.3}
    variables |= rng.choice(
        [{}, {"enable_thinking": False}, {"enable_thinking": True}]
        + [{"enable_thinking": True, "reasoning_effort": effort} for effort in EFFORTS]
    )
    return {"messages": messages, "tools": [tool(rng, n) for n in names], "variables": variables, "opening": opening}


def applies(source, case):
    """Leaves out what the server does on its own: a prompt for tools, and the nearest effort that a template names."""
    effort = case["variables"].get("reasoning_effort")
    effort_is_known = effort is None or "reasoning_effort" not in source or f"'{effort}'" in source
    return effort_is_known and ("tools" in source or not case["tools"])


def arranged(source, messages):
    """A tool loop as the server gives it to a template that writes it inside the model's turn, as Gemma's do."""
    if "tool_responses" not in source:
        return messages
    ordered = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            text = {key: value for key, value in message.items() if key != "tool_calls"}
            ordered += [text, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]
        else:
            ordered.append(dict(message))
    return ordered if "tool_call_id" in source else with_results_embedded(ordered)


def with_results_embedded(messages):
    embedded = []
    for message in messages:
        if message["role"] == "tool":
            result = {"name": message["name"], "response": message["content"]}
            embedded[-1].setdefault("tool_responses", []).append(result)
        elif not embedded or "tool_calls" not in embedded[-1] or embedded[-1]["content"]:
            embedded.append(message)
        elif message["role"] == "assistant" and "tool_calls" not in message:
            embedded[-1]["content"] = message["content"]
        else:
            embedded[-1]["content"] = " "
            embedded.append(message)
    return embedded


def without_thinking(source, case, prompt):
    """What the server does about a template that has no switch for thinking, as GLM's has none."""
    if "enable_thinking" in source or case["variables"].get("enable_thinking", True):
        return prompt
    prompt = re.sub(r"<\|system\|>Reasoning Effort: \w+", "", prompt, count=1)
    return prompt + "</think>" if case["opening"] == "turn" and prompt.endswith("<think>") else prompt


def render(tokenizer, as_published, source, case):
    try:
        prompt = tokenizer.apply_chat_template(
            arranged(source, case["messages"]),
            tools=case["tools"] or None,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=case["opening"] == "turn",
            continue_final_message=case["opening"] == "continue",
            **case["variables"],
        )
    except (TemplateError, TypeError, ValueError):
        return None
    prompt = without_thinking(source, case, prompt)
    return prompt, as_published.encode(prompt, add_special_tokens=False).ids


def main():
    checkpoints, output = (Path(argument).resolve() for argument in sys.argv[1:])
    # By name, since not every mirror of the Hub lists a repo's files.
    names = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    (folder,) = {str(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent) for name in names}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # transformers builds this tokenizer anew, without the file's rule that splits digits.
    as_published = Tokenizer.from_file(f"{folder}/tokenizer.json")
    own = output.with_name("smollm2.jinja")
    own.write_text(tokenizer.chat_template)
    published = sorted(checkpoints.glob("*/*.jinja"))
    assert published, f"{checkpoints} holds no templates"

    rng = random.Random(0)
    cases = [conversation(rng) for _ in range(200)]
    templates = []
    for file in [own, *published]:
        source = file.read_text()
        numbers = [at for at, case in enumerate(cases) if applies(source, case)]
        prompts = [(at, render(tokenizer, as_published, source, cases[at])) for at in numbers]
        refused = sum(prompt is None for _, prompt in prompts)
        print(f"{file.parent.name}/{file.name}: {len(prompts)} conversations, {refused} refused")
        templates.append({"file": str(file), "prompts": prompts})
    output.write_text(json.dumps({"tokenizer": folder, "conversations": cases, "templates": templates}))


if __name__ == "__main__":
    main()
