"""Installs outside the checkout: from a wheel, from a git URL, and with no compiler."""

import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.support.checks import CHECKOUT

PACKAGES = ("stageline", "coordinator", "cluster", "stages")


def run(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project with nothing built."""
    folder = tmp_path_factory.mktemp("source") / "stageline"
    built = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(CHECKOUT, folder, ignore=built)


def install(folder, requirement, **environment):
    """Into a new environment that borrows this one's dependencies, but not its Stageline."""
    venv.create(folder)
    python = folder / "bin" / "python"
    packages = Path(
        run(python, "-c", "import site; print(site.getsitepackages()[0])").stdout.strip()
    )
    (borrowed := folder / "borrowed").mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if path.name not in PACKAGES:
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))
    options = (
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-cache-dir",
        "--ignore-installed",
    )
    run(
        python,
        "-m",
        "pip",
        "install",
        *options,
        requirement,
        env=os.environ | environment,
        cwd=folder,
    )
    where = run(python, "-c", "import stages; print(stages.__file__)", cwd=folder).stdout
    assert where.startswith(str(packages))
    return folder / "bin" / "stageline"


def hasty_compiler(folder):
    """Optimising takes most of a build, and the suite's own install has shown that it works."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    (script := folder / "cc").write_text(f'#!/bin/sh\nexec {compiler} "$@" -Og\n')
    script.chmod(0o755)
    return str(script)


def test_the_source_archive_has_every_file_of_the_packages(source, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    assert {str(path.relative_to(source)) for path in files} - held == set()


@pytest.mark.long
def test_a_wheel_built_from_the_source_archive_runs_on_ray(source, model, tmp_path):
    """From inside a checkout, where nothing is built, and which may have been updated since."""
    build = (sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    run(*build, env=os.environ | {"CC": hasty_compiler(tmp_path)})
    command = install(tmp_path / "env", *tmp_path.glob("*.whl"))
    script = f"import stageline; print(stageline.Coordinator({str(model)!r}).status().exact)"
    assert run(command.with_name("python"), "-c", script, cwd=source).stdout == "True\n"
    updated = shutil.copytree(source, tmp_path / "updated")
    (updated / "stages" / "new.py").touch()
    result = run(
        command, "run", model, "ok", "--stages", 2, "--max-tokens", 3, "--exact", cwd=updated
    )
    assert "cpu kernels" in result.stderr and "decode:" in result.stderr
    page = "from stageline.server.page import page_response; print(page_response().body)"
    assert "drawTimeline" in run(command.with_name("python"), "-c", page, cwd=tmp_path).stdout


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_with_no_compiler_and_says_that_it_is_slow(source, model, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "Test")):
        run("git", *words, cwd=source)
    command = install(tmp_path / "env", f"git+{source.as_uri()}", CC="/no/such/compiler")
    result = run(command, "run", model, "ok", "--max-tokens", 3, "--device", "cpu", cwd=tmp_path)
    assert result.stderr.count("slow path") == 1 and "decode:" in result.stderr


def test_every_dependency_has_a_floor_and_a_cap_and_is_imported():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+,<[\d.]+", line) for line in project["dependencies"])
    paths = [path for name in PACKAGES for path in (CHECKOUT / name).rglob("*.py")]
    source = "\n".join(path.read_text() for path in paths)
    modules = {*re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE)}
    providers = importlib.metadata.packages_distributions()
    imported = {canonicalize_name(name) for m in modules for name in providers.get(m, ())}
    declared = {canonicalize_name(line.partition(">")[0]) for line in project["dependencies"]}
    extras, within_pydantic = {"triton", "pandas", "grpcio"}, {"pydantic-core"}
    assert imported - {"stageline"} - extras - within_pydantic == declared
