"""A real server on loopback, on a thread of the test's own process."""

import contextlib
import http.client
import json
import socket
import threading

import anthropic
import openai

from stageline.server.access import Access
from stageline.server.backend import LocalBackend
from stageline.server.listening import Server, bind
from stageline.server.service import Options
from tests.support.chat_formats import make_speaker, puppet

KEY = "sesame"
HELLO = [{"role": "user", "content": "Hello"}]


class Client:
    """The official clients, which check each reply against their own types, and plain HTTP."""

    def __init__(self, url, llm=None, service=None):
        self.service = service
        self.url, self.llm, self.port = url, llm, int(url.rpartition(":")[2])
        options = {"api_key": KEY, "max_retries": 0, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.strict = openai.OpenAI(
            base_url=f"{url}/v1", _strict_response_validation=True, **options
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, _strict_response_validation=True, **options
        )

    def send(self, path, body=None, key=KEY, headers=(), method=None):
        """The connection, with the request on its way."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = dict(headers) | ({} if key is None else {"Authorization": f"Bearer {key}"})
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, key=KEY, **more):
        """The response, with its `text` read."""
        with contextlib.closing(self.send(path, body, key, **more)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None, key=KEY):
        response = self.call(path, body, key)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def raw(self, data):
        with socket.create_connection(("127.0.0.1", self.port), timeout=20) as connection:
            connection.sendall(data)
            return connection.recv(4096).decode()


@contextlib.contextmanager
def serving(llm, api_keys=(KEY,), cors_origins=(), hosts=(), backend=None, **options):
    options = {"name": "tiny", "access": Access(api_keys, cors_origins, hosts)} | options
    with bind("127.0.0.1", 0) as bound:
        server = Server(backend or LocalBackend(llm), Options(**options), bound, drain_s=1)
        ready = threading.Event()
        thread = threading.Thread(target=server.serve_until_stopped, args=(ready.set,), daemon=True)
        thread.start()
        try:
            assert ready.wait(120)
            yield Client(server.url, llm, server._service)
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serving_puppet(model, folder, **options):
    """It obeys `llm.say`, and `prompt` has the last chat's tools and messages as JSON."""
    with puppet(make_speaker(model, folder, "hermes")) as llm, serving(llm, **options) as server:
        chat_prompt = llm.chat_prompt

        def remember(messages, **keywords):
            token_ids = chat_prompt(messages, **keywords)
            server.prompt = llm.tokenizer.decode(token_ids, special=True)
            return token_ids

        llm.chat_prompt = remember
        yield server


def hermes_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
