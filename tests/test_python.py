"""The Python module, beside the command line and the oracle."""

import gc
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import BINARY, QUESTIONS, lines, looplens, read_json, serving
from looplens import Engine, LooplensError, Refusal, Run, Server, Steer
from oracle import OURO_TINY

ROOT = Path(__file__).parent.parent
STEERED_RUN = ROOT / "tests" / "runs" / "format-1" / "run"
MODEL = {"device": "cpu", "dtype": "f32"}
FLAGS = ["--model", OURO_TINY, "--device", "cpu", "--dtype", "f32"]
PROMPT = "How many are left?"


@pytest.fixture(scope="module", autouse=True)
def binary_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(BINARY.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def engine(binary_on_path):
    with Engine(OURO_TINY, **MODEL) as engine:
        yield engine


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)


def by_token(expected):
    """The oracle has loops first."""
    return expected.swapaxes(0, 1)


def stops(url):
    address = urlsplit(url)
    for _ in range(200):
        with socket.socket() as line:
            if line.connect_ex((address.hostname, address.port)):
                return True
        time.sleep(0.05)
    return False


def test_a_run_opens_as_arrays_and_tables(tiny_run):
    run = Run(tiny_run)
    assert run.manifest["study"]["name"] == "tiny"
    assert sorted(run.sites) == sorted(path.stem for path in tiny_run.glob("activations/*.npy"))
    replies, tokens = pd.DataFrame(run.table("evals/replies.jsonl")), pd.DataFrame(run.tokens())
    assert list(replies.question) == QUESTIONS

    activations, rows = run.activations("resid.1"), tokens[tokens.seq_id == 3]
    assert isinstance(activations, np.memmap) and not activations.flags.writeable
    assert len(activations) == len(tokens)
    assert list(rows.token_id) == (replies.prompt_ids[3] + replies.ids[3])[: len(rows)]
    expected = by_token(oracle.forward(OURO_TINY, rows.token_id)["resid"][:, 1])
    np.testing.assert_allclose(activations[rows.index], expected, atol=0.05)

    assert list(pd.DataFrame(run.table("probes/results.json")).site) == run.sites
    assert [score["questions"] for score in run.table("evals/summary.json", "scores")] == [12]
    with pytest.raises(KeyError, match="scores"):
        run.table("evals/summary.json")
    with pytest.raises(FileNotFoundError, match="It has .*activations/resid.1.npy"):
        run.activations("q.1")


def test_replies_are_the_command_lines(engine, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS))
    options = {"max_tokens": 12, "temperature": 1.0, "top_p": 0.9, "seed": 5, "loops": 3}
    options |= {"system": "Be brief.", "prefill": "So"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = lines("generate", *FLAGS, "--prompts", tmp_path / "prompts.txt", *flags)
    replies = engine.generate(QUESTIONS, **options)
    assert [(list(reply.ids), reply.text, reply.cut_off) for reply in replies] == [
        (line["ids"], line["text"], line["stop"] == "length") for line in expected
    ]
    assert engine.generate(QUESTIONS[0], **options).text == expected[0]["text"]
    assert engine.generate([]) == []


def test_captures_are_the_oracles(engine):
    reply = engine.generate(PROMPT, max_tokens=6, capture="resid.2", positions="reply")
    expected = oracle.forward(OURO_TINY, [*reply.prompt_ids, *reply.ids])
    start, positions = len(reply.prompt_ids), reply.positions["resid.2"]
    assert list(positions[:5]) == list(range(start, start + 5))
    assert_close(reply.activations["resid.2"], by_token(expected["resid"][:, 2])[positions])

    captured = engine.capture(PROMPT, ["resid.*", "loop_out"])
    assert list(captured) == ["resid.0", "resid.1", "resid.2", "resid.3", "loop_out"]
    assert_close(captured["loop_out"], by_token(expected["loop_out"])[:start])
    last, _ = engine.capture([PROMPT, "Hi"], "logits", positions="last-prompt")
    assert_close(last["logits"], by_token(expected["logits"])[start - 1 : start])


def test_steering_is_the_oracles_and_the_command_lines(engine):
    ids = engine.generate(PROMPT, max_tokens=1).prompt_ids
    vector = Run(STEERED_RUN).vector("size", "resid.2@3")
    stored = STEERED_RUN / "vectors" / "size" / "resid.2@3.npy"
    assert vector.norm == read_json(stored.with_suffix(".json"))["norm"]
    direction = np.load(stored) / np.linalg.norm(np.load(stored))
    for steer, pushes in [
        (Steer(vector, alpha=0.5), {(2, 2): 0.5 * vector.norm * direction}),
        (Steer(vector, at="resid.1@1", scale=3), {(0, 1): 3 * direction}),
        (
            [Steer(direction, "resid.1@2", np.float32(-2)), Steer(direction, "resid.2@4")],
            {(1, 1): -2 * direction, (3, 2): direction},
        ),
    ]:
        expected = oracle.forward(OURO_TINY, ids, pushes=pushes)["loop_out"]
        captured = engine.capture(PROMPT, "loop_out", steer=steer)
        assert_close(captured["loop_out"], by_token(expected))

    flags = ["--prompt", PROMPT, "--max-tokens", 12, "--steer", stored, "--alpha", 2]
    steered = list(engine.generate(PROMPT, max_tokens=12, steer=Steer(vector, alpha=2)).ids)
    assert steered == lines("generate", *FLAGS, *flags)[0]["ids"]
    assert steered != list(engine.generate(PROMPT, max_tokens=12).ids)


def test_a_raw_request_may_hold_arrays(engine):
    ids, direction = np.arange(10, 20), np.linspace(-1, 1, 64)
    tap = {
        "site": "loop_out",
        "positions": [{"start": 0, "end": 10}],
        "read": {"project": direction},
    }
    arrays = engine.request({"request": {"tokens": ids, "taps": [tap]}})
    assert_close(arrays["tap.0"], by_token(oracle.forward(OURO_TINY, ids)["loop_out"]) @ direction)


def test_refusals_carry_the_servers_words(engine):
    with pytest.raises(Refusal, match="resid.9") as refused:
        engine.capture(QUESTIONS, "resid.9")
    assert refused.value.status == 400
    with pytest.raises(Refusal, match="unknown field `promt`"):
        engine.request({"promt": PROMPT})
    with pytest.raises(Refusal) as refused:
        engine.generate("x" * (64 << 20))
    assert refused.value.status == 413
    with pytest.raises(Refusal, match="needs the token"):
        Engine(url=f"{engine.url}0")
    with pytest.raises(TypeError, match="max_token.* is not one of .*raw.*max_tokens"):
        engine.generate(PROMPT, max_token=3)


def test_a_failed_start_carries_the_binarys_words(tmp_path, monkeypatch):
    message = looplens("serve", "--model", tmp_path, status=1, cwd=tmp_path).stderr.strip()
    with pytest.raises(LooplensError, match=re.escape(message)):
        Engine(tmp_path)
    with pytest.raises(LooplensError, match="unexpected argument '--lops'"):
        Engine(OURO_TINY, lops=2)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LooplensError, match="no looplens program"):
        Engine(OURO_TINY)


def test_options_reach_the_model_and_nearby_runs_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = oracle.write_checkpoint("llama", {"model_type": "llama"})
    flags = ["--model", model, "--replay", "0..1", "--replay-step", 1, "--prompt", "Hi"]
    looplens("capture", *flags, "--sites", "loop_out", "--out", "runs/other")
    with Engine("llama", replay="1..3", loops=2, **MODEL) as engine:
        arrays = engine.request({"capture": ["loop_out"], "request": {"tokens": [5, 6, 7]}})
    expected = oracle.forward(model, [5, 6, 7], replay=(1, 3), loops=2)
    assert_close(arrays["loop_out"], by_token(expected["loop_out"]))
    with pytest.raises(LooplensError, match="did not answer"):
        engine.generate(PROMPT)


def test_it_connects_directly_and_leaves_the_server_running(monkeypatch):
    with serving("serve", STEERED_RUN, *FLAGS, "--no-browser") as url, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        for _ in range(2):
            with Engine(url=url) as engine:
                assert len(engine.generate(PROMPT, max_tokens=1).ids) == 1
    with Server(STEERED_RUN) as viewer, pytest.raises(LooplensError, match="no model"):
        Engine(url=viewer.url)


def test_a_list_is_sent_together_waits_for_room_and_is_cancelled_on_failure():
    together, hung_up, seen = threading.Barrier(4, timeout=10), threading.Semaphore(0), set()

    class Busy(BaseHTTPRequestHandler):
        """Turns each request away once. When all are back, refuses the last and holds the rest."""

        def do_GET(self):
            self.answer(200, b'{"id": "busy", "geometry": {}}')

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if body not in seen:
                seen.add(body)
                return self.answer(429, b"full")
            together.wait()
            if b"last" in body:
                return self.answer(400, b"not this one")
            self.rfile.read()
            hung_up.release()

        def answer(self, status, body):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            engine = Engine(url=f"http://127.0.0.1:{server.server_port}/?token=any")
            asked = ThreadPoolExecutor().submit(engine.generate, ["a", "b", "c", "last"])
            with pytest.raises(Refusal, match="not this one"):
                asked.result(timeout=20)
            assert all(hung_up.acquire(timeout=10) for _ in range(3))
        finally:
            server.shutdown()


def test_a_dropped_engine_stops_its_server():
    url = Engine(OURO_TINY, **MODEL).url
    gc.collect()
    assert stops(url)


def test_the_server_outlives_ctrl_c_but_not_a_killed_python():
    script = f"""
import signal, time, looplens
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
engine = looplens.Engine({str(OURO_TINY)!r}, device="cpu")
try:
    print(engine.url)
    time.sleep(60)
except KeyboardInterrupt:
    print(len(engine.generate("Hi", max_tokens=1).ids))
    time.sleep(60)
"""
    with subprocess.Popen(
        [sys.executable, "-u", "-c", script],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "python")},
        start_new_session=True,
    ) as python:
        try:
            url = python.stdout.readline().strip()
            assert url.partition("token=")[2] not in subprocess.getoutput("ps -eww -o args")
            os.killpg(python.pid, signal.SIGINT)
            assert python.stdout.readline() == "1\n"
        finally:
            python.kill()
    assert stops(url)
