"""Both ways to install, tried outside the checkout. scripts/check-install runs this."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest
from oracle import OURO_TINY

ROOT = Path(__file__).resolve().parent.parent
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def user(tmp_path):
    """How a user with no Rust starts a program, in a folder that holds only a model."""
    shutil.copytree(OURO_TINY, tmp_path / "model")
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "python3").symlink_to(Path(sys.executable).resolve())
    return {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": str(tmp_path / "path")}}


@pytest.fixture(scope="module")
def wheel():
    (wheel,) = ROOT.glob("target/wheels/looplens-*.whl")
    return wheel


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    output(sys.executable, "-m", "venv", folder)
    output(folder / "bin" / "pip", "install", "--quiet", wheel)
    return folder


def check_demo(binary, user):
    command = [binary, "demo", "--model", "model", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **user) as demo:
        try:
            last = next((line for line in demo.stdout if "the viewer stays at" in line), "")
            assert last, f"the demo ended with status {demo.wait()}"
            site, token = re.search(r"(http://\S+)\?token=(\S+)", last).groups()

            def get(path):
                headers = {"Authorization": f"Bearer {token}"}
                with DIRECT.open(urllib.request.Request(site + path, headers=headers)) as answer:
                    return answer.read()

            assert b"start.js" in get("")
            for module in ("viewer", "worker"):
                assert get(f"looplens-{module}_bg.wasm").startswith(b"\0asm")
            assert json.loads(get("api/runs/demo/run.json"))["state"]["status"] == "finished"
        finally:
            demo.kill()


def test_the_wheel_is_for_any_python_and_an_old_system(wheel, venv):
    assert "looplens/py.typed" in zipfile.ZipFile(wheel).namelist()
    if sys.platform == "darwin":
        assert "-py3-none-macosx_" in wheel.name
        return
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{os.uname().machine}.whl")
    symbols = output("objdump", "-T", venv / "bin" / "looplens")
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 28
    # zig has slower versions of its own.
    assert re.search(r"GLIBC_\S+\s+memcpy$", symbols, re.MULTILINE)


def test_the_wheel_runs_the_demo_and_the_module(venv, user):
    check_demo(venv / "bin" / "looplens", user)
    script = """
import looplens
run = looplens.Run("runs/demo")
reply = run.table("evals/replies.jsonl")[0]
with looplens.Engine("model") as engine:
    request = {"capture": ["resid.0"], "request": {"tokens": reply["prompt_ids"]}}
    live = engine.request(request)["resid.0"]
    steer = looplens.Steer(run.vector("sentiment", "resid.2@4"), alpha=0.4)
    assert len(engine.generate("Hello", max_tokens=1, steer=steer).ids) == 1
print(abs(live - run.activations("resid.0")[: len(live)]).max())
"""
    assert float(output(venv / "bin" / "python", "-c", script, **user)) < 0.05


def test_the_cuda12_extra_becomes_a_toolkit(wheel, venv, user):
    output(venv / "bin" / "pip", "install", "--quiet", f"{wheel}[cuda12]")
    output(venv / "bin" / "looplens", "--version", **user)
    (toolkit,) = user["cwd"].glob(".cache/looplens/cuda-*")
    headers = ["cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h", "cuda/barrier"]
    libraries = ["lib/libnvrtc.so.12", "lib/libnvrtc-builtins.so.12.4"]
    for file in libraries + [f"include/{header}" for header in headers]:
        assert (toolkit / file).resolve(strict=True).is_relative_to(venv.resolve())


def test_cargo_installs_it_from_git(user):
    # Sharing the checkout's target folder saves compiling the dependencies again.
    where = ["--root", user["cwd"] / "cargo", "--target-dir", ROOT / "target"]
    try:
        output("cargo", "install", "--locked", "--git", ROOT.as_uri(), "looplens", *where)
    finally:
        # That folder may now hold the last commit's build, which must not pass for these files'.
        for changed in output("git", "diff", "--name-only", "-z", "HEAD", cwd=ROOT).split("\0"):
            if (ROOT / changed).is_file():
                (ROOT / changed).touch()
    check_demo(user["cwd"] / "cargo" / "bin" / "looplens", user)
