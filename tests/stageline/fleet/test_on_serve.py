"""Fleets on a real Ray Serve."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stageline import Coordinator, Settings, build_app
from stageline.fleet.hosting import Log
from stageline.fleet.launch import open_fleet
from tests.support.checks import STAGELINE, bits, members, refused, seeded, wait_until
from tests.support.fleets import outcome
from tests.support.serving import HELLO, KEY, Client, serving

serve = pytest.importorskip("ray.serve")
CHAT = "/v1/chat/completions"
TALK = {"messages": HELLO, "max_tokens": 200, "seed": 1, "ignore_eos": True, "logprobs": True}


@contextlib.contextmanager
def command(log, *arguments):
    words = [*STAGELINE, "serve", *arguments, "--port=0", f"--api-key={KEY}"]
    with log.open("w") as output:
        process = subprocess.Popen(words, stderr=output, start_new_session=True)
    try:
        wait_until(lambda: "ready at" in log.read_text() or process.poll() is not None, 200)
        ready = re.search(r"ready at (\S+)", log.read_text())
        assert ready, log.read_text()
        yield process, Client(ready[1])
    finally:
        for member in members(process):
            member.kill()
        process.wait()


def pids(server):
    return {own["stages"][0]["pid"] for own in server.json("/status")["pipelines"]}


def test_streams_outlive_a_killed_coordinator_which_is_replaced(real_model, tmp_path):
    prompts, log = ["The Nile is", "Once upon a", "def main():", "One, two,"], tmp_path / "log"
    with Coordinator(real_model, device="cpu") as llm:
        expected = [*map(bits, llm.generate_batch(prompts, seeded(96, 5)))]
    with command(log, real_model, "--replicas=2", "--device=cpu") as (process, server):
        doomed, other = pids(server)
        asked = {"model": "any", "prompt": prompts, "max_tokens": 96, "seed": 5, "temperature": 1}
        more = {"ignore_eos": True, "return_token_ids": True}
        got = [([], []) for _ in prompts]
        stream = server.openai.completions.create(**asked, logprobs=0, stream=True, extra_body=more)
        for count, chunk in enumerate(stream):
            if count == 20:
                os.kill(doomed, signal.SIGKILL)
            for choice in chunk.choices:
                got[choice.index][0].extend(choice.token_ids)
                got[choice.index][1].extend(choice.logprobs.token_logprobs)
        assert got == expected and "Replies that move: 2." in log.read_text()
        wait_until(lambda: len(pids(server) - {doomed, other}) == 1, 100)

        family = psutil.Process(process.pid).children(recursive=True)
        sockets = (own for member in family for own in member.net_connections())
        assert all(own.laddr.ip.endswith("127.0.0.1") for own in sockets if own.status == "LISTEN")
        process.terminate()
        assert process.wait(100) == 0 and "Traceback" not in log.read_text()
        wait_until(lambda: not members(process))


def test_an_update_behind_the_proxy_fails_no_request(shared_ray, model, other_model, tmp_path):
    expected = []
    for weights in (model, other_model):
        with Coordinator(weights, device="cpu") as llm, serving(llm) as single:
            expected.append(outcome(single, CHAT, TALK))
    (keys := tmp_path / "keys").write_text(f"first\r\n\r\n{KEY}\r\n", encoding="utf-8-sig")
    arguments = {"name": "tiny", "fronts": 1, "api_key_file": str(keys), "threads": 1}
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Client(f"http://127.0.0.1:{free.getsockname()[1]}")
    outcomes, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.wait(0.2):
            outcomes.append(outcome(server, CHAT, TALK))

    serve.start(http_options={"host": "127.0.0.1", "port": server.port})
    try:
        serve.run(build_app(arguments | {"model": str(model), "device": "cpu"}))
        assert server.call("/status", key="wrong").status == 401
        assert outcome(server, CHAT, TALK) == expected[0]
        with ThreadPoolExecutor(1) as client:
            asking = client.submit(keep_asking)
            try:
                serve.run(build_app(arguments | {"model": str(other_model), "device": "cpu"}))
                wait_until(lambda: asking.done() or expected[1] in outcomes, 100)
            finally:
                is_over.set()
        asking.result()
        assert all(own in expected for own in outcomes)
    finally:
        serve.shutdown()


@pytest.mark.long
def test_a_front_whose_update_fails_leaves_the_others_their_replicas(shared_ray, model):
    def front(**settings):
        own = Settings(device="cpu", threads=1, **settings)
        return open_fleet(str(model), own, 2, "tiny", 5, Log("warning", False))

    with front() as fleet, serving(None, backend=fleet) as server:
        expected = outcome(server, CHAT, TALK)
        with refused("A replica cannot start", "kv_tokens"), front(kv_tokens=1 << 40):
            pass
        assert outcome(server, CHAT, TALK) == expected
    assert not serve.status().applications
