"""Two small tasks for lm-evaluation-harness, and a way to run them. They are model-written."""

import json
import os
import subprocess
import sys
from pathlib import Path

from live import TOKEN

FACTS = [
    ("What is the capital of France?", "Paris", "Rome", "a small dog"),
    ("What do bees make?", "honey", "paper money", "milk"),
    ("How many legs has a spider?", "eight", "two", "1,000,000"),
    ("Which planet do we live on?", "Earth", "Mars", "the Sun"),
    ("What is 7 + 5?", "12", "75", "minus three"),
    ("What colour is a ripe banana?", "yellow", "blue", "Größe"),
    ("What does water become when it freezes?", "ice", "steam", "café au lait"),
    ("Which animal says moo?", "the cow", "the hen", "🐟"),
]
DATA = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}},
    "test_split": "test",
    "doc_to_text": "Question: {{question}}\nAnswer:",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def through(server, model):
    """The harness's options for a server."""
    url = f"http://{server.address}/v1/completions"
    settings = f"model={model},base_url={url},tokenizer_backend=huggingface,num_concurrent=2"
    return {"model": "local-completions", "model_args": settings, "batch_size": 4}


def evaluate(folder, options):
    """Gives (context, continuation, log-likelihood, is greedy) and (context, generation) rows."""
    folder.mkdir()
    facts = [json.dumps({"question": question, "choices": rest}) for question, *rest in FACTS]
    (folder / "facts.jsonl").write_text("\n".join(facts))
    environment = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": "cache", "OPENAI_API_KEY": TOKEN}
    subprocess.run(
        [sys.executable, __file__, json.dumps(options)],
        env=os.environ | environment,
        cwd=folder,
        timeout=600,
        check=True,
    )
    answers = json.loads((folder / "answers.json").read_text())
    scored = [(*asked, *answer) for asked, [answer] in answers["choose"]]
    written = [(context, text) for (context, _), [text] in answers["write"]]
    assert (len(scored), len(written)) == (3 * len(FACTS), len(FACTS))
    return scored, written


def main(options):
    """Stands in for the `lm_eval` command, which first indexes thousands of built-in tasks."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    results = simple_evaluate(
        tasks=[{"task": name} | DATA | task for name, task in TASKS.items()],
        task_manager=TaskManager(include_defaults=False),
        **options,
    )
    answers = {
        name: [pair for one in samples for pair in zip(one["arguments"], one["resps"], strict=True)]
        for name, samples in results["samples"].items()
    }
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
