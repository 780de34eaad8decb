"""The engine's requests over HTTP: their arrays, their description, and who may send them."""

import io
import json
import re
import shutil
from urllib.parse import quote

import numpy as np
import oracle
import pytest
from conftest import array, lines, looplens
from jsonschema import Draft202012Validator
from live import END_OF_TURN, HEADERS, TINY, TOKEN, decode, encode, live, log_softmax
from openapi_spec_validator import validate
from oracle import OURO_TINY

TEXT = "How many are left, then?"
IDS = encode(TEXT)
RAW = {"prompt": TEXT, "chat": {"raw": True}}
EVERYWHERE = [{"start": 0, "end": 1000}]
VECTOR = np.random.default_rng(0).normal(size=64).astype(np.float32)
PLAIN = oracle.forward(OURO_TINY, IDS)


@pytest.fixture(scope="module")
def run(tiny_run, tmp_path_factory):
    return shutil.copytree(tiny_run, tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def server(run):
    with live(run, *TINY) as server:
        yield server


@pytest.fixture(scope="module")
def description(server):
    return json.loads(server.get("/api/openapi.json"))


def tap(site, read, positions=EVERYWHERE):
    return {"site": site, "read": read, "positions": positions}


def edit(site, change, positions=EVERYWHERE):
    return {"site": site, "change": change, "positions": positions}


def assert_close(actual, by_loop):
    """The oracle has loops first, and arrays have positions first."""
    expected = np.swapaxes(by_loop, 0, 1)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("asked", [RAW, {"request": {"tokens": IDS}}], ids=["text", "tokens"])
def test_captured_sites_are_the_oracle_s(server, asked):
    arrays = server.arrays(asked | {"capture": ["resid.*", "loop_out", "logits@2"]})
    assert arrays["prompt_ids"].tolist() == IDS and arrays["ids"].shape == (0,)
    for depth in range(4):
        assert_close(arrays[f"resid.{depth}"], PLAIN["resid"][:, depth])
    assert_close(arrays["loop_out"], PLAIN["loop_out"])
    assert_close(arrays["logits@2"], PLAIN["logits"][1:2])
    assert arrays["loop_out/positions"].tolist() == list(range(len(IDS)))


@pytest.mark.parametrize("positions", ["all", "last-prompt", "2..5", "before:left"])
def test_a_capture_is_the_command_line_s(server, tmp_path, positions):
    options = ["--sites", "q.1,act.2@3", "--store", "f32", "--positions", positions]
    looplens("capture", *TINY, "--prompt", TEXT, *options, "--out", tmp_path)
    arrays = server.arrays({"prompt": TEXT, "capture": ["q.1", "act.2@3"], "positions": positions})
    for site in ("q.1", "act.2@3"):
        np.testing.assert_array_equal(arrays[site], array(tmp_path, site))
        np.testing.assert_array_equal(
            arrays[f"{site}/positions"], np.load(tmp_path / "activations" / "meta.npz")["pos"]
        )


def test_every_kind_of_tap_is_the_oracle_s(server):
    taps = [
        tap("resid.1", "values"),
        tap("resid.2", "norm"),
        tap("loop_out", {"project": VECTOR.tolist()}),
        tap("logits", {"logits": [7, 300, 40]}),
        tap("logits", {"readout": {"top": 3}}),
    ]
    arrays = server.arrays({"request": {"tokens": IDS, "taps": taps}})
    assert_close(arrays["tap.0"], PLAIN["resid"][:, 1])
    assert_close(arrays["tap.1"], np.linalg.norm(PLAIN["resid"][:, 2], axis=-1))
    assert_close(arrays["tap.2"], PLAIN["loop_out"] @ VECTOR)
    assert_close(arrays["tap.3"], PLAIN["logits"][..., [7, 300, 40]])

    log_probs = log_softmax(PLAIN["logits"])
    np.testing.assert_array_equal(
        arrays["tap.4/top_ids"], np.argsort(-log_probs)[..., :3].swapaxes(0, 1)
    )
    assert_close(arrays["tap.4/top_log_probs"], -np.sort(-log_probs)[..., :3])
    assert_close(arrays["tap.4/kl"], (np.exp(log_probs[-1]) * (log_probs[-1] - log_probs)).sum(-1))
    of_next = log_probs[:, range(len(IDS) - 1), IDS[1:]]
    assert_close(arrays["tap.4/log_prob"][:-1], of_next)
    ranks = (log_probs[:, :-1] >= of_next[..., None]).sum(-1)
    assert arrays["tap.4/rank"].tolist() == [*ranks.T.tolist(), [0] * 4]
    assert np.isnan(arrays["tap.4/log_prob"][-1]).all()


def test_attention_is_padded_and_weighs_the_values(server):
    arrays = server.arrays(RAW | {"capture": ["attn_probs.1", "v.1", "attn_heads.1"]})
    weights, shape = arrays["attn_probs.1"], (len(IDS), 4, 4, 16)
    assert weights.shape == (len(IDS), 4, 4, len(IDS))
    mixed = np.einsum("qlhk,klhd->qlhd", weights, arrays["v.1"].reshape(shape))
    np.testing.assert_allclose(mixed, arrays["attn_heads.1"].reshape(shape), atol=1e-4)


def test_a_prompt_s_taps_count_from_its_last_token(server):
    taps = [
        tap("resid.1", "norm", [{"start": 0, "end": 2}]),
        tap("resid.1", "values", [{"start": 50, "end": 60}]),
    ]
    arrays = server.arrays(RAW | {"request": {"taps": taps, "sampling": {"max_tokens": 4}}})
    assert arrays["tap.0/positions"].tolist() == [len(IDS) - 1, len(IDS)]
    assert arrays["tap.1"].shape == (0, 4, 64)


HERE = PLAIN["resid"][1, 2]
UNIT = VECTOR / np.linalg.norm(VECTOR)


@pytest.mark.parametrize(
    "change, push",
    [
        ({"add": VECTOR.tolist()}, VECTOR + 0 * HERE),
        ({"add_scaled": UNIT.tolist()}, np.outer(np.linalg.norm(HERE, axis=1), UNIT)),
        ({"project_out": VECTOR.tolist()}, -np.outer(HERE @ UNIT, UNIT)),
        ({"replace": VECTOR.tolist()}, VECTOR - HERE),
        ("zero", -HERE),
    ],
)
def test_every_kind_of_edit_is_the_oracle_s(server, change, push):
    edits = [edit("resid.2@2", change, [{"start": 1, "end": 4}])]
    arrays = server.arrays({"capture": ["logits"], "request": {"tokens": IDS, "edits": edits}})
    is_edited = np.isin(range(len(IDS)), [1, 2, 3])[:, None]
    expected = oracle.forward(OURO_TINY, IDS, pushes={(1, 2): push * is_edited})
    assert_close(arrays["logits"], expected["logits"])


@pytest.mark.parametrize(
    "settings, push",
    [
        ({}, VECTOR),
        ({"alpha": -0.5, "scale": 6}, -3 * UNIT),
        ({"alpha": 0.5, "scale": "token"}, np.outer(np.linalg.norm(HERE, axis=1), UNIT / 2)),
        ({"project_out": True}, -np.outer(HERE @ UNIT, UNIT)),
        ({"positions": "reply"}, np.outer(np.eye(len(IDS))[-1], VECTOR)),
    ],
)
def test_steering_is_the_oracle_s(server, settings, push):
    steer = [{"vector": VECTOR.tolist(), "at": "resid.2@2"} | settings]
    arrays = server.arrays(RAW | {"steer": steer, "capture": ["logits"], "request": {"loops": 3}})
    expected = oracle.forward(OURO_TINY, IDS, loops=3, pushes={(1, 2): push})
    assert_close(arrays["logits"], expected["logits"])


def test_a_sampled_and_steered_reply_is_the_command_line_s(server, tmp_path):
    np.save(tmp_path / "u.npy", VECTOR)
    [reply] = lines(
        *["generate", *TINY, "--prompt", TEXT, "--system", "Be brief.", "--max-tokens", 20],
        *["--temperature", 1.5, "--top-p", 0.9, "--seed", 3],
        *["--steer", tmp_path / "u.npy", "--at", "resid.1", "--alpha", 0.3],
    )
    sampling = {"max_tokens": 20, "temperature": 1.5, "top_p": 0.9, "seed": 3}
    arrays = server.arrays(
        {
            "prompt": TEXT,
            "chat": {"system": "Be brief."},
            "steer": [{"vector": VECTOR.tolist(), "at": "resid.1", "alpha": 0.3}],
            "request": {"sampling": sampling},
        }
    )
    assert arrays["ids"].tolist() == reply["ids"]
    assert arrays["text"].tobytes().decode() == reply["text"]
    assert arrays["cut_off"] == (reply["stop"] == "length")


def test_a_reply_is_captured_as_it_is_written(server):
    asked = RAW | {"capture": ["loop_out"], "positions": "reply"}
    arrays = server.arrays(asked | {"request": {"sampling": {"max_tokens": 9}}})
    ids = arrays["ids"].tolist()
    expected = oracle.forward(OURO_TINY, IDS + ids[:-1])
    assert ids == expected["logits"][-1, len(IDS) - 1 :].argmax(-1).tolist()
    assert_close(arrays["loop_out"], expected["loop_out"][:, len(IDS) :])

    stopped = server.arrays(RAW | {"request": {"sampling": {"stop": [END_OF_TURN, ids[0]]}}})
    assert (stopped["ids"].tolist(), stopped["text"].size, stopped["cut_off"]) == (ids[:1], 0, 0)
    assert arrays["text"].tobytes().decode() == decode(ids)


@pytest.mark.parametrize(
    "name", ["resid.1@2", "resid.1@2.npy", "prompt_ids", "resid.1@2%2Fpositions", "tap.0/top_ids"]
)
def test_one_array_is_the_archive_s(server, name):
    taps = [tap("logits", {"readout": {"top": 2}})]
    asked = {"capture": ["resid.1@2"], "request": {"tokens": IDS, "taps": taps}}
    np.testing.assert_array_equal(
        np.load(io.BytesIO(server.get(f"/api/arrays/{name}", asked))),
        server.arrays(asked)[name.replace("%2F", "/")],
    )


@pytest.mark.parametrize(
    "path, asked, status, reason",
    [
        ("arrays/resid.2", RAW | {"capture": ["resid.1"]}, 404, "resid.1"),
        ("arrays", RAW | {"capture": ["resid.9"]}, 400, "resid.9"),
        ("arrays", RAW | {"captures": []}, 422, "captures"),
        ("arrays", RAW | {"steer": [{"vector": [1], "at": "resid.1"}]}, 400, "64"),
        ("arrays", RAW | {"request": {"edits": [edit("logits", "zero")]}}, 400, "not changed"),
        ("arrays", RAW | {"request": {"tokens": [5]}}, 400, "tokens"),
        ("generate", RAW | {"capture": ["resid.1"]}, 400, "/api/arrays"),
    ],
)
def test_a_refusal_gives_its_reason(server, path, asked, status, reason):
    response = server.ask(f"/api/{path}", asked)
    assert response.status == status and reason in response.content.decode()


STEER = [
    {"vector": VECTOR.tolist(), "at": "resid.1", "scale": scale, "positions": "reply"}
    for scale in ("token", 2.5, None)
]
GENERATE = {
    "prompt": TEXT,
    "chat": {"system": "Be brief.", "thinking": "on"},
    "steer": STEER,
    "request": {
        "loops": 2,
        "edits": [edit("q.0", "zero"), edit("resid.1@2", {"add": VECTOR.tolist()})],
        "taps": [tap("resid.1", "norm"), tap("logits", {"readout": {"top": 2}})],
        "sampling": {"max_tokens": 3, "temperature": 0.5},
    },
}
OPENAI = {"model": "any", "max_tokens": 3, "seed": 1, "n": 2, "stop": ["\n"], "steer": STEER}
COMPLETION = OPENAI | {"prompt": [IDS], "echo": True, "logprobs": 2}
CHAT = OPENAI | {"messages": [{"role": "user", "content": TEXT}], "logprobs": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CALLS = [
    ("/api/runs", None),
    ("/api/runs/{run}/{file}", None),
    ("/api/playground/{run}", {"settings": "alpha=1", "plain": "a", "steered": "b"}),
    ("/api/playground/{run}", None),
    ("/api/model", None),
    ("/api/generate", GENERATE),
    ("/api/arrays", GENERATE | {"capture": ["resid.1"], "positions": "2..4"}),
    ("/api/arrays/{name}", GENERATE),
    ("/api/openapi.json", None),
    ("/v1/models", None),
    ("/v1/models/{id}", None),
    ("/v1/completions", COMPLETION),
    ("/v1/completions", COMPLETION | STREAM),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | STREAM),
]
each_call = pytest.mark.parametrize("path, body", CALLS, ids=[path for path, _ in CALLS])


def filled(path):
    return path.format(run="tiny", file="run.json", name="ids", id=quote(str(OURO_TINY), safe=""))


def method_of(body):
    return "get" if body is None else "post"


def validator(description, media):
    schema = media.get("schema", {}) | {"components": description["components"]}
    return Draft202012Validator(schema)


def test_the_description_is_valid_and_all_of_it_is_tested(description):
    validate(description)
    described = {(path, method) for path, each in description["paths"].items() for method in each}
    assert described == {(path, method_of(body)) for path, body in CALLS}


@each_call
def test_requests_and_answers_fit_the_description(server, description, path, body):
    operation = description["paths"][path][method_of(body)]
    if body is not None:
        media = operation["requestBody"]["content"]["application/json"]
        validator(description, media).validate(body)
        assert not validator(description, media).is_valid(body | {"steer": 1})

    response = server.ask(filled(path), body)
    assert response.status == 200, response.content
    kinds, kind = operation["responses"]["200"]["content"], response.getheader("Content-Type")
    assert kind in kinds or not response.content or {"application/octet-stream", "*/*"} & set(kinds)
    documents = {
        "application/json": [response.content],
        "application/x-ndjson": response.content.splitlines(),
        "text/event-stream": re.findall(rb"^data: ({.*)", response.content, re.MULTILINE),
    }
    if kind in kinds and kind in documents:
        assert documents[kind]
        for document in documents[kind]:
            validator(description, kinds[kind]).validate(json.loads(document))


@each_call
def test_every_route_needs_the_token_and_lets_no_other_site_in(server, path, body):
    path, page = filled(path), {"Origin": "http://localhost:1", "Content-Type": "application/json"}
    strangers = [
        {},
        {"Authorization": "Bearer "},
        {"Authorization": f"Bearer {TOKEN}x"},
        {"Authorization": f"Basic {TOKEN}"},
        {"Cookie": f"token={TOKEN}"},
    ]
    refused = [server.ask(f"{path}?token={TOKEN}", body, headers=page | own) for own in strangers]
    preflight = page | {"Access-Control-Request-Method": method_of(body).upper()}
    refused.append(server.ask(path, method="OPTIONS", headers=preflight))
    assert {response.status for response in refused} == {401}
    for response in [*refused, server.ask(path, body, headers=page | HEADERS)]:
        assert not any(name.lower().startswith("access-control-") for name in response.headers)
        assert response.getheader("X-Content-Type-Options") == "nosniff"


def test_names_are_never_paths(server, run, tmp_path):
    other = oracle.write_checkpoint(tmp_path / "other", {"model_type": "ouro"})
    unserved = shutil.copytree(run, run.parent / "unserved")
    np.save(tmp_path / "u.npy", VECTOR)

    asked = {"prompt": TEXT, "temperature": 0}
    own, named = (
        json.loads(server.get("/v1/completions", asked | {"model": str(model)}))
        for model in (OURO_TINY, other)
    )
    assert (named["model"], named["choices"]) == (str(OURO_TINY), own["choices"])
    assert server.ask(f"/v1/models/{other}").status == 404

    steer = [{"vector": str(tmp_path / "u.npy"), "at": "resid.1"}]
    assert server.ask("/api/arrays", RAW | {"steer": steer}).status == 422
    assert server.ask("/v1/completions", asked | {"steer": steer}).status == 400
    assert server.ask(f"/api/arrays/{quote(str(tmp_path / 'u.npy'), safe='')}", RAW).status == 404

    kept = {"settings": "", "plain": "", "steered": ""}
    for name in ("unserved", "..%2Funserved", "tiny%2F..%2Funserved", quote(str(unserved), "")):
        assert server.ask(f"/api/runs/{name}/run.json").status == 404
        assert server.ask(f"/api/playground/{name}").status == 404
        assert server.ask(f"/api/playground/{name}", kept | {"plain": "new"}).status == 404
    assert not any("new" in file.read_text() for file in unserved.glob("*.jsonl"))


def test_a_prompt_is_never_a_template(server):
    text = "{{ 7 * 7 }} {% include 'config.json' %}"
    assert text in decode(server.arrays({"prompt": text})["prompt_ids"].tolist())


def test_a_server_without_a_model_says_so(run):
    with live(run) as server:
        assert server.get("/api/model") == b"null"
        for path, body in [("/api/arrays", RAW), ("/v1/models", None)]:
            response = server.ask(path, body)
            assert response.status == 404 and b"--model" in response.content


def test_positions_that_a_request_never_reaches_are_refused(server):
    asked = {"request": {"tokens": [5, 6], "sampling": {"max_tokens": 3}}}
    push = {"vector": [1] * 64, "at": "resid.1"}
    for positions, status in ("3..9", 200), ("4..9", 400):
        steer = [push | {"positions": positions}]
        completion = {"prompt": [5, 6], "max_tokens": 3, "steer": steer}
        captured = asked | {"capture": ["resid.1"], "positions": positions}
        assert server.ask("/api/arrays", asked | {"steer": steer}).status == status
        assert server.ask("/v1/completions", completion).status == status
        assert server.ask("/api/arrays", captured).status == status


def test_an_unlooped_model_is_not_looped_by_a_request(tmp_path):
    with live("--model", oracle.write_checkpoint(tmp_path, {"model_type": "llama"})) as server:
        assert server.ask("/v1/completions", {"prompt": [5], "loops": 1}).status == 200
        for path, body in [
            ("/v1/completions", {"prompt": [5], "loops": 4}),
            ("/api/arrays", {"request": {"tokens": [5], "loops": 4}}),
            ("/api/arrays", {"request": {"tokens": [5], "replay_step": 0.5}}),
        ]:
            answer = server.ask(path, body)
            assert answer.status == 400 and b"--replay" in answer.content


def test_a_model_s_server_has_only_the_runs_that_are_named(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "runs" / "private")
    monkeypatch.chdir(tmp_path)
    with live(*TINY) as server:
        assert json.loads(server.get("/api/runs")) == []
    assert "seed" in looplens("serve", *TINY, "--seed", 1, status=1).stderr
