"""The pages that people look at, in headless Chromium. Screenshots go to `.cache/screenshots`."""

import shutil
from contextlib import closing

import pytest

from deployments.stack import start_mlflow
from rl_core.cluster.children import ProcessMonitor, answers, free_port
from tests.builders import HOSTILE, with_samples
from tests.running import ROOT

pytestmark = pytest.mark.browser

SCREENSHOTS = ROOT / ".cache" / "screenshots"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])) as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 1100})
            page.set_default_timeout(120_000)
            yield page


def test_the_report_is_self_contained_and_has_its_four_pictures(gated_run, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(gated_run.report.as_uri())
    page.screenshot(path=SCREENSHOTS / "report.png", full_page=True)
    assert requests == [gated_run.report.as_uri()]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 4
    assert "192 samples =" in (text := page.inner_text("body")) and "Latest examples: env_flag" in text


def test_model_output_stays_text_in_the_report(cli, gated_run, tmp_path, page):
    page.goto("file://" + cli("report", with_samples(gated_run, tmp_path, HOSTILE).path, "--json").json["path"])
    assert page.locator("script").count() == 0 and page.evaluate("window.hit") is None
    assert page.inner_text("mark") == HOSTILE.replace("\x1b", "\\x1b")


def test_mlflows_comparison_page_shows_just_the_gate_that_differs(train, cli, page):
    runs, port = [train(f"grpo.overlong_filtering={on}") for on in (False, True)], free_port()
    address = cli("compare", *(run.path for run in runs), "--json").json["mlflow_comparison"]
    with closing(ProcessMonitor()) as monitor:
        monitor.add(start_mlflow(port))
        monitor.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 200, "MLflow")
        page.goto(address.replace(":5000", f":{port}"))
        parameters = page.locator("table").filter(has_text="grpo.overlong_filtering")
        parameters.wait_for()
        for switch in page.get_by_role("switch").all():
            switch.set_checked(True, force=True)
        page.wait_for_function("!document.body.innerText.includes('policy.model_name')")
        parameters.scroll_into_view_if_needed()
        page.screenshot(path=SCREENSHOTS / "mlflow.png")
        assert parameters.inner_text().split() == ["grpo.overlong_filtering", "false", "true"]
        assert "train/gates/overlong/masked" in page.inner_text("body")
