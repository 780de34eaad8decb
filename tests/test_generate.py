"""Prompts, sampling, stops and steering from the command line."""

import json
import resource

import numpy as np
import pytest
from conftest import edit_json, lines, looplens, read_json, read_lines, refusal
from oracle import OURO_TINY
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

EXPECTED = read_json(OURO_TINY / "expected.json")
TENSORS = load_file(OURO_TINY / "expected.safetensors")
TINY = ["--model", OURO_TINY, "--dtype", "f32"]
GREEDY = ["generate", *TINY, "--raw", "--prompt", EXPECTED["text"], "--max-tokens", 32]


def prompt_ids(tmp_path, model, *options):
    looplens("capture", "--model", model, "--sites", "resid.0", "--out", tmp_path / "run", *options)
    return [s["prompt_ids"] for s in read_lines(tmp_path / "run" / "text" / "sequences.jsonl")]


def test_greedy_text_is_the_reference():
    [reply] = lines(*GREEDY)
    text = Tokenizer.from_file(str(OURO_TINY / "tokenizer.json")).decode(reply["ids"], False)
    assert (reply["ids"], reply["text"], reply["stop"]) == (EXPECTED["greedy"], text, "length")


def test_the_seed_fixes_a_sampled_reply():
    sampled = [*GREEDY, "--temperature", 1.5, "--top-p", 0.9, "--seed"]
    assert lines(*sampled, 1) == lines(*sampled, 1) != lines(*sampled, 2)


def test_a_stop_token_ends_the_reply():
    [reply] = lines(*GREEDY, "--stop-token", EXPECTED["greedy"][2])
    assert (reply["ids"], reply["stop"]) == (EXPECTED["greedy"][:3], "stop")


@pytest.mark.parametrize("end_of_turn, token", [("<|im_end|>", 2), ("<file_sep>", 5)])
def test_the_end_of_a_turn_stops_a_reply_whatever_the_config_names(tiny, end_of_turn, token):
    template = read_json(tiny / "tokenizer_config.json")["chat_template"].replace(
        "<|im_end|>", end_of_turn
    )
    edit_json(tiny / "tokenizer_config.json", chat_template=template, eos_token="<|endoftext|>")
    edit_json(tiny / "config.json", eos_token_id=0)
    ask = ["generate", "--model", tiny, "--prompt", "Hi"]
    first = lines(*ask)[0]["ids"][0]
    weights = load_file(tiny / "model.safetensors")
    weights["lm_head.weight"][[first, token]] = weights["lm_head.weight"][[token, first]]
    save_file(weights, tiny / "model.safetensors")
    assert lines(*ask) == [{"id": "0", "ids": [token], "text": "", "stop": "stop"}]


@pytest.mark.parametrize("options", [["Hi"], ["Hi", "--raw"], ["<|endoftext|>Hi", "--raw"]])
def test_a_model_with_a_bos_gets_exactly_one(tiny, tmp_path, options):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save(str(tiny / "tokenizer.json"))
    template = "{{ bos_token }}{{ messages[0].content.strip() }}"
    edit_json(
        tiny / "tokenizer_config.json",
        chat_template=template,
        bos_token={"content": "<|endoftext|>"},
    )
    assert prompt_ids(tmp_path, tiny, "--prompt", *options) == [[0, 56, 89]]


def test_chat_options_reach_the_template(tmp_path):
    chat = EXPECTED["chat"][0]
    options = ["--prompt", chat["messages"][0]["content"], "--thinking", "on", "--prefill", "Hi"]
    assert prompt_ids(tmp_path, OURO_TINY, *options) == [[*chat["ids"], 56, 89]]


def test_steering_gives_the_reference(tmp_path):
    np.save(tmp_path / "u.npy", 3 * TENSORS["steer_vector"])
    steered = [*GREEDY, "--steer", tmp_path / "u.npy", "--at", "resid.2@2"]
    assert (
        lines(*steered, "--alpha", 0.2, "--scale", "token")[0]["ids"] == EXPECTED["greedy_steered"]
    )
    [fixed] = lines(*steered, "--alpha", 0.2, "--scale", 11.09)
    assert fixed["ids"][0] == TENSORS["logits_steered_fixed"][-1].argmax()
    [reply_only] = lines(*steered, "--alpha", 50, "--positions", "reply")
    assert reply_only["ids"][0] != EXPECTED["greedy"][0]


@pytest.mark.parametrize("positions", ["before:ZZZ", "500..600"])
def test_steering_that_would_touch_no_token_is_refused(tmp_path, positions):
    np.save(tmp_path / "u.npy", TENSORS["steer_vector"])
    assert "name no token" in refusal(
        *GREEDY, "--steer", tmp_path / "u.npy", "--at", "resid.1", "--positions", positions
    )


def test_a_template_that_cannot_be_rendered_still_allows_raw_text(tiny):
    edit_json(tiny / "tokenizer_config.json", chat_template="{% nonsense %}")
    assert "chat template" in refusal("generate", "--model", tiny, "--prompt", "Hi")
    assert lines(*GREEDY[:2], tiny, *GREEDY[3:]) == lines(*GREEDY)


PROMPTS = ["Why, then?", 'Say "é"; stop']


@pytest.mark.parametrize(
    "name, content",
    [
        ("p.txt", "\r\n\r\n".join(PROMPTS).encode("utf-8-sig")),
        ("p.txt", "\n".join(PROMPTS).encode("utf-16")),
        ("p.jsonl", "\n".join(json.dumps({"Prompt": text}) for text in PROMPTS).encode()),
        ("p.json", json.dumps(PROMPTS, indent=1).encode()),
        ("p.csv", 'prompt\n"Why, then?"\n"Say ""é""; stop"\n'.encode()),
        (
            "p.CSV",
            'My prompts;\r\n;\r\nn; Question\r\n1;Why, then?\r\n;\r\n2;"Say ""é""; stop"'.encode(),
        ),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tokenizer = Tokenizer.from_file(str(OURO_TINY / "tokenizer.json"))
    expected = [tokenizer.encode(text).ids for text in PROMPTS]
    assert prompt_ids(tmp_path, OURO_TINY, "--raw", "--prompts", tmp_path / name) == expected


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("p.csv", b"prompt\nfine\n\nWhy, then?\n", "line 4: it has more cells"),
        ("p.csv", b'prompt\n"open\nnext\n', "line 2: a quoted cell"),
        ("p.csv", b'id,prompt\na,"open\nb,"two"\nc,three\n', "line 2: a quoted cell"),
        ("p.csv", b'prompt\n"Hi" she said\n', "line 2: a quoted cell"),
        ("p.csv", b"a,b\n1,2\n", "no header row"),
        ("p.jsonl", b'{"prompt": "a"}\n{"other": "b"}\n', "line 2: it has no text"),
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("p.txt", b"\n\n", "holds no prompts"),
    ],
)
def test_an_unreadable_prompt_file_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in refusal("generate", *TINY, "--prompts", tmp_path / name)


def test_the_terminal_lens_shows_each_loop_s_best_token():
    [lens] = lines("lens", *TINY, "--raw", "--prompt", EXPECTED["text"])
    best = [[cell["top"][0][0] for cell in token["loops"]] for token in lens["tokens"]]
    assert np.transpose(best).tolist() == EXPECTED["loop_argmax"]
    np.testing.assert_allclose(
        [token["gates"] for token in lens["tokens"]], TENSORS["gate_prob"].T, atol=1e-3
    )
    assert "loop 4" in looplens("lens", *TINY, "--prompt", "Hi", "--layers").stdout


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_default_cache_fits_the_shell_s_limit(limit):
    def cap():
        resource.setrlimit(limit, (4 << 30, 4 << 30))

    ask = ["generate", "--model", OURO_TINY, "--device", "cpu", "--prompt", "Hi", "--max-tokens", 4]
    assert lines(*ask, before=cap) == lines(*ask)
