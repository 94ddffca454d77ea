"""The pages that people look at, in headless Chromium. Screenshots go to `.cache/screenshots`."""

import io
import shutil
import time
from contextlib import closing

import pytest
from PIL import Image

from deployments.stack import start_mlflow
from rl_core.cluster.children import ProcessMonitor, answers, free_port
from rl_core.reports.viewer import viewer_link
from rl_core.samples.images import PlacedImage
from rl_core.store.journal import Entry
from rl_core.system.images import image_cache
from tasks.tracking.mlflow_client import TRAINING_VIEW, connect, experiment_id
from tasks.tracking.traces import Traces
from tests.builders import HOSTILE, with_samples
from tests.reports.viewing import saying
from tests.running import ROOT, write_rows

pytestmark = pytest.mark.browser

SCREENSHOTS = ROOT / ".cache" / "screenshots"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])) as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 1100})
            page.set_default_timeout(60_000)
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


@pytest.fixture(scope="module")
def mlflow_address(home):
    port = free_port()
    with closing(ProcessMonitor()) as monitor:
        monitor.add(start_mlflow(port))
        monitor.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 200, "MLflow")
        yield f"127.0.0.1:{port}"


def compared_values(page, metric):
    """Scrolls down to a metric and reads its row. Names and values are two grids, which render only what is in view."""
    names, values = page.get_by_role("grid").all()
    name = names.get_by_text(metric, exact=True)
    while not name.count():
        assert values.evaluate("grid => grid.scrollTop < (grid.scrollTop += 200, grid.scrollTop)"), f"No {metric}."
        page.wait_for_timeout(200)
    top = name.evaluate("link => link.parentElement.style.top")
    return [float(text) for text in values.locator(f'[style*="top: {top}"]').all_inner_texts()]


def test_mlflows_pages_show_two_runs_reward_masking_and_the_gate_that_differs(train, cli, page, mlflow_address):
    names = {on: f"logger.mlflow.run_name=smoke overlong_filtering={on}" for on in ("false", "true")}
    runs = [train(f"grpo.overlong_filtering={on}", "grpo.max_num_steps=8", name) for on, name in names.items()]
    links = cli("compare", *(run.path for run in runs), "--json").json
    page.goto(links["mlflow_curves"].replace("127.0.0.1:5000", mlflow_address))
    page.get_by_role("button", name="Close", exact=True).click()  # This is the panel of MLflow's assistant.
    page.locator(".scatterlayer .trace").nth(3).wait_for(state="attached")
    page.screenshot(path=SCREENSHOTS / "mlflow-curves.png")
    assert all(metric in page.inner_text("body") for metric in ("train/reward", "train/masked_fraction"))

    page.goto(links["mlflow_comparison"].replace("127.0.0.1:5000", mlflow_address))
    parameters = page.locator("table").filter(has_text="grpo.overlong_filtering")
    parameters.wait_for()
    page.locator(".axis-title", has_text="train/reward").wait_for(state="attached")
    for switch in page.get_by_role("switch").all():
        switch.set_checked(True, force=True)
    page.wait_for_function("!document.body.innerText.includes('policy.model_name')")
    parameters.scroll_into_view_if_needed()
    page.screenshot(path=SCREENSHOTS / "mlflow.png")
    assert parameters.inner_text().split() == ["grpo.overlong_filtering", "false", "true"]
    for metric in ("train/gates/overlong/masked", "train/masked_fraction"):
        last_values = [run.journal.series()[metric][8] for run in runs]
        assert last_values[0] == 0 < last_values[1]
        assert compared_values(page, metric) == pytest.approx(last_values, abs=1e-3)


def test_a_masked_samples_trace_is_found_by_its_gate_and_its_text_stays_text(train, page, mlflow_address, tmp_path):
    question = "Repeat <img src=x onerror='window.hit=1'> ``` 2*3*4 ![picture](x)"
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"{question} {n}", "answer": str(n)} for n in range(8)])
    run = train(f"data.train={data}", "grpo.overlong_filtering=true", "logger.mlflow.experiment_name=traced")
    experiment = f"http://{mlflow_address}/#/experiments/{run.mlflow.experiment_id}"
    page.goto(f"{experiment}?{TRAINING_VIEW}")
    page.get_by_text(run.manifest.run_name).wait_for()
    page.get_by_text(run.manifest.datasets[0].content_hash[:8]).wait_for()
    page.get_by_role("button", name="Close", exact=True).click()

    page.goto(f"{experiment}/traces?tag=gate.overlong%3Dmasked")
    page.get_by_text("Repeat <img").first.click()
    page.get_by_text("masked by overlong", exact=True).wait_for()
    page.screenshot(path=SCREENSHOTS / "mlflow-trace.png")
    assert page.evaluate("window.hit") is None and page.locator("img[src=x]").count() == 0
    assert question in page.locator("pre", has_text="Repeat").first.inner_text()


def test_a_trace_shows_its_image_and_links_to_the_viewer(gated_run, page, mlflow_address, tmp_path):
    picture = io.BytesIO()
    Image.effect_mandelbrot((768, 512), (-2, -1, 1, 1), 50).save(picture, "PNG")
    image = PlacedImage(image_cache().add(picture.getvalue()), start=5, end=9)
    run = with_samples(gated_run, tmp_path, [saying(gated_run, "A set", prompt="Name ####.", images=(image,))])
    client = connect(gated_run.mlflow.tracking_uri)
    experiment = experiment_id(client, "pictures")
    names = {"experiment_id": experiment, "run_id": client.create_run(experiment).info.run_id}
    link = gated_run.mlflow.model_copy(update=names)
    Traces(run, link.tracking_uri).send(link, Entry(1, time.time(), {}))

    page.goto(f"http://{mlflow_address}/#/experiments/{experiment}/traces")
    page.get_by_text(f"Name <image {image.hash}>.").first.click()
    shown = page.locator("img[src^='blob:']").first
    shown.evaluate("image => image.decode()")
    page.screenshot(path=SCREENSHOTS / "mlflow-image.png")
    assert shown.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [768, 512]
    address = page.get_by_role("link", name="Read it in winnow view").get_attribute("href")
    assert address == viewer_link(run.manifest.run_id, 1, "a-0.0")
