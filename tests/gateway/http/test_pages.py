"""The playground and the API reference, in Chromium, on a real server with a key and a prefix."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.caller import record
from tests.conftest import SMOL
from tests.gateway.prepare.images.parts import FIRST, SECOND, seeing
from tests.gateway.puppet import served
from tests.gateway.rig import CHAT, HELLO, Rig
from tests.processes import wait_until
from tests.servers import serve

CHROMIUM = shutil.which("chromium")
KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)>"
ENFORCED = "enforces the whole schema"
API_WORDS = re.compile(r"structured_outputs|max_tokens|stop_repetition|[Ff]etch|source|greedy|/v1")
PHONE = {"has_touch": True, "is_mobile": True}
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const broken = [], range = new Range();
  for (let node; (node = walker.nextNode()); ) {
    for (const word of node.parentElement.closest("table") ? node.data.matchAll(/\\w+/g) : []) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
    pytest.mark.xdist_group("pages"),
    pytest.mark.slow,
]


@pytest.fixture(scope="module")
def root():
    with serve(SMOL, "--api-key", KEY, "--root-path", "/llm", "--cpu-threads", 1) as server:
        yield server.url


class Scripted(Rig):
    """A server whose streams pause after their first text, until `resume` is set."""

    def __init__(self):
        super().__init__(lambda *_: f'"{str(len(self.source.requests)) * 8}"')
        self.resume, self.breaks_off = threading.Event(), False
        self.grammars.explain = self._explain
        self._app, self.app = self.app, self

    async def _explain(self, *_):
        return {"keywords": [], "warnings": []}

    async def __call__(self, scope, receive, send):
        async def pausing(message):
            await send(message)
            if b'"content":"\\"' in message.get("body", b""):
                while not self.resume.is_set():
                    await asyncio.sleep(0.01)
                if self.breaks_off:
                    raise asyncio.CancelledError

        await self._app(scope, receive, pausing)


@pytest.fixture
def scripted():
    server = Scripted()
    with served(server) as url:
        server.root = url.removesuffix("/v1")
        yield server
        server.resume.set()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        # Playwright turns off the back/forward cache, which users have.
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, ignore_default_args=["--disable-back-forward-cache"]
        )


@pytest.fixture
def page(browser, request):
    options = getattr(request, "param", {})
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as tabs:
        page, faults, hosts = tabs.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert not faults
    assert len(hosts) == 1


def unlocked(page, root):
    page.goto(root)
    expect(page.locator("#check")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill(KEY)
    expect(page.locator("#check")).to_contain_text(ENFORCED)


def go(page, where):
    """Goes through the history. Playwright's own calls wait for a load that the cache skips."""
    page.evaluate(f"setTimeout(() => history.{where}())")


def chat_route(page):
    return page.locator("main > details", has_text=f"POST {CHAT}")


def streaming_route(page, root):
    page.goto(f"{root}/docs")
    route = chat_route(page)
    route.locator("summary").click()
    route.get_by_label("Body").fill(json.dumps({"messages": HELLO, "stream": True}))
    return route


def run(page):
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#outcome")).not_to_be_empty()


def test_the_example_gives_values_with_confidences_and_marked_quotes(page, root):
    unlocked(page, root)
    run(page)
    reply = json.loads(page.locator("#reply").inner_text())
    assert reply["order_id"] == "KT-20417"
    expect(page.locator("#fields tr")).to_have_count(len(reply))
    expect(page.locator("#fields tr").nth(1)).to_contain_text('/order_id"KT-20417" 100%')
    for member in ("broken", "late", "wrong item"):
        expect(page.locator("#fields tr").last).to_contain_text(re.compile(rf"{member} \d+%"))
    expect(page.locator("mark:has-text('KT') + .owner").first).to_have_text("/order_id")


def test_no_text_is_html_and_a_span_counts_characters(page, root):
    unlocked(page, root)
    quote = {"type": "string", "x-quote": True, "pattern": r"^<img.*>$"}
    schema = record(**{MARKUP: quote, "big": {"const": 2**70 + 1}}) | {"format": MARKUP}
    page.get_by_label("Schema", exact=True).fill(json.dumps(schema))
    page.get_by_label("Text").fill(f"😀😀 see {MARKUP} now")
    expect(page.locator("#check")).to_contain_text(MARKUP)
    run(page)
    expect(page.locator("mark")).to_have_text(MARKUP)
    expect(page.locator(".owner")).to_have_text(f"/{MARKUP}")
    expect(page.locator("#fields")).to_contain_text(str(2**70 + 1))
    assert page.locator("img:not(#preview)").count() == 0


def test_a_bad_schema_is_explained_and_a_cut_reply_is_flagged(page, root):
    unlocked(page, root)
    page.get_by_label("Schema", exact=True).fill("{")
    expect(page.locator("#check .error")).to_contain_text("not valid JSON")
    long = {"type": "string"}
    page.get_by_label("Schema", exact=True).fill(json.dumps(record(a=long, b=long, c=long)))
    page.get_by_label("Budget").fill("14")
    run(page)
    expect(page.locator("#outcome")).to_contain_text("cut off")


@pytest.mark.parametrize(("name", "program"), [("curl", "sh"), ("Python", sys.executable)])
def test_a_copied_request_runs_and_holds_no_key(page, root, name, program):
    unlocked(page, root)
    text = "it's \"$HOME\" `id` \\n ''' $& 😀"
    schema = record(a={"type": "string", "x-quote": True, "const": text})
    page.get_by_label("Schema", exact=True).fill(json.dumps(schema, indent=2))
    page.get_by_label("Text").fill(f"null }}}}\n{text}")
    page.get_by_role("button", name=f"Copy as {name}").click()
    expect(page.locator("#copied")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    env = os.environ | {"OPENAI_API_KEY": KEY}
    out = subprocess.check_output([program, "-c", code], env=env, text=True)
    content = json.loads(out)["choices"][0]["message"]["content"] if name == "curl" else out
    assert json.JSONDecoder().raw_decode(content)[0] == {"a": text}


def test_the_reference_lists_fields_and_tries_a_route_with_the_key(page, root):
    page.goto(root)
    page.get_by_role("link", name="API reference").click()
    route = chat_route(page)
    route.locator("summary").click()
    expect(route.locator("tr").first).to_contain_text("messages[Message]Required. The conversation")
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("401")
    expect(route.locator(".error")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("wrong")
    route.get_by_role("button", name="Send").click()
    expect(route.locator(".error")).to_contain_text("doesn't accept this API key")
    page.get_by_label("API key").fill(KEY)
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("chat.completion")
    for other in page.locator("main > details:not([open]) > summary").element_handles():
        other.click()
    expect(page.locator("main > details:not(:has(h2))")).to_have_count(0)


def test_typed_work_survives_a_reload_and_the_other_page_until_it_is_cleared(page, root):
    unlocked(page, root)
    example = page.locator("#text").input_value()
    typed = {"schema": "{", "instruction": "", "text": f"😀\n {MARKUP}", "max_tokens": "7"}
    for box, value in typed.items():
        page.locator(f"#{box}").fill(value)
    page.get_by_label("End loops").check()

    def is_kept():
        for box, value in (typed | {"key": KEY}).items():
            expect(page.locator(f"#{box}")).to_have_value(value)
        expect(page.get_by_label("End loops")).to_be_checked()
        expect(page.locator("#check")).to_contain_text("The schema is not valid JSON")

    page.reload()
    is_kept()
    page.get_by_role("link", name="API reference").click()
    chat_route(page).locator("summary").click()
    chat_route(page).get_by_label("Body").fill("mine")
    page.reload()
    expect(chat_route(page).get_by_label("Body")).to_have_value("mine")
    go(page, "back")
    is_kept()
    kept = page.evaluate("JSON.stringify(sessionStorage)")
    assert "😀" in kept
    assert KEY not in kept
    assert page.context.storage_state() == {"cookies": [], "origins": []}

    go(page, "forward")
    expect(chat_route(page).get_by_label("Body")).to_have_value("mine")
    expect(page.get_by_label("API key")).to_have_value(KEY)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Clear all").click()
    expect(page.locator("main > details:not([open])", has_text=CHAT)).to_be_visible()
    go(page, "back")
    expect(page.locator("#text")).to_have_value(example)
    expect(page.get_by_label("API key")).to_be_empty()
    assert page.evaluate("JSON.stringify(sessionStorage)") == "{}"


def test_the_key_is_not_handed_to_any_other_page(page, root):
    unlocked(page, root)
    page.goto(f"{root}/health")
    assert page.evaluate("JSON.stringify(sessionStorage)") == "{}"


def test_the_chosen_model_is_kept_and_a_full_storage_is_reported(page, scripted):
    page.goto(scripted.root)
    page.locator("#model").select_option("org/alias")
    page.locator("#text").fill("older")
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    page.locator("#text").fill("newer")
    expect(page.get_by_text("can't keep all that you typed")).to_be_visible()
    page.reload()
    expect(page.locator("#model")).to_have_value("org/alias")
    expect(page.locator("#text")).not_to_have_value("older")


def test_nothing_is_said_about_a_schema_that_has_left_the_box(page, root):
    unlocked(page, root)
    page.get_by_role("button", name="Copy as curl").click()
    held = []
    page.route("**/v1/grammars", lambda route: held.append(route))
    for count, schema in enumerate(["true", "{"], 1):
        page.locator("#schema").fill(schema)
        assert page.locator("#check").inner_text() == "Checking the schema…"
        while len(held) < count:
            page.wait_for_timeout(50)
    expect(page.locator("#snippet")).to_be_hidden()
    held[1].continue_()
    expect(page.locator("#check")).to_contain_text("not valid JSON")
    held[0].fulfill(json={"keywords": [], "warnings": []})
    run(page)
    expect(page.locator("#check")).not_to_contain_text(ENFORCED)
    expect(page.locator("#outcome")).to_contain_text("not valid JSON")
    page.locator("#schema").fill("true")
    expect(page.locator("#outcome")).to_be_empty()
    expect(page.locator("#stale")).to_be_visible()


def test_an_error_names_the_pages_own_box(page, root):
    unlocked(page, root)
    for box, value, words in [
        ("key", "", "needs an API key"),
        ("key", "wrong", "doesn't accept this API key"),
        ("key", "“ключ”", "doesn't accept this API key"),
        ("text", " \n", "The text is empty."),
        ("text", "hello", "The text has nothing that /order_id, /refund_amount could quote"),
        ("text", "1 " * 5000, r"too long for this model\. .* takes \d+ of the model's 8192 tokens"),
        ("schema", "", "The schema is empty."),
        ("schema", "{", "The schema is not valid JSON: .* line 1 column 2.$"),
        ("schema", '{"const": 1e999}', "The schema holds a number that is too large."),
        ("max_tokens", "0", "The budget must be a whole number"),
        ("max_tokens", "1.5", "The budget must be a whole number"),
        ("max_tokens", "9000", r"Lower the budget to 8\d{3}, or shorten the text"),
    ]:
        before = page.locator(f"#{box}").input_value()
        page.locator(f"#{box}").fill(value)
        run(page)
        message = page.locator("#outcome .error").inner_text()
        assert re.search(words, message)
        assert not API_WORDS.search(message)
        expect(page.locator("[aria-invalid]")).to_have_id(box)
        page.locator(f"#{box}").fill(before)
    page.locator("#schema").fill('{"type": "string"}')
    expect(page.locator("#check")).to_contain_text("until the budget runs out")


def test_a_server_that_is_away_or_breaks_off_is_explained(page, scripted):
    page.route("**/v1/**", lambda route: route.abort())
    page.goto(scripted.root)
    expect(page.locator("#check")).to_contain_text("can't be reached")
    run(page)
    expect(page.locator("#outcome")).to_contain_text("can't be reached")
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    run(page)
    expect(page.locator("#outcome")).to_contain_text("a proxy in front of it, failed with status")
    page.unroute("**/v1/**")

    def breaks_off(button, reply, outcome):
        scripted.breaks_off = True
        scripted.resume.clear()
        button.click()
        expect(reply).to_contain_text('"')
        scripted.resume.set()
        expect(outcome).to_contain_text("The connection broke before the reply ended")
        expect(reply).to_contain_text('"')

    page.get_by_label("Budget").fill("20")
    page.get_by_label("Text").fill("Hello")
    breaks_off(*map(page.locator, ("#run", "#reply", "#outcome")))
    expect(page.locator("#check")).to_contain_text(ENFORCED)
    route = streaming_route(page, scripted.root)
    breaks_off(*map(route.locator, ("button", "pre", ".error")))
    page.route("**/openapi.json", lambda route: route.abort())
    page.reload()
    expect(page.locator("main")).to_contain_text("The list of routes didn't load")


def test_a_reply_that_fails_the_final_check_gets_advice_that_the_page_can_follow(page, scripted):
    scripted.resume.set()
    page.goto(scripted.root)
    page.get_by_label("Schema", exact=True).fill('{"type": "integer"}')
    page.get_by_label("Budget").fill("20")
    page.get_by_label("Text").fill("Hello")
    run(page)
    expect(page.locator("#outcome")).to_have_text(
        re.compile(r"^The reply didn't satisfy .*\. Loosen the schema, [^:]*$")
    )


def test_a_double_click_runs_once_and_only_stop_stops(page, scripted):
    page.goto(scripted.root)
    page.get_by_label("Schema", exact=True).fill('{"type": "string"}')
    page.get_by_label("Budget").fill("20")
    page.get_by_label("Text").fill("Hello")
    page.get_by_role("button", name="Run").dblclick()
    expect(page.locator("#reply")).to_have_text('"')
    page.keyboard.press("Enter")
    scripted.resume.set()
    expect(page.locator("#outcome")).to_contain_text("Done")
    # A reply can end between the two clicks.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator("#reply")).to_have_text('"11111111"')

    scripted.resume.clear()
    page.get_by_label("Text").press("Control+Enter")
    expect(page.locator("#reply")).to_have_text('"')
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.locator("#outcome")).to_have_text("Stopped.")
    assert len(scripted.source.requests) == 2


def test_a_second_send_ends_the_first_stream(page, scripted):
    route = streaming_route(page, scripted.root)
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("chatcmpl-")
    with page.expect_event("requestfailed"):
        route.get_by_role("button", name="Send").click()
    wait_until(lambda: len(scripted.source.requests) == 2)
    scripted.resume.set()
    expect(route.get_by_role("status")).to_have_text("Done.")
    shown = route.locator("pre").inner_text()
    assert set(re.findall(r"chatcmpl-\w+", shown)) == {scripted.source.requests[1].group}
    assert shown.count("[DONE]") == 1


def test_each_mark_shows_its_fields_even_where_quotes_overlap(page, root):
    unlocked(page, root)
    whole, part = ({"type": "string", "x-quote": True, "const": c} for c in ("Ada Okafor", "Ada"))
    page.get_by_label("Schema", exact=True).fill(json.dumps(record(name=whole, first=part)))
    page.get_by_label("Text").fill("\n" * 60 + "I am Ada Okafor.")
    run(page)
    shown = ["Ada", "/name", "/first", " Okafor", "/name"]
    assert page.locator("#marked > *").all_text_contents() == shown
    page.locator("#marked").scroll_into_view_if_needed()
    expect(page.locator(".owner").last).to_be_in_viewport()


@pytest.mark.parametrize(
    "page",
    [PHONE | {"viewport": {"width": width, "height": 640}} for width in (360, 390, 1280)],
    indirect=True,
)
def test_on_any_screen_the_reply_is_in_sight_and_no_word_is_broken(page, root):
    def fits():
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]

    unlocked(page, root)
    schema = record(delivery_address_country={"const": "Liechtenstein, internationally"})
    page.get_by_label("Schema", exact=True).fill(json.dumps(schema))
    page.evaluate("document.getElementById('run').scrollIntoView(false)")
    page.get_by_role("button", name="Run").tap()
    expect(page.locator("#fields")).to_contain_text("Liechtenstein")
    for part in ("#outcome", "#reply", "#stop"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    fits()
    page.get_by_role("link", name="API reference").tap()
    chat_route(page).locator("summary").tap()
    for name in ("StructuredOutputs", "Message", "PastCall", "PastFunctionCall"):
        chat_route(page).locator(f"summary:has(code:text-is('{name}'))").tap()
    expect(chat_route(page)).to_contain_text("arguments")
    fits()


GIVE_FILE = """([kind, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
  const options = { clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  return document.getElementById("text").dispatchEvent(event);
}"""


def test_an_image_is_picked_pasted_or_dropped_and_a_copied_request_reads_it(page, tmp_path):
    rig = seeing(say='"seen"')
    rig.grammars.explain = Scripted()._explain

    def run(outcome="Done in"):
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#outcome")).to_contain_text(outcome)
        assert not API_WORDS.search(page.locator("#outcome").inner_text())
        return [each.data for each in rig.source.requests[-1].images]

    with served(rig) as url:
        page.goto(url.removesuffix("/v1"))
        page.get_by_label("Schema", exact=True).fill('{"type": "string"}')
        page.get_by_label("Text").fill("")
        (file := tmp_path / "it's.png").write_bytes(FIRST)
        page.get_by_label("Image").set_input_files(file)
        expect(page.locator("#preview")).to_have_js_property("naturalWidth", 50)
        assert run() == [FIRST]
        for name, program in (("curl", "sh"), ("Python", sys.executable)):
            page.get_by_role("button", name=f"Copy as {name}").click()
            code = page.locator("#snippet").inner_text().replace("print(choice.fields)", "")
            assert b"seen" in subprocess.check_output([program, "-c", code], cwd=tmp_path)
            assert [each.data for each in rig.source.requests[-1].images] == [FIRST]
        for kind, data in (("paste", SECOND), ("drop", FIRST)):
            assert not page.evaluate(GIVE_FILE, [kind, list(data)])
            assert run() == [data]
        page.evaluate(GIVE_FILE, ["drop", list(b"%PDF-1.7")])
        run("The image can't be read: it is PDF")
        expect(page.get_by_label("Image")).to_have_attribute("aria-invalid", "true")
        page.get_by_role("button", name="Remove the image").click()
        expect(page.locator("#picture")).to_be_hidden()
        page.get_by_label("Text").fill("Words")
        assert run() == []
