"""A server whose pipeline waits for a node, or has given up."""

import json
import os
import re
import signal
import subprocess

from stageline import Coordinator
from tests.support.checks import STAGELINE
from tests.support.serving import Client, serving

TEXT = "/v1/completions"
ASK = {"prompt": [5], "max_tokens": 1}


def test_new_requests_get_a_503_while_the_pipeline_waits_for_a_node(model):
    with Coordinator(model, runtime="inline") as llm, serving(llm) as server:
        llm._runner.deployment.awaits_node = True
        refusal = server.call(TEXT, ASK | {"stream": True})
        assert (refusal.status, refusal.getheader("Retry-After")) == (503, "5")
        assert "waits for one to join" in refusal.text
        assert server.call("/tokenize", {"prompt": "ok"}).status == 200
        llm._runner.deployment.awaits_node = False
        assert server.call(TEXT, ASK).status == 200


def test_a_server_that_has_given_up_answers_its_requests_and_exits_with_an_error(model):
    flags = ["--port=0", "--runtime=ray", "--stages=1", "--max-recoveries=0", "--log-format=json"]
    command = [*STAGELINE, "serve", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(
                line for line in process.stderr if "ready at" in json.loads(line)["message"]
            )
            client = Client(re.search(r"http://127\.0\.0\.1:\d+", ready)[0])
            pid = client.json("/status")["pipelines"][0]["stages"][0]["pid"]
            os.kill(pid, signal.SIGSTOP)
            try:
                whole = client.send(TEXT, ASK, headers={"X-Request-Id": "held"})
                stream = client.send(TEXT, ASK | {"stream": True}).getresponse()
            finally:
                os.kill(pid, signal.SIGKILL)
            assert whole.getresponse().status == 503 and b"Recovery is off" in stream.read()
            assert process.wait(60) == 1
            records = [json.loads(line) for line in process.stderr]
        finally:
            process.kill()
    assert [r["status"] for r in records if r.get("request_id") == "held"] == [503]
    assert records[-1]["level"] == "ERROR" and "Recovery is off" in records[-1]["message"]
    assert all(re.fullmatch(r"[-\d]{10}T[:.\d]{12}Z", record["time"]) for record in records)
