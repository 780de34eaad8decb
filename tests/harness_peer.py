"""The harness gets the same from the server as from transformers. scripts/check-harness runs it."""

from harness import evaluate, through
from live import live

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_server_equals_the_transformers_back_end(tmp_path):
    # The server comes first, as it downloads the model for both.
    with live("--model", MODEL, "--dtype", "f32", "--device", "cpu") as server:
        scored, written = evaluate(tmp_path / "server", through(server, MODEL))
    peer = {"model": "hf", "model_args": f"pretrained={MODEL},dtype=float32", "device": "cpu"}
    peer_scored, peer_written = evaluate(tmp_path / "transformers", peer)

    largest = max(abs(own[2] - other[2]) for own, other in zip(scored, peer_scored, strict=True))
    greedy = [row[3] for row in scored]
    print(f"\n{len(scored)} log-likelihoods ({sum(greedy)} greedy) differ by at most {largest:.1e}")
    assert largest < 1e-3 and greedy == [row[3] for row in peer_scored]
    assert written == peer_written and any(text.strip() for _, text in written)
