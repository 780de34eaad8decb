"""OpenAI's own client against the server. It checks each answer against its types."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import oracle
import pytest
from conftest import edit_json, lines
from live import SECONDS, TINY, TOKEN, decode, encode, live, log_softmax
from oracle import OURO_TINY

# The client marks OpenAI's completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MODEL = str(OURO_TINY)
TEXT = "How many are left, then?"
IDS = encode(TEXT)
USER = [{"role": "user", "content": TEXT}]
VECTOR = np.random.default_rng(0).normal(size=64).tolist()
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def connect(server, token=TOKEN):
    return openai.OpenAI(
        base_url=f"http://{server.address}/v1", api_key=token, max_retries=0, timeout=SECONDS
    )


@pytest.fixture(scope="module")
def server():
    with live(*TINY) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def checked(answer):
    """The client itself builds an answer from whatever arrives."""
    return answer if isinstance(answer, openai.Stream) else answer.model_validate(answer.to_dict())


def complete(client, prompt=TEXT, **options):
    """Unchecked with `echo`: the types lack the null that OpenAI gives a prompt's first token."""
    answer = client.completions.create(model=MODEL, prompt=prompt, **{"temperature": 0} | options)
    return answer if options.get("echo") else checked(answer)


def chat(client, messages=USER, **options):
    options = {"temperature": 0, "max_completion_tokens": 12} | options
    return checked(client.chat.completions.create(model=MODEL, messages=messages, **options))


def texts(answer):
    assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
    return [choice.text for choice in answer.choices]


def greedy(ids, count, **options):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(oracle.forward(OURO_TINY, ids, **options)["logits"][-1, -1].argmax()))
    return ids[-count:]


def log_probs(ids):
    """For each token but the first: its own, and all that could have stood there."""
    each = log_softmax(oracle.forward(OURO_TINY, ids)["logits"][-1, :-1])
    return each[range(len(ids) - 1), ids[1:]], each


def chat_ids(turns):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return encode(f"{text}<|im_start|>assistant\n")


REPLY = greedy(IDS, 16)


def test_the_model_is_listed(client):
    [model] = client.models.list()
    assert checked(model).id == MODEL and client.models.retrieve(MODEL) == model


@pytest.mark.parametrize("prompt", [TEXT, IDS, [TEXT], [IDS]])
def test_a_completion_is_the_oracle_s(client, prompt):
    answer = complete(client, prompt)
    assert texts(answer) == [decode(REPLY)] and answer.choices[0].finish_reason == "length"
    assert answer.usage.to_dict() == {
        "prompt_tokens": len(IDS),
        "completion_tokens": 16,
        "total_tokens": len(IDS) + 16,
    }


def test_choices_come_by_prompt_and_then_by_sample(client):
    prompts, options = [TEXT, "A", "Größe"], {"n": 2, "temperature": 1, "seed": 5}
    together = complete(client, prompts, **options)
    alone = [text for prompt in prompts for text in texts(complete(client, prompt, **options))]
    assert texts(together) == alone and len(set(alone)) == 6
    assert texts(complete(client, [encode(prompt) for prompt in prompts], **options)) == alone
    assert together.usage.prompt_tokens == sum(len(encode(prompt)) for prompt in prompts)


def test_without_a_seed_equal_prompts_get_independent_samples(client):
    assert len(set(texts(client.completions.create(model="any", prompt=[TEXT] * 6)))) > 1


def test_a_seed_gives_the_command_line_s_sample(client):
    [reply] = lines(
        *["generate", *TINY, "--raw", "--prompt", TEXT, "--max-tokens", 16],
        *["--temperature", 1.5, "--top-p", 0.9, "--seed", 7],
    )

    def sample(**seed):
        return texts(complete(client, temperature=1.5, top_p=0.9, **seed))

    assert [reply["text"]] == sample(seed=7) != sample(seed=-7)
    assert sample() != sample()
    assert texts(complete(client, temperature=2, top_p=0)) == [decode(REPLY)]


def test_a_stop_string_cuts_the_text_wherever_it_lies(client):
    options = {"temperature": 1, "seed": 1, "max_tokens": 40}
    [whole] = texts(complete(client, **options))
    for start in range(0, len(whole) - 4, 2):
        stop = whole[start : start + 4]
        # The decoy begins like the text, and so is held back for a while.
        asked = options | {"stop": [whole[:3] + "never", stop]}
        [choice] = complete(client, **asked).choices
        assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
        chunks = complete(client, stream=True, **asked)
        assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert texts(complete(client, stop=whole[-2:] + "never", **options)) == [whole]


@pytest.mark.parametrize("count", [0, 1, 5])
def test_echoed_log_probabilities_are_the_oracle_s(client, count):
    ids = IDS + REPLY[:count]
    answer = complete(client, IDS, echo=True, logprobs=3, max_tokens=count)
    scored, (own, each) = answer.choices[0].logprobs, log_probs(ids)
    assert texts(answer) == [decode(ids)] and answer.usage.completion_tokens == count
    assert scored.token_logprobs[0] is scored.top_logprobs[0] is None
    assert scored.token_logprobs[1:] == pytest.approx(own, abs=1e-3)
    for token, top, value, row in zip(
        scored.tokens[1:], scored.top_logprobs[1:], scored.token_logprobs[1:], each, strict=True
    ):
        assert top[token] == value and len(top) in (3, 4)
        assert sorted(top.values())[-3:] == pytest.approx(np.sort(row)[-3:], abs=1e-3)
    assert scored.tokens[: len(IDS)] == [decode([token]) for token in IDS]
    assert scored.text_offset[: len(IDS)] == [len(decode(IDS[:n])) for n in range(len(IDS))]


def test_without_echo_only_the_reply_is_scored(client):
    scored = complete(client, logprobs=0).choices[0].logprobs
    assert scored.token_logprobs == pytest.approx(log_probs(IDS + REPLY)[0][-16:], abs=1e-3)
    assert complete(client).choices[0].logprobs is None
    assert texts(complete(client, max_tokens=0)) == [""]


def test_a_stop_token_has_its_entry_but_no_text(tmp_path):
    model = shutil.copytree(OURO_TINY, tmp_path / "model")
    edit_json(model / "config.json", eos_token_id=REPLY[0])
    with live("--model", model, *TINY[2:]) as server, connect(server) as client:
        [choice] = complete(client, IDS, echo=True, logprobs=1, max_tokens=1).choices
    assert (choice.text, choice.finish_reason) == (TEXT, "stop")
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        log_probs(IDS + REPLY[:1])[0], abs=1e-3
    )


def test_a_stray_byte_spoils_no_character_after_it(client):
    asked = {"temperature": 1, "seed": 0, "n": 64, "max_completion_tokens": 32, "logprobs": True}
    for choice in chat(client, **asked).choices:
        spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert choice.message.content == spelt.decode(errors="replace")


def test_a_streamed_completion_is_the_whole_one(client):
    prompts = [TEXT * 60, "Größe"]
    options = {"n": 2, "temperature": 1, "seed": 2, "echo": True, "logprobs": 2}
    whole = complete(client, prompts, **options)
    *chunks, last = complete(client, prompts, **options, **USAGE)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            parts[-1].finish_reason
        ]
        assert parts[-1].finish_reason == choice.finish_reason
        for key, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, key)] == values


def test_a_conversation_is_the_oracle_s(client):
    first = chat(client).choices[0].message
    parts = [{"type": "text", "text": "Are you "}, {"type": "text", "text": "sure?"}]
    messages = [{"role": "developer", "content": "Be brief."}, *USER, first]
    answer = chat(
        client, [*messages, {"role": "user", "content": parts}], logprobs=True, top_logprobs=2
    )
    turns = [("system", "Be brief."), ("user", TEXT), ("assistant", first.content)]
    ids = chat_ids([*turns, ("user", "Are you sure?")])
    reply, [choice] = greedy(ids, 12), answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", decode(reply))
    assert answer.usage.prompt_tokens == len(ids)

    (own, each), entries = log_probs(ids + reply), choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(own[-12:], abs=1e-3)
    tops = [[other.logprob for other in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-each[-12:])[:, :2], atol=1e-3)
    spelt = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelt.decode(errors="replace") == choice.message.content


def test_thinking_reaches_the_template(client):
    [reply] = lines("generate", *TINY, "--prompt", TEXT, "--thinking", "on", "--max-tokens", 12)
    thought = chat(client, extra_body={"thinking": "on"}).choices[0].message.content
    assert reply["text"] == thought != chat(client).choices[0].message.content


def test_a_streamed_chat_is_the_whole_one(client):
    whole = chat(client, logprobs=True)
    *chunks, last = map(checked, chat(client, logprobs=True, **USAGE))
    assert (last.choices, last.usage) == ([], whole.usage)
    parts, [choice] = [chunk.choices[0] for chunk in chunks], whole.choices
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert "".join(part.delta.content or "" for part in parts) == choice.message.content
    entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
    assert entries == choice.logprobs.content
    assert all(chunk.choices and chunk.usage is None for chunk in chat(client, stream=True))


@pytest.mark.parametrize("options", [{}, {"n": 8}, {"logprobs": True}], ids=str)
def test_the_stream_helper_puts_together_the_whole_answer(client, options):
    options = {"temperature": 1, "seed": 4, "max_completion_tokens": 12} | options

    def said(answer):
        return [
            (choice.message.role, choice.message.content, choice.finish_reason)
            + tuple(entry.token for entry in (choice.logprobs.content if choice.logprobs else []))
            for choice in answer.choices
        ]

    with client.chat.completions.stream(model=MODEL, messages=USER, **options) as stream:
        stream.until_done()
        assert said(stream.current_completion_snapshot) == said(chat(client, **options))


def test_loops_and_steering_are_extra_fields(client):
    extra = {"loops": 2, "steer": [{"vector": VECTOR, "at": "resid.1@2", "alpha": 0.5}]}
    settings = {"loops": 2, "pushes": {(1, 1): 0.5 * np.array(VECTOR)}}
    steered = decode(greedy(IDS, 16, **settings))
    assert texts(complete(client, extra_body=extra)) == [steered]
    assert texts(complete(client, extra_body={"loops": 2})) == [decode(greedy(IDS, 16, loops=2))]
    ids = chat_ids([("system", "You are a helpful assistant."), ("user", TEXT)])
    assert chat(client, extra_body=extra).choices[0].message.content == decode(
        greedy(ids, 12, **settings)
    )


def test_options_that_change_nothing_are_accepted(client):
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "user": "me"}
    assert texts(complete(client, best_of=1, stop=None, **neutral)) == [decode(REPLY)]
    neutral |= {"response_format": {"type": "text"}, "store": False, "tool_choice": "none"}
    assert chat(client, **neutral).choices == chat(client).choices


@pytest.mark.parametrize(
    "ask, options, reason",
    [
        (complete, {"prompt": ""}, "no tokens"),
        (complete, {"prompt": [384]}, "vocabulary"),
        (complete, {"prompt": [1, "a"]}, "a prompt is"),
        (complete, {"n": 0}, "choices"),
        (complete, {"max_tokens": -1}, "-1"),
        (complete, {"temperature": -1}, "temperature"),
        (complete, {"top_p": 1.5, "stream": True}, "top-p"),
        (complete, {"logprobs": 21}, "20"),
        (complete, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (complete, {"extra_body": {"loop": 2}}, "`loop`"),
        (complete, {"extra_body": {"steer": [{"vector": [1], "at": "resid.1"}]}}, "64"),
        (chat, {"messages": []}, "from 1 to"),
        (chat, {"messages": [{"role": "tool", "content": "4", "tool_call_id": "a"}]}, "tool"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "text parts"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"top_logprobs": 2}, "logprobs"),
    ],
)
def test_a_bad_request_raises_with_its_reason(client, ask, options, reason):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, **options)
    assert raised.value.type == "invalid_request_error" and reason in raised.value.body["message"]


def test_other_errors_have_their_classes(server, client):
    with pytest.raises(openai.AuthenticationError, match="token"):
        connect(server, "wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("lab/other")
    with pytest.raises(openai.NotFoundError, match="completions"):
        client.embeddings.create(model=MODEL, input=TEXT)


def mixed_request(client, number):
    steer = [{"vector": VECTOR, "at": f"resid.{number % 3}", "alpha": 0.1 * number}]
    answer = complete(
        client,
        TEXT * (1 + number % 5),
        temperature=1,
        seed=number,
        logprobs=1,
        max_tokens=20 + number,
        extra_body={"loops": 1 + number % 4, "steer": steer[: number % 2]},
    )
    return answer.choices


def test_concurrent_requests_get_their_solo_answers(client):
    alone = [mixed_request(client, number) for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(mixed_request, [client] * 32, range(32))) == alone


def test_an_overflow_ends_only_its_own_request(client):
    options = {"temperature": 1, "seed": 1, "n": 16, "max_tokens": 300}
    late = f"{len(IDS) + 3}..{len(IDS) + 4}"
    huge = [{"vector": [3e38] * 64, "at": "resid.1", "positions": late}] * 2
    alone, beside = texts(complete(client, **options)), [""] * 16
    stream = complete(client, stream=True, **options)

    with pytest.raises(openai.BadRequestError, match="NaN or infinite"):
        complete(client, extra_body={"steer": huge})
    with pytest.raises(openai.APIError, match="NaN or infinite"):
        list(complete(client, stream=True, extra_body={"steer": huge}))
    for chunk in stream:
        beside[chunk.choices[0].index] += chunk.choices[0].text
    assert beside == alone
