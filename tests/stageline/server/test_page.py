"""The web page, in headless Chromium."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import threading
import time
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains

from stageline import Coordinator
from stages.checkpoints.config.generation import SAMPLER_FIELDS
from tests.support.browser import Page, chromium
from tests.support.chat_formats import puppet
from tests.support.checks import STAGELINE, greedy, wait_until
from tests.support.serving import KEY, serving
from tests.support.stand_ins import slow, start_with

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; é'
# The page samples with no seed, and a random model may end its reply at once.
IGNORE_EOS = """
const send = fetch, changed = (body) => JSON.stringify({ ...JSON.parse(body), ignore_eos: true });
fetch = (path, options) => send(path, { ...options, body: options.body && changed(options.body) });
"""
NOTE_CANVAS_TEXT = """
const fillText = CanvasRenderingContext2D.prototype.fillText, written = [];
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  const { actualBoundingBoxLeft: left, actualBoundingBoxRight: right } = this.measureText(text);
  written.push({ text, left: x - left, right: x + right, y });
};
drawTimeline();
CanvasRenderingContext2D.prototype.fillText = fillText;
return written;
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.execute_script("sessionStorage.clear()")
    browser.get("about:blank")
    assert [e for e in browser.get_log("browser") if e["source"] != "network"] == []


@pytest.fixture(scope="module")
def llm(model):
    with puppet(model, stages=2, runtime="inline", layers=(2, 5), context=200) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm, api_keys=(), name="HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        yield server


@contextlib.contextmanager
def serve_command(model, port=0):
    command = [*STAGELINE, "serve", model, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "ready" in line)
            process.url, process.port = re.search(r"http://127\.0\.0\.1:(\d+)", line).group(0, 1)
            yield process
        finally:
            process.kill()


def test_the_page_unlocks_chats_in_plain_text_and_draws_the_pipeline(page, llm):
    with serving(llm, name=MARKUP) as server:
        assert not re.search(r"(https?:)?//\w", server.call("/").text)
        page.open(server.url, state="locked")
        assert "needs its API key" in page.in_view("#notice")
        page.type("#key", "wrong\n")
        page.wait_for("#notice", "refused that API key")
        page.type("#key", f"{KEY}\n")
        page.wait_for("#state", "ready")
        assert not page.in_view("#notice")

        llm.say(f"<think><b>Hm.</b></think>{MARKUP}")
        page.type("#prompt", "<i>Hello</i>\n")
        page.wait_for(".done small", "tokens in")
        shown = page.texts("#model, .message.user, .reasoning, .content")
        assert shown == [MARKUP, "<i>Hello</i>", "<b>Hm.</b>", MARKUP]
        assert not page.texts("img, .message i, .message b, main script")
        assert page.run("return document.title") == "Stageline"

        wait_until(lambda: page.run("return timeline.bars.length") == 2 * 24)
        first, second = page.texts(".stage")
        assert "layers 0–1" in first and "layers 2–6" in second
        assert llm.status().stages[0].node in first and len(page.texts(".stage.slowest")) == 1
        assert page.texts("#tiers dt") == ["pool", "memory", "disk", "network"]
        assert "0 B held" in page.texts("#tiers dd")[2]
        assert page.run("return size(3 * 2 ** 29)") == "1.5 GiB"
        steps = [{"sent_s": s, "timings": [[s, s + 1], [s + 1, s + 4]]} for s in (0, 9)]
        bubbles = page.run("return bubblesOf(arguments[0], 0)", steps)
        assert bubbles == [[1, 4], [10, 13]]  # and none while there was no work


@pytest.mark.parametrize(("own", "sent"), [({}, {"temperature": 0.6}), ({"top_k": 20}, {})])
def test_the_page_leaves_a_models_own_sampling_in_force(page, server, monkeypatch, own, sent):
    llm, given = server.llm, []
    status, start = llm.status, llm.astream_choices
    monkeypatch.setattr(llm, "status", lambda: replace(status(), sampling=own))
    monkeypatch.setattr(llm, "astream_choices", lambda *a: given.extend(a[1]) or start(*a))
    page.open(server.url)
    llm.say("Hi.")
    page.type("#prompt", "Hello\n")
    page.wait_for(".done small", "tokens in")
    assert given[0].model_dump(include={*SAMPLER_FIELDS}, exclude_unset=True) == sent


def test_a_frozen_or_absent_server_is_named_and_the_question_is_kept(page, model):
    with serve_command(model) as process:
        page.open(process.url)
        page.run(IGNORE_EOS)
        process.send_signal(signal.SIGSTOP)
        page.type("#prompt", "Hello\n")
        page.wait_for("#notice", "not answering", timeout_s=10)
        assert "figures are old" in page.in_view("#age")
        assert float(page.find("#figures").value_of_css_property("opacity")) < 0.5
        process.send_signal(signal.SIGCONT)
        page.wait_for("#state", "ready")
        assert not page.in_view("#notice") and not page.in_view("#age")
        wait_until(lambda: page.texts(".content") != [""])
        page.find("#clear").click()
    page.wait_for("#notice", "cannot be reached")
    assert "figures are old" in page.in_view("#age")
    page.type("#prompt", "Anyone there?\n")
    page.wait_for(".failed small", "cannot be reached")
    assert page.draft() == "Anyone there?"
    with serve_command(model, process.port):
        page.find(".again").click()
        wait_until(lambda: page.texts(".content") != [""])
        assert page.texts(".message.user") == ["Anyone there?"] and page.draft() == ""


def test_a_reply_that_loses_its_server_says_so_and_spares_the_next_draft(page, model):
    with start_with(slow(lambda index, step: 0.05), model) as llm:
        with serving(llm, api_keys=()) as server:
            page.open(server.url)
            page.run(IGNORE_EOS)
            page.type("#prompt", "Hello\nAnd then\n")
            wait_until(lambda: page.texts(".content") != [""])
        page.wait_for(".failed small", "before the reply ended")
    assert page.in_view(".again") and page.texts(".content") != [""]
    assert page.texts(".message.user") == ["Hello"] and page.draft() == "And then"


def test_a_dead_stage_is_marked_and_its_event_is_in_view(page, model, shared_ray):
    with Coordinator(model, stages=2, runtime="ray") as llm, serving(llm, api_keys=()) as server:
        deployment, seen = llm._runner.deployment, threading.Event()
        reload = deployment.reload
        deployment.reload = lambda: (seen.wait(60), reload())  # as a large model takes its time
        page.open(server.url)
        os.kill(llm.status().stages[1].pid, signal.SIGKILL)
        try:
            wait_until(lambda: page.texts(".badge") == ["waiting", "lost"], 60)
            page.wait_for("#notice", "Stage 1")
            assert "lost" in page.in_view(".stage.lost") and "died" in page.in_view("#notice")
            page.open(server.url, (320, 640), state="recovering")
            page.run("scrollTo(0, document.body.scrollHeight)")
            assert "died" in page.in_view("#notice")
        finally:
            seen.set()
        page.wait_for("#notice", "is back after", timeout_s=60)
        wait_until(lambda: page.texts("#state") == ["ready"] and not page.texts(".lost, .waiting"))


def test_a_pipeline_below_its_plan_says_so_and_lists_its_spares(page, llm, monkeypatch):
    with serving(llm, api_keys=()) as server:
        page.open(server.url)
        assert not page.in_view("#notice") and "spares" not in page.in_view("#summary")
        status = replace(llm.status(), is_below_plan=True, spares=("a", "b"), drained=("c",))
        monkeypatch.setattr(llm, "status", lambda: status)
        page.wait_for("#notice", "below its plan")
        page.wait_for("#summary", "spares: a, b · drained: c")


def test_a_second_click_on_send_leaves_the_question_running_and_stop_ends_it(page, model):
    stage = slow(lambda index, step: 0.05)
    with start_with(stage, model) as llm, serving(llm, api_keys=()) as server:
        page.open(server.url)
        page.run(IGNORE_EOS)
        page.type("#prompt", "Hello")
        ActionChains(page.browser).click(page.find("#send")).pause(0.2).click().perform()
        wait_until(lambda: len(page.texts(".content")[0]) > 3)
        assert len(page.texts(".assistant.running")) == llm.status().running == 1
        page.find("#stop").click()
        page.wait_for(".cut small", "Stopped")
        wait_until(lambda: llm.status().running == 0)


def test_the_end_of_the_context_is_named_and_the_question_outlasts_clear(page, llm, server):
    page.open(server.url)
    llm.say("on and " * 200)
    page.type("#prompt", "Hello\n")
    page.wait_for(".cut small", f"the context of {llm.status().context} tokens is full")
    page.type("#prompt", "Go on\n")
    page.wait_for(".failed small", "context")
    page.find("#clear").click()
    llm.say("Gladly.")
    page.find("#send").click()
    page.wait_for(".done .content", "Gladly.")
    assert page.texts(".message.user") == ["Go on"]


def test_a_reload_keeps_the_conversation_and_the_draft(page, llm, server):
    page.open(server.url)
    llm.say("Hi.")
    page.type("#prompt", "Hello\n")
    page.wait_for(".done small", "tokens in")
    page.type("#prompt", "Half a thou")
    page.open(server.url)
    assert page.texts(".message.user, .content") == ["Hello", "Hi."]
    assert page.draft() == "Half a thou"


def test_idle_time_is_folded(page, llm, server):
    page.open(server.url)
    page.find("#pause").click()
    steps = [
        {"sequence": i, "prompt_tokens": 9, "decode_tokens": 0, "sent_s": s}
        | {"timings": [[s, s + 0.05], [s + 0.05, s + 0.1]]}
        for i, s in enumerate([-90.4, -90.3, -0.2, -0.1])
    ]
    page.run("timeline.pipelines[0].steps = arguments[0]", steps)
    labels = [label["text"] for label in page.run(NOTE_CANVAS_TEXT)]
    assert {"0", "90 s idle", "400 ms"} <= {*labels} and labels.count("50% bubbles") == 2
    widths = page.run("return timeline.bars.map((bar) => bar.wide)")
    assert len(widths) == 8 and min(widths) > page.find("#timeline").size["width"] / 12


@pytest.mark.parametrize("width", [320, 600, 1280])
def test_the_chat_is_on_the_first_screen_and_no_labels_overprint(page, llm, server, width):
    llm.say("", end="")
    for _ in range(6):
        llm.generate("ok", greedy(4))
        time.sleep(0.05)
    page.open(server.url, (width, 640))
    assert page.in_view("#send") and page.in_view("#chat h2")
    assert page.find("#model").size["height"] < 50
    assert page.run("return document.documentElement.scrollWidth") <= width
    labels = page.run(NOTE_CANVAS_TEXT)
    assert any("idle" in label["text"] for label in labels)
    for a, b in itertools.combinations(labels, 2):
        assert abs(a["y"] - b["y"]) >= 12 or a["right"] < b["left"] or b["right"] < a["left"]
