"""Greedy chat replies from transformers' `generate`."""

from time import perf_counter
from typing import Any

from transformers import AutoTokenizer

from baselines.llama import load


def main(source: str, questions: list[str], batch: int, cap: int) -> dict[str, Any]:
    """A length includes the stop token."""
    tokenizer: Any = AutoTokenizer.from_pretrained(source, padding_side="left")

    def answer(dtype: str, questions: list[str], cap: int) -> dict[str, Any]:
        model, lengths = load(source, dtype), []
        start = perf_counter()
        for first in range(0, len(questions), batch):
            chats = [[{"role": "user", "content": q}] for q in questions[first : first + batch]]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=cap)
            for reply in ids[:, inputs["input_ids"].shape[1] :].tolist():
                stop = tokenizer.eos_token_id
                lengths.append(reply.index(stop) + 1 if stop in reply else len(reply))
        return {"dtype": dtype, "seconds": perf_counter() - start, "lengths": lengths}

    # Twice each, since the first run is cold.
    trials = [
        answer(dtype, questions[:batch], min(cap, 24))
        for dtype in ("float32", "bfloat16")
        for _ in range(2)
    ]
    return answer(min(trials, key=lambda trial: trial["seconds"])["dtype"], questions, cap)
