"""lm-evaluation-harness against the server, on the tiny model."""

import re

import oracle
import pytest
from harness import evaluate, through
from live import END_OF_TURN, TINY, decode, encode, live, log_softmax
from oracle import OURO_TINY


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with live(*TINY) as server:
        return evaluate(tmp_path_factory.mktemp("harness") / "tiny", through(server, OURO_TINY))


def test_log_likelihoods_are_the_oracle_s(results):
    for context, continuation, likelihood, is_greedy in results[0]:
        ids, start = encode(context + continuation), len(encode(context))
        each = log_softmax(oracle.forward(OURO_TINY, ids)["logits"][-1, start - 1 : -1])
        assert likelihood == pytest.approx(each[range(len(each)), ids[start:]].sum(), abs=2e-3)
        assert is_greedy == (each.argmax(1).tolist() == ids[start:])


def test_generations_are_the_oracle_s(results):
    for context, text in results[1]:
        ids, reply = encode(context), []
        while len(reply) < 12 and END_OF_TURN not in reply:
            reply.append(int(oracle.forward(OURO_TINY, ids + reply)["logits"][-1, -1].argmax()))
        assert text == re.split(r"[\n.]|<\|im_end\|>", decode(reply))[0]
