"""`ray up`, `ray submit` and `ray job submit`, from a laptop to two hosts with a real sshd."""

import json
import shutil

import jsonschema
import pytest
import ray.autoscaler
import yaml

from stageline import Coordinator, Settings
from tests.support.checks import greedy, wait_until
from tests.support.hosts import ROOT, joined_hosts, need_namespaces

CONFIGS = ROOT / "configs"
ROWS = [{"id": i, "prompt": "ok" * i, "temperature": 0, "max_tokens": 6} for i in (1, 2, 3)]


def start_sshd(host, laptop):
    """In this host alone, root's home is the host's own."""
    home = host.home
    (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/bash\nsshd:x:99:99::/:/bin/false\n")
    exports = {
        k: v for k, v in host.environment.items() if k != "RAY_AUTH_TOKEN"
    }  # `ray up` sends it
    (home / ".bashrc").write_text("".join(f"export {k}='{v}'\n" for k, v in exports.items()))
    shutil.copy(laptop.home / "key.pub", home / "authorized_keys")
    options = f"-o AuthorizedKeysFile={home}/authorized_keys -o StrictModes=no -o PidFile=none"
    host.sh(
        "mount --bind passwd /etc/passwd && mount -t tmpfs none /run && mkdir /run/sshd && "
        "ssh-keygen -q -t ed25519 -N '' -f host_key && "
        f"/usr/sbin/sshd -f /dev/null -h {home}/host_key -o UsePAM=yes {options}"
    )


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    need_namespaces("ssh", "ssh-keygen", "/usr/sbin/sshd", "rsync")
    pytest.importorskip("aiohttp", reason="needs ray[default]")
    with joined_hosts(tmp_path_factory.mktemp("launcher"), 3) as (laptop, head, worker):
        for host in (laptop, head, worker):
            del host.environment["RAY_AUTH_MODE"]  # the example leaves it at Ray's default
        laptop.sh("ssh-keygen -q -t ed25519 -N '' -f key")
        for host in (head, worker):
            start_sshd(host, laptop)
        config = yaml.safe_load((CONFIGS / "clusters" / "own-machines.yaml").read_text())
        config["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address]}
        config["auth"] = {"ssh_user": "root", "ssh_private_key": str(laptop.home / "key")}
        config |= {"file_mounts": {}, "setup_commands": []}  # Stageline is installed already
        for role, host, more in (
            ("head", head, "--dashboard-host 0.0.0.0"),
            ("worker", worker, ""),
        ):
            small = f"--node-ip-address {host.address} --num-cpus 1 --object-store-memory 100000000"
            start = config[f"{role}_start_ray_commands"][-1]  # nothing runs yet, so nothing to stop
            config[f"{role}_start_ray_commands"] = [f"{start} {small} {more}"]
        (laptop.home / "cluster.yaml").write_text(yaml.safe_dump(config))
        laptop.sh(
            "ray up -y --no-config-cache --disable-usage-stats cluster.yaml >up.log 2>&1 "
            "|| (cat up.log; false)"
        )
        count = "import ray; ray.init('auto', log_to_driver=False); print(len(ray.nodes()))"
        wait_until(lambda: head.python(count) == 2, timeout_s=100)
        (head.home / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        yield laptop, head


def assert_answers(path, model):
    with Coordinator(model, device="cpu") as llm:
        chats = {row["id"]: [{"role": "user", "content": row["prompt"]}] for row in ROWS}
        expected = {
            i: llm.chat(chat, greedy(6, ignore_eos=False)).text for i, chat in chats.items()
        }
    assert {
        row["id"]: row["text"] for row in map(json.loads, path.read_text().splitlines())
    } == expected


def test_ray_submit_runs_the_example_on_both_hosts(launched, model):
    laptop, head = launched
    script = ROOT / "examples" / "batch_job.py"
    printed = laptop.sh(
        f"ray submit cluster.yaml {script} -- {model} in.jsonl out.jsonl --stages 2 2>&1"
    )
    assert_answers(head.home / "out.jsonl", model)
    assert str(head.home / "out.jsonl") in printed
    assert list(head.home.parents[1].glob("host2/home/.cache/stageline/speeds-v1/*"))


@pytest.mark.long
def test_ray_job_submit_runs_the_example_and_warns_of_a_temporary_output(launched, model):
    laptop, head = launched
    job = f"python batch_job.py {model} {head.home}/in.jsonl out.jsonl --stages 2"
    place = f"--address http://{head.address}:8265 --working-dir {ROOT}/examples"
    printed = laptop.sh(f"ray job submit {place} -- {job} 2>&1")
    assert "succeeded" in printed and "which Ray deletes" in printed
    (output,) = (head.home.parent / "ray").glob(
        "session_2*/runtime_resources/working_dir_files/*/out.jsonl"
    )
    assert_answers(output, model)


def test_the_example_files_are_valid():
    with open(f"{ray.autoscaler.__path__[0]}/ray-schema.json") as file:
        schema = json.load(file)
    for name in ("own-machines", "aws"):
        jsonschema.validate(
            yaml.safe_load((CONFIGS / "clusters" / f"{name}.yaml").read_text()), schema
        )
    stages = {p.stem: Settings.from_yaml(p).num_stages for p in (CONFIGS / "pipelines").iterdir()}
    assert stages == {"one-machine": 2, "cluster": None, "by-hand": 3}
