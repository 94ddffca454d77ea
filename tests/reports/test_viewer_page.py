"""The viewer in headless Chromium. Screenshots go to `.cache/screenshots`."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rl_core.algorithm.masking import mask_batch
from rl_core.analysis.audit.finding import Audit, Example, Finding, store_audit
from rl_core.samples.images import PlacedImage
from rl_core.samples.sample import Turn
from rl_core.system.images import image_cache
from tests.builders import HOSTILE, recipe, sample, with_samples
from tests.reports.viewing import encoder, saying, viewing
from tests.running import ROOT, rows

pytestmark = pytest.mark.browser

SCREENSHOTS = ROOT / ".cache" / "screenshots"
WINDOWS = {"wide": {"width": 1440, "height": 860}, "narrow": {"width": 390, "height": 800}}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture
def page(browser):
    """A page on which no script may fail."""
    page = browser.new_page(viewport=WINDOWS["wide"])
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def shows(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector).first).to_contain_text(text)


def fits(page):
    panes = "[document.documentElement, ...document.querySelectorAll('#list, #reader')]"
    return page.evaluate(f"{panes}.every(pane => pane.scrollWidth <= pane.clientWidth)")


@pytest.mark.parametrize("window", WINDOWS)
def test_a_masked_sample_is_found_by_its_gate_and_read(gated_run, page, window):
    flagged = [row for row in rows(gated_run) if row["env_flag_fired"]]
    wanted = min(flagged, key=lambda row: (row["step"], -row["row"]))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size(WINDOWS[window])
    with viewing(gated_run, mlflow="http://127.0.0.1:5000/#/run") as url:
        page.goto(url)
        page.get_by_label("Show").select_option(label="env_flag fired")
        page.locator("#pages").get_by_text(f"{len(flagged)} samples", exact=True).wait_for()
        page.screenshot(path=SCREENSHOTS / f"viewer-list-{window}.png")
        page.locator("#list a").last.click()
        shows(page, "#reader h2", f"Sample {wanted['id']} step {wanted['step']}")
        page.screenshot(path=SCREENSHOTS / f"viewer-sample-{window}.png")
        assert page.locator("#reader .badge").first.inner_text() == "masked by env_flag"
        assert page.inner_text("#reader .input") == wanted["prompt"]
        assert page.inner_text("#reader .reply").startswith(wanted["completion"])
        assert "masked it" in page.locator("tr", has_text="env_flag").inner_text()
        assert page.is_visible("#reader") and page.is_visible("#list") == (window == "wide") and fits(page)
        assert page.get_by_text("Curves in MLflow").get_attribute("href") == "http://127.0.0.1:5000/#/run"
    assert "token" not in page.url and all(request.startswith(url.partition("?")[0]) for request in requests)


def test_markup_stays_text_in_every_view(gated_run, tmp_path, page):
    tag = "<img src=x onerror='window.hit=1'>"
    text = f"{HOSTILE}{tag}\u202e" + "w" * 300
    names = {"id": tag, "prompt_id": tag, "reference": text, "reward_parts": {text: 1}, "reward_info": {text: text}}
    run = with_samples(gated_run, tmp_path, [saying(gated_run, text, prompt=text, failure=text, **names)])
    hostile = Example(text, 1, text, text, text, text, None, text)
    store_audit(run, Audit(text, 1, 1, [Finding("wasted", text, text, text, text, 1, None, {}, [hostile])], [text]))
    shown = text.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    with viewing(run) as url:
        page.goto(url)
        for key, marker in (("s", "table"), ("g", ".card"), ("p", ".step"), ("f", ".finding")):
            page.locator("#list a").wait_for()
            page.keyboard.press(key)
            page.locator(f"#reader {marker}").wait_for()
            assert page.inner_text("#reader .reply") == shown and fits(page)
            assert page.locator("body script, body img").count() == 0 and page.evaluate("window.hit") is None


def test_the_keyboard_searches_moves_across_pages_and_changes_the_view(gated_run, tmp_path, page):
    replies = [
        saying(gated_run, f"Reply {n}.", id=f"s{n}", reward=n % 2, group=f"g{n // 4}", gap=0.1) for n in range(60)
    ]
    with viewing(with_samples(gated_run, tmp_path, replies)) as url:
        page.goto(f"{url}#at=1&sample=s49")
        shows(page, "#reader h2", "Sample s49")
        assert page.locator("#reader .reply .positive").count() == len("Reply 49.")
        for key, expected in (("j", "Sample s50"), ("k", "Sample s49"), ("k", "Sample s48"), ("g", "A group of 4")):
            page.keyboard.press(key)
            shows(page, "#reader h2", expected)
        assert page.locator(".card .reply").all_inner_texts() == [f"Reply {n}." for n in range(48, 52)]
        assert page.locator(".card .negative").count() == 2 * len("Reply 48.")
        page.keyboard.press("c")
        shows(page, ".legend", "higher in the trainer")
        assert page.locator(".card .positive").count() == 4 * len("Reply 48.")
        page.keyboard.press("/")
        page.keyboard.insert_text("y 7.")
        page.keyboard.press("Enter")
        shows(page, '.card[aria-current="true"]', "s7")
        assert page.locator("#list a").count() == 1 and page.evaluate("CSS.highlights.get('found').size") == 2


def test_an_agents_turns_and_images_are_shown(gated_run, tmp_path, page):
    picture = io.BytesIO()
    Image.linear_gradient("L").resize((120, 80)).save(picture, "PNG")
    texts = ["Open the page.", "look()", "The screen: ####.", "It is grey."]
    starts = np.cumsum([0, *map(len, texts)]).tolist()
    ids = np.array(encoder(gated_run)("".join(texts)))
    turns = Turn(starts[1], starts[2]), Turn(starts[3], starts[4], "length")
    logprobs = np.zeros(len(texts[1] + texts[3]), np.float32)
    image = PlacedImage(image_cache().add(picture.getvalue()), starts[3] - 5, starts[3] - 1)
    agent = sample(token_ids=ids, turns=turns, generation_logprobs=logprobs, policy_logprobs=logprobs, images=(image,))
    with viewing(with_samples(gated_run, tmp_path, [replace(agent, prompt=texts[0], completion="")])) as url:
        page.goto(url)
        page.locator("#reader img[src]").evaluate("image => image.decode()")
        page.screenshot(path=SCREENSHOTS / "viewer-agent.png")
        assert page.locator("#reader img").evaluate("image => image.naturalWidth") == 120
        assert page.locator("h3").all_inner_texts() == ["Prompt", "Turn 1", "Input to turn 2", "Turn 2, cut off"]
        assert page.locator("#reader pre").all_text_contents() == [text.replace("#", "") for text in texts]


def test_it_follows_a_run_and_a_link_needs_the_token_once(gated_run, tmp_path, page):
    run = with_samples(gated_run, tmp_path, [saying(gated_run, "Early", id="early")])
    with viewing(run) as url:
        link = f"{url.partition('?')[0]}#run={run.manifest.run_id}&at=1&sample=early"
        page.goto(link)
        shows(page, "#status", "with its token")
        page.goto(url)
        shows(page, "#list", "Early")
        page.goto("about:blank")
        page.goto(link)
        shows(page, "#reader h2", "Sample early")
        run.ledger.write(2, mask_batch([saying(gated_run, "Late", id="late")], recipe()))
        shows(page, "#list a", "Late")
        shows(page, "#status", "step 2")
        shows(page, "#reader h2", "Sample early")
        page.goto(link.replace("run=", "run=other-"))
        shows(page, "#reader", "This is another run")
