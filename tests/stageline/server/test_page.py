"""The web page, in headless Chromium."""

import re

from tests.support.browser import chromium
from tests.support.chat_formats import puppet
from tests.support.checks import wait_until
from tests.support.serving import KEY, serving

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; é'


def test_the_page_unlocks_chats_in_plain_text_and_draws_the_pipeline(model, tmp_path):
    with (
        chromium(tmp_path) as browser,
        puppet(model, stages=2, runtime="inline", layers=(2, 5)) as llm,
        serving(llm, name=MARKUP) as server,
    ):

        def texts(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
            return browser.execute_script(script, selector)

        assert not re.search(r"(https?:)?//\w", server.call("/").text)
        browser.get(server.url)
        wait_until(lambda: texts("#state") == ["locked"])
        browser.find_element("id", "key").send_keys(f"{KEY}\n")
        wait_until(lambda: texts("#state") == ["ready"])

        llm.say(f"<think><b>Hm.</b></think>{MARKUP}")
        browser.find_element("id", "prompt").send_keys("<i>Hello</i>\n")
        wait_until(lambda: "tokens in" in "".join(texts(".assistant small")))
        shown = texts("#model, .message.user, .reasoning, .content")
        assert shown == [MARKUP, "<i>Hello</i>", "<b>Hm.</b>", MARKUP]
        assert (
            not texts("img, .message i, .message b, main script") and browser.title == "Stageline"
        )

        wait_until(lambda: browser.execute_script("return timeline.bars.length") == 2 * 24)
        first, second = texts(".stage")
        assert (
            "layers 0–1" in first
            and "layers 2–6" in second
            and llm.status().stages[0].node in first
        )
        assert len(texts(".stage.slowest")) == 1
        steps = [{"sent_s": s, "timings": [[s, s + 1], [s + 1, s + 4]]} for s in (0, 9)]
        bubbles = browser.execute_script("return bubblesOf(arguments[0], 0)", steps)
        assert bubbles == [[1, 4], [10, 13]]  # and none while there was no work
        assert [e for e in browser.get_log("browser") if "401" not in e["message"]] == []
