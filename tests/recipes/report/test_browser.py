"""The pages in a real browser that has no network."""

import json
import shutil
from pathlib import Path

import pytest

from recipes.report.writing import write_report
from tests.support.classifiers import write_classifier_evaluation
from tests.support.commands import command
from tests.support.folders import logged, write_evaluation, write_run
from tests.support.runs import train_here
from tests.support.tiny import write_rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.processes,
    pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH"),
]

MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><!-- $$x^2$$ @y {{7*7}}'
HOSTILE = f"{MARKUP} \x1b[31m \ud800"
AS_SHOWN = MARKUP + r" \x1b[31m \ud800"
COLOURED_PIXELS = """canvases => canvases.reduce((count, canvas) => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    for (let at = 0; at < pixels.length; at += 4)
        count += pixels[at + 3] > 200 && Math.abs(pixels[at] - pixels[at + 2]) > 50;
    return count;
}, 0)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser):
    """Return a function that opens a folder's report. The test fails if the page logs an error or makes a request."""
    context = browser.new_context(offline=True)
    complaints = []

    def note_message(message):
        if message.type in ("error", "warning"):
            complaints.append(message.text)

    def open_page(folder, width=1280):
        write_report(folder)
        address = Path(folder, "report.html").resolve().as_uri()

        def note_request(request):
            if request.url != address:
                complaints.append(request.url)

        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("console", note_message)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", note_request)
        page.goto(address)
        page.wait_for_function("() => Bokeh.documents[0]?.is_idle")
        return page

    yield open_page
    context.close()
    assert complaints == []


def drawn_charts(page):
    """Return the titles of the charts that have a curve's colour on their canvas."""
    figures = page.locator("#curves figure").all()
    drawn = (one for one in figures if one.locator("canvas").evaluate_all(COLOURED_PIXELS) > 20)
    return [figure.locator("h3").inner_text() for figure in drawn]


@pytest.mark.parametrize("width", [1280, 360])
def test_a_runs_charts_are_drawn_and_its_text_stays_text(opened, width):
    entries = list(logged(300, "dpo"))
    entries[100]["loss"] = None
    entries[200]["grad_norm"] = 500.0
    folder = write_run("run", "dpo", metrics=entries, text=HOSTILE)
    write_evaluation(folder, HOSTILE)

    page = opened(folder, width)

    titles = ["Loss", "Rewards", "Reward accuracy", "Reward margin", "Learning rate", "Gradient norm log scale"]
    assert drawn_charts(page) == titles
    assert page.locator("pre .trained").inner_text() == AS_SHOWN
    assert page.locator(".tuned pre").inner_text() == f"after: {AS_SHOWN}"
    assert page.evaluate("() => window.ran") is None
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_a_verdict_and_a_tasks_figures_fit_a_phone(opened, tiny_model):
    labels = ["billing and payments", "<b>bug</b>", "sales", "something else entirely"]
    rows = [{"text": f"{n} {label}", "label": label} for n in range(8) for label in labels]
    settings = [f"model.name={tiny_model}", f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "train.max_steps=8"]
    for name, seed in (("other", 1), ("run", 2)):
        train_here("sft", *settings, "dataset.eval_rows=12", f"train.seed={seed}", f"output_dir={name}")
    command("evaluate", "run=run", "against=other", "max_new_tokens=3")

    page = opened(Path("run"), 360)

    assert "95% interval" in page.locator(".verdict").inner_text()
    assert page.locator(".confusion tr").first.inner_text().split("\t")[1:] == [*sorted(labels), "no label"]
    assert "train.seed" in page.locator(".settings").inner_text()
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("width", [1280, 360])
def test_accuracy_is_drawn_against_coverage_and_answers_the_pointer(opened, width):
    folder = write_run("run")
    write_classifier_evaluation(folder, [(1 - number / 100, number < 30) for number in range(40)])

    page = opened(folder, width)

    figure = page.locator(".coverage figure")
    assert figure.locator("canvas").evaluate_all(COLOURED_PIXELS) > 20
    figure.hover(position={"x": figure.bounding_box()["width"] - 28, "y": figure.bounding_box()["height"] - 45})
    assert figure.locator("output").inner_text() == "right: 75.0% of the surest 100.0%"
    assert drawn_charts(page) == ["Loss", "Token accuracy", "Learning rate", "Gradient norm"]
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_a_sweeps_curves_are_overlaid_and_answer_the_pointer(opened):
    for name, loss in ((HOSTILE, 1.0), ("other", 2.0)):
        write_run(f"sweep/{loss}", scores={"loss": loss}, swept={"dataset.system_prompt": name})
    Path("sweep/failures.json").write_text(json.dumps({"failures": [{"settings": {"a": "1"}, "error": HOSTILE}]}))

    page = opened(Path("sweep"))

    assert drawn_charts(page) == ["Training loss", "Held-out loss", "Learning rate", "Gradient norm"]
    assert page.locator(".error pre").inner_text() == AS_SHOWN
    chart = page.locator(".chart").first
    shown_steps = "() => Bokeh.documents[0].roots()[1].x_range.span"
    held_out = page.locator("#curves figure").nth(1)
    held_out.hover(position={"x": held_out.bounding_box()["width"] - 40, "y": 190})
    assert held_out.locator("output").inner_text() == f"dataset.system_prompt={AS_SHOWN}: 1 at step 60"
    assert page.evaluate("() => window.ran") is None
    chart.drag_to(chart, source_position={"x": 300, "y": 100}, target_position={"x": 500, "y": 100}, steps=3)
    assert page.evaluate(shown_steps) < 30
    chart.dblclick()
    assert page.evaluate(shown_steps) > 60


@pytest.mark.parametrize("width", [1280, 360])
def test_a_comparison_draws_each_set_over_its_own_steps(opened, width):
    for name, steps, rows in (("a", 20, "short"), ("b", 20, "short"), ("c", 900, "long"), ("d", 900, "long")):
        settings = {"train": {f"setting_{number}": f"{name} {MARKUP}" for number in range(30)}}
        write_run(f"runs/{name}", metrics=logged(steps), rows=rows, settings=settings)

    page = opened(Path("runs"), width)

    assert drawn_charts(page) == ["Training loss", "Held-out loss"] * 2
    assert page.evaluate("() => Bokeh.documents[0].roots().map(plot => plot.x_range.end > 100)") == [0, 0, 1, 1]
    assert page.locator("#differences li").first.inner_text() == f"a {MARKUP}A1"
    assert page.evaluate("() => window.ran") is None
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
