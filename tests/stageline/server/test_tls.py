"""HTTPS, with a certificate made on the spot."""

import os
import re
import signal
import ssl
import subprocess

import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from stageline import StagelineError
from stageline.server.listening import Tls
from tests.support.checks import STAGELINE, cli
from tests.support.serving import Client


@pytest.fixture
def folder(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "authority")
    authority.private_key_pem.write_to_path(tmp_path / "other-key")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    locked = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    (tmp_path / "locked-key").write_bytes(locked)
    return tmp_path


def test_clients_that_trust_the_certificate_are_served(model, folder):
    flags = ["--port", "0", "--tls-cert", folder / "cert", "--tls-key", folder / "key"]
    command = [*STAGELINE, "serve", model, *flags, "--log-level", "warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if "ready at" in line)
            url = re.search(r"https://127\.0\.0\.1:\d+", ready)[0]
            with pytest.raises(ConnectionError):
                Client(url).call("/health")  # in plain HTTP
            trust = ssl.create_default_context(cafile=folder / "authority")
            transport = openai.DefaultHttpxClient(verify=trust)
            with openai.OpenAI(
                base_url=f"{url}/v1", api_key="any", http_client=transport
            ) as client:
                *_, last = client.completions.create(model="any", prompt="ok", stream=True)
            assert last.choices[0].finish_reason
            assert "SSL_CERT_FILE" in cli("status", url).stderr
            trusting = os.environ | {"SSL_CERT_FILE": str(folder / "authority")}
            assert cli("status", url, env=trusting).returncode == 0
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0 and process.stderr.read() == ""
        finally:
            process.kill()


@pytest.mark.parametrize("key", ["missing", "other-key", "locked-key", "cert"])
def test_a_bad_key_is_refused_by_name(folder, key):
    with pytest.raises(StagelineError, match=f"--tls-key {folder / key}"):
        Tls(str(folder / "cert"), str(folder / key)).check()


def test_one_flag_alone_is_refused_before_the_model_is_looked_for(folder):
    done = cli("serve", folder / "no-model", "--tls-cert", folder / "cert")
    assert done.returncode and "--tls-key" in done.stderr
