"""Checks /dashboard in headless Chromium, against SmolLM2.

Usage: python tests/dashboard.py PATH_TO_TENSORFOLD [SCREENSHOT.png]    # needs playwright, and chromium on PATH
"""

import json
import re
import shutil
import subprocess
import sys
import unittest

from playwright.sync_api import Route, expect, sync_playwright

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "a-test-key"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
SENTENCE = "The ferry leaves the north pier at seven, calls at both islands, and returns before dark."
expect.set_options(timeout=120_000)


class Dashboard(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        command = [sys.argv[1], "serve", REPO, "--port", "0", "--context", "1024", "--snapshot-dir", "none"]
        command += ["--api-key", KEY, "--name", f"SmolLM2 {MARKUP}" if len(sys.argv) < 3 else "SmolLM2-135M-Instruct"]
        server = cls.enterClassContext(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        cls.addClassCleanup(server.terminate)
        cls.name = command[-1]
        cls.url = next(line.split()[1] for line in server.stdout if line.startswith("dashboard "))
        chromium = cls.enterClassContext(sync_playwright()).chromium
        cls.browser = cls.enterClassContext(chromium.launch(executable_path=shutil.which("chromium")))

    def setUp(self):
        self.page = self.enterContext(self.browser.new_page(viewport={"width": 1200, "height": 820}))
        self.requests, self.faults = [], []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", self.faults.append)
        self.page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))
        self.page.goto(self.url)

    def tearDown(self):
        self.assertEqual(self.faults, [])
        own = self.url.removesuffix("dashboard")
        self.assertEqual([it.url for it in self.requests if not it.url.startswith(own) or KEY in it.url], [])

    def unlock(self, key=KEY):
        self.page.fill("#key", key)
        self.page.press("#key", "Enter")

    def ask(self, question, limit):
        self.page.fill("#temperature", "0")
        self.page.fill("#limit", str(limit))
        self.page.fill("#question", question)
        self.page.press("#question", "Enter")

    def test_nothing_shows_without_the_key(self):
        for wrong in ("guess", "ключ"):
            self.unlock(wrong)
            expect(self.page.locator("#refused")).to_contain_text("does not know that key")
        self.assertNotIn("SmolLM2", self.page.content())
        self.unlock()
        expect(self.page.locator("#model")).to_have_text(self.name)
        self.page.reload()
        expect(self.page.locator("#state")).to_have_text("running")

    def test_drafts_are_coloured_and_a_replay_has_the_same_hash(self):
        self.unlock()
        self.ask(f"Repeat this sentence three times: {SENTENCE}", 60)
        self.page.click(".replay")
        expect(self.page.locator(".same")).to_contain_text("the same tokens")
        receipts = self.page.locator(".receipt").all_text_contents()
        drafted, plain = (re.match(r"(\w{12}) · (\d+) tokens in (\d+) rounds", it).groups() for it in receipts)
        self.assertEqual(plain, (drafted[0], drafted[1], drafted[1]))
        self.assertLess(int(drafted[2]), int(drafted[1]))
        coloured = "".join(self.page.locator(".answer mark").all_text_contents())
        self.assertTrue(0 < len(coloured) < len(self.page.text_content(".answer")))

        self.ask("What is the capital of France?", 30)
        expect(self.page.locator(".replay")).to_be_visible()
        sent = [it.post_data_json for it in self.requests if it.method == "POST"]
        self.assertEqual([message["role"] for message in sent[-1]["messages"]], ["user", "assistant", "user"])
        for gauge in ("#acceptance", "#cached", "#peak"):
            expect(self.page.locator(gauge)).to_contain_text(re.compile("[1-9]"))
        expect(self.page.locator("#cache-bytes")).to_have_text(re.compile(r"Kept prefixes: [1-9][\d.]* MB"))
        expect(self.page.locator("#waiting")).to_contain_text(re.compile("0 waiting, [1-9]"))
        self.assertNotRegex(self.page.text_content("main"), "NaN|undefined")
        if len(sys.argv) > 2:
            self.page.screenshot(path=sys.argv[2], full_page=True)

    def test_markup_stays_text_and_a_different_hash_is_called_so(self):
        def answer(route: Route):
            delta = {"content": MARKUP, "reasoning_content": MARKUP}
            chunks = [{"choices": [{"delta": delta, "drafted": drafted}]} for drafted in (True, False)]
            report = {"token_sha": str(route.request.post_data_json.get("draft")), "rounds": 1, "tokens_per_second": 1}
            chunks.append({"choices": [], "tensorfold": report, "usage": {"completion_tokens": 2}})
            route.fulfill(body="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

        self.page.route("**/chat/completions", answer)
        self.unlock()
        self.ask(MARKUP, 2)
        self.page.click(".replay")
        expect(self.page.locator(".receipt.error")).to_contain_text("OTHER TOKENS")
        self.assertEqual(self.page.locator("#turns > p").all_text_contents()[:3], [MARKUP, 2 * MARKUP, 2 * MARKUP])
        self.assertEqual((self.page.locator("img").count(), self.page.title()), (0, "TensorFold"))

    def test_a_refused_question_comes_back_with_the_reason(self):
        self.unlock()
        self.ask("long " * 2000, 5)
        expect(self.page.locator(".receipt.error")).to_contain_text("maximum context length")
        expect(self.page.locator("#question")).to_have_value("long " * 2000)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
