"""The server at and past its limits."""

import json
import random
import re
import selectors
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import openai
import pytest
from conftest import edit_json
from live import HEADERS, SECONDS, TINY, TOKEN, live

MIB = 1 << 20
PLACES, CONTEXT, BODY, MEMORY = 512, 65536, 32 * MIB, 1024 * MIB
SMALL_CACHE = [*TINY, "--cache-tokens", 4096]
SOLO = {"prompt": "How many?", "seed": 1, "max_tokens": 12, "logprobs": 2}
EVERYWHERE = [{"start": 0, "end": CONTEXT}]
TURNS = [{"role": "user", "content": "Hi"}]
PUSH = {"vector": [1] * 64, "at": "resid.1"}


def solo(server):
    return json.loads(server.get("/v1/completions", SOLO))["choices"]


def resident(server):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+) kB", status)[1]) << 10


def wait_until_empty(server):
    """Only an empty queue has room for this request."""
    asked, deadline = {"prompt": [5], "n": PLACES, "max_tokens": 1}, time.monotonic() + SECONDS
    while (status := server.ask("/v1/completions", asked).status) == 429:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert status == 200


def first_refusal(connections):
    with selectors.DefaultSelector() as waiting:
        for connection in connections:
            waiting.register(connection.sock, selectors.EVENT_READ, connection)
        while ready := waiting.select(SECONDS):
            waiting.unregister(ready[0][0].fileobj)
            if (response := ready[0][0].data.getresponse()).status != 200:
                return response
    pytest.fail("no request was refused")


@pytest.mark.parametrize(
    "path, asked, count",
    [
        ("/v1/completions", {"prompt": [[7] * 4000] * 32}, 16),
        ("/v1/completions", {"prompt": [7] * 4000, "n": 32, "stream": True}, 16),
        ("/api/generate", {"request": {"tokens": [7], "sampling": {"max_tokens": 4000}}}, PLACES),
        ("/api/arrays", {"request": {"tokens": [7], "sampling": {"max_tokens": 4000}}}, PLACES),
    ],
    ids=["whole", "streamed", "events", "arrays"],
)
def test_a_full_queue_refuses_until_its_clients_hang_up(path, asked, count):
    """At 64 loops the work would take hours, so room comes back only if it is dropped."""
    options = [*TINY, "--loops", 64, "--cache-tokens", 4096]
    with live(*options) as server:
        before = solo(server)
        with ExitStack() as clients:
            sent = [server.send(path, asked) for _ in range(count + 1)]
            refused = first_refusal([clients.enter_context(closing(each)) for each in sent])
            assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
            assert server.ask("/api/arrays", {"prompt": "Hi"}).status == 429
            url = f"http://{server.address}/v1"
            with pytest.raises(openai.RateLimitError, match=str(PLACES)):
                client = openai.OpenAI(base_url=url, api_key=TOKEN, max_retries=0)
                client.chat.completions.create(model="any", messages=TURNS)
        wait_until_empty(server)
        assert solo(server) == before


def tapped(site, read, count=1, tokens=4000):
    taps = [{"site": site, "read": read, "positions": EVERYWHERE}] * count
    return {"request": {"tokens": [7] * tokens, "taps": taps}}


def nearly_full(opening, item, ending):
    """A body just under the limit."""
    return opening + item * ((BODY - 200) // len(item)) + ending


ARRAYS, COMPLETIONS, CHAT = "/api/arrays", "/v1/completions", "/v1/chat/completions"
# A body that is past several limits may be refused for any, as long as the number is given.
ANY = r"\d\d"
PAST_A_LIMIT = {
    "context": (ARRAYS, lambda: {"request": {"tokens": [7] * (CONTEXT + 1)}}, "65536"),
    "context in a batch": (COMPLETIONS, lambda: {"prompt": [[7], [7] * (CONTEXT + 1)]}, "65536"),
    "context by far": (COMPLETIONS, lambda: nearly_full(b'{"prompt":[', b"7,", b"7]}"), ANY),
    "context by far, as text": (
        COMPLETIONS,
        lambda: nearly_full(b'{"prompt":"', b"a 1 ", b'"}'),
        ANY,
    ),
    "context by far, as turns": (
        CHAT,
        lambda: nearly_full(
            b'{"messages":[', b'{"role":"user","content":""},', b'{"role":"user","content":""}]}'
        ),
        ANY,
    ),
    "cache": (COMPLETIONS, lambda: {"prompt": [7], "max_tokens": 2**63}, "--cache-tokens"),
    "loops": (ARRAYS, lambda: {"request": {"tokens": [7], "loops": 65}}, "64"),
    "loops by far": (COMPLETIONS, lambda: {"prompt": [7], "loops": 2**63}, "64"),
    "body": (ARRAYS, lambda: b'{"prompt":"Hi"}'.ljust(BODY + 1), "limit"),
    "choices": (COMPLETIONS, lambda: {"prompt": [[7]] * 3, "n": 171}, "512"),
    "samples by far": (COMPLETIONS, lambda: {"prompt": [[7]] * 2, "n": 2**63}, "512"),
    "prompts by far": (COMPLETIONS, lambda: nearly_full(b'{"prompt":[', b"[7],", b"[7]]}"), ANY),
    "stop strings": (COMPLETIONS, lambda: {"prompt": [7], "stop": ["a"] * 65}, "64"),
    "an unknown field": (
        COMPLETIONS,
        lambda: nearly_full(b'{"prompt":[7],"other":[', b"7,", b"7]}"),
        f"other|{ANY}",
    ),
    "readings": (ARRAYS, lambda: tapped("logits", "values", count=100), "2 GiB"),
    "attention": (ARRAYS, lambda: tapped("attn_probs.0", "values", count=3), "2 GiB"),
    "taps": (ARRAYS, lambda: tapped("resid.0", "norm", count=16385, tokens=1), "16384"),
    "pushes": (ARRAYS, lambda: {"prompt": "Hi", "steer": [PUSH] * 16385}, "16384"),
    "pushes for every choice": (
        COMPLETIONS,
        lambda: {"prompt": [7], "n": PLACES, "max_tokens": 1, "steer": [PUSH] * 16384},
        "GiB",
    ),
    "a pattern": (ARRAYS, lambda: {"prompt": "Hi", "positions": "before:(a{999}){999}"}, "limit"),
}


@pytest.mark.parametrize("path, body, reason", PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal_in_bounded_memory_and_time(path, body, reason):
    with live(*SMALL_CACHE, memory=MEMORY) as server:
        before, response = solo(server), server.ask(path, body())
        assert response.status in (400, 413) and re.search(reason, response.content.decode())
        assert solo(server) == before


def test_each_limit_can_be_reached(tiny):
    edit_json(tiny / "config.json", max_position_embeddings=100)
    with live("--model", tiny, *SMALL_CACHE[2:], memory=MEMORY) as server:
        assert server.arrays({"request": {"tokens": [7] * 100, "loops": 64}})["ids"].size == 0
        assert server.ask(ARRAYS, {"request": {"tokens": [7] * 101}}).status == 400
        cut = server.arrays({"request": {"tokens": [7] * 98, "sampling": {"max_tokens": 10**9}}})
        assert (cut["ids"].size, cut["cut_off"]) == (3, 1)
        assert server.get(ARRAYS, b'{"prompt":"Hi"}'.ljust(BODY))
        asked = {"prompt": [[7]] * 2, "n": PLACES // 2, "max_tokens": 1, "stop": ["a" * 1024] * 64}
        assert len(json.loads(server.get(COMPLETIONS, asked))["choices"]) == PLACES


def send_any(server, seed):
    """A good, a bad or an abandoned request."""
    draw = random.Random(seed)
    ids = [draw.randrange(17, 384) for _ in range(draw.randint(1, 20))]
    loops, turns = draw.randint(1, 4), [{"role": "user", "content": str(seed)}]
    short = {"max_tokens": 2, "seed": seed, "loops": loops, "stream": draw.random() < 0.5}
    request = {"tokens": ids, "loops": loops, "sampling": {"max_tokens": 2}}
    picked = [{"site": "logits", "read": {"logits": ids}, "positions": EVERYWHERE}]
    good = [
        (COMPLETIONS, short | {"prompt": ids, "echo": True, "logprobs": 2}),
        (COMPLETIONS, short | {"prompt": f"{seed} words", "steer": [PUSH], "stop": "a"}),
        (CHAT, short | {"messages": turns, "loops": 1}),
        (ARRAYS, {"request": request, "capture": ["resid.*"]}),
        ("/api/generate", {"request": request | {"taps": picked}}),
    ]
    bad = [
        (COMPLETIONS, {"prompt": [*ids, 384]}),
        (COMPLETIONS, json.dumps(short).encode()[: draw.randrange(20)]),
        (CHAT, draw.randbytes(2000)),
        (ARRAYS, {"request": request, "capture": [f"resid.{seed + 4}"]}),
        (ARRAYS, {"request": request, "steer": [PUSH | {"vector": [3e38] * 64}] * 2}),
    ]
    long = [
        (COMPLETIONS, short | {"prompt": ids, "max_tokens": 200, "n": 2}),
        (ARRAYS, {"request": request | {"sampling": {"max_tokens": 200}}, "capture": ["logits"]}),
    ]
    match draw.choice(["good", "good", "bad", "bad", "stranger", "unread", "begun", "unsent"]):
        case "good":
            assert b'"error":{' not in server.get(*draw.choice(good))
        case "bad":
            assert server.ask(*draw.choice(bad)).status == 400
        case "stranger":
            assert server.ask(*draw.choice(good), headers={}).status == 401
        case "unread":
            server.send(*draw.choice(long)).close()
        case "begun":
            with closing(server.send(COMPLETIONS, long[0][1] | {"stream": True})) as connection:
                assert connection.getresponse().readline().startswith(b"data: ")
        case "unsent":
            with suppress(ConnectionError):
                server.send(ARRAYS, b"{", headers=HEADERS | {"Content-Length": "9999"}).close()


def test_ten_thousand_mixed_requests_leave_memory_flat():
    with live(*TINY, "--cache-tokens", 2048) as server, ThreadPoolExecutor(8) as pool:
        before, sizes, files = solo(server), [], Path(f"/proc/{server.pid}/fd")
        open_files = len(list(files.iterdir()))
        for start in range(0, 10_000, 2000):
            list(pool.map(send_any, [server] * 2000, range(start, start + 2000)))
            wait_until_empty(server)
            sizes.append(resident(server))
        assert sizes[-1] - sizes[0] < 8 * MIB, sizes
        assert solo(server) == before
        assert len(list(files.iterdir())) <= open_files + 2
