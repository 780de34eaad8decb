"""Files as people and NumPy save them: the clean file's result, or the line and the cause."""

import io
import itertools
import json
import re
import resource
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import lines, looplens, read_json, read_lines, refusal
from file_host import hosting
from oracle import OURO_TINY
from playwright.sync_api import expect
from safetensors.numpy import save_file
from test_evals import parquet
from test_lab import confusion

MODEL = f'[model]\nid = "{OURO_TINY}"\ndevice = "cpu"\nloops = 2\n'
STUDY = f"""name = "café"
{MODEL}[chat]
raw = true
prefill = '''
So,
well'''
[evals]
temperature = 0.5
[[evals.banks]]
name = "sums"
source = "bank.csv"
max_tokens = 2
[steering]
alphas = [0.2]
random = 0
concepts = [{{ source = "size.toml" }}]
"""
CONCEPT = """positive = ["7", "8"]
negative = ["1", "2"]
frames = ["The café sells ", "A baker has "]
test_frames = ["So "]
"""
BANK = 'id,question,answer,topic\na,"Café: 1, 2?",2.5,sum\nb,"Say ""three"";\nnow",-3,word\n'
ROWS = [
    {"id": "a", "question": "Café: 1, 2?", "answer": "2.5", "topic": "sum"},
    {"id": "b", "question": 'Say "three";\nnow', "answer": "-3", "topic": "word"},
]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {"study.toml": STUDY, "size.toml": CONCEPT, "bank.csv": BANK}
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n \n" + text.replace("\n", "\n\n\t\n", 1) + "\n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


def written(folder, changed):
    """The command that runs the clean files, with some of them changed."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, content in (FILES | changed).items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ["run", folder / "study.toml", "--out", folder / "run"]


def with_bank(name, content):
    return {"study.toml": STUDY.replace("bank.csv", name), name: content}


def outcome(folder, changed):
    *_, run = arguments = written(folder, changed)
    looplens(*arguments)
    return {
        "name": read_json(run / "run.json")["study"]["name"],
        "replies": read_lines(run / "evals" / "replies.jsonl"),
        "sweeps": read_json(run / "steering" / "results.json"),
    }


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    clean = outcome(tmp_path_factory.mktemp("clean"), {})
    assert [(r["id"], r["question"], r["gold"], r["labels"]) for r in clean["replies"]] == [
        (row["id"], row["question"], row["answer"], {"topic": row["topic"]}) for row in ROWS
    ]
    return clean


def complaint(folder, changed, file, text):
    """The message, after the place that it must name: the line of `file` where `text` starts."""
    content = (FILES | changed)[file]
    place = f"{file}, line {1 + content[: content.index(text)].count(chr(10))}: "
    message = refusal(*written(folder, changed))
    assert place in message
    return message.partition(place)[2]


@pytest.mark.parametrize("way", SAVED)
def test_encodings_line_ends_and_blank_rows_change_nothing(clean, tmp_path, way):
    saved = {name: SAVED[way](text) for name, text in FILES.items()}
    assert outcome(tmp_path, saved) == clean
    assert outcome(tmp_path, with_bank("bank.jsonl", SAVED[way](JSON_LINES))) == clean
    assert (
        outcome(tmp_path, with_bank("bank.json", SAVED[way](json.dumps(ROWS, indent=1)))) == clean
    )


def divided_by(delimiter):
    return re.sub(",(?! )", delimiter, BANK)


BANKS = {
    "semicolons": ("bank.csv", divided_by(";")),
    "tabs": ("bank.tsv", divided_by("\t")),
    "Excel's separator line": ("bank.csv", "sep=;\n" + divided_by(";")),
    "Excel's Unicode Text": ("bank.txt", divided_by("\t").replace("\n", "\r\n").encode("utf-16")),
    "title": ("bank.csv", 'Questions, week 3\n"Sums" only,,,\n,,,\n' + BANK),
    "title with a column's name": ("bank.csv", "Problem,set 3,,\n" + BANK),
    "empty cells": ("bank.csv", BANK.replace("sum\n", "sum,,\n,,,\n")),
    "repeated header": ("bank.csv", BANK.replace("sum\n", "sum\nid,question,answer,topic\n")),
    "header's case": ("bank.csv", BANK.replace("id,question,answer", "ID, Question ,ANSWER")),
    "keys' case": ("bank.jsonl", re.sub(r'"\w+":', lambda key: key[0].upper(), JSON_LINES)),
    "CSV in capitals": ("BANK.CSV", BANK),
    "JSONL in capitals": ("bank.JSONL", JSON_LINES),
    "Parquet in capitals": ("bank.Parquet", parquet(ROWS)),
}


@pytest.mark.parametrize("way", BANKS)
def test_a_bank_as_a_spreadsheet_saves_it(clean, tmp_path, way):
    assert outcome(tmp_path, with_bank(*BANKS[way])) == clean


def test_a_concept_s_extension_may_be_in_capitals(clean, tmp_path):
    changed = {"study.toml": STUDY.replace("size.toml", "size.TOML"), "size.TOML": CONCEPT}
    assert outcome(tmp_path, changed) == clean


@pytest.mark.parametrize("file", FILES)
def test_a_windows_code_page_is_refused_at_its_first_accent(tmp_path, file):
    line = 1 + FILES[file].partition("é")[0].count("\n")
    message = refusal(*written(tmp_path, {file: FILES[file].encode("cp1252")}))
    assert f"{file}, line {line}: this is not UTF-8" in message


@pytest.mark.parametrize(
    "file, right, typed, cause",
    [
        ("study.toml", "[evals]", "[Evals]", "Did you mean `evals`"),
        ("study.toml", "temperature", "TEMPERATURE", "Did you mean `temperature`"),
        ("study.toml", '"cpu"', '"CPU"', "Did you mean `cpu`"),
        ("study.toml", "true", "True", "`true`"),
        ("study.toml", '"sums"', "“sums”", "curly"),
        ("study.toml", '"sums"', '"sums”', "curly"),
        ("study.toml", "0.5", "0,5", "comma"),
        ("study.toml", "[0.2]", "[0.1; 0.2]", "semicolon|`;`"),
        ("study.toml", 'name = "café"', 'My study\nname = "café"', "`=`"),
        ("study.toml", '"bank.csv"', r'"C:\Users\me\bank.csv"', "backslash"),
        ("size.toml", "negative", "Negative", "Did you mean `negative`"),
        ("size.toml", '["So "]', "[‘So ’]", "curly"),
        ("size.toml", "positive", "Sizes\npositive", "`=`"),
        ("bank.csv", "2.5", "2,5", "more cells than the header"),
        ("bank.csv", "2.5", '"2,5"', "`2,5` is not a number"),
        ("bank.csv", "2.5", '"1.250,5"', "`1.250,5` is not a number"),
        ("bank.csv", "2.5", '"0,125"', "`0,125`"),
        ("bank.csv", '"Café: 1, 2?"', "“Café: 1, 2?”", "Quote text"),
    ],
)
def test_what_is_typed_otherwise_gets_its_line_and_cause(tmp_path, file, right, typed, cause):
    assert re.search(
        cause, complaint(tmp_path, {file: FILES[file].replace(right, typed, 1)}, file, typed)
    )


@pytest.mark.parametrize("name", ["bank.jsonl", "bank.json"])
def test_curly_quotes_in_json_are_named(tmp_path, name):
    text = JSON_LINES if name.endswith("l") else json.dumps(ROWS, indent=1)
    assert "curly" in complaint(tmp_path, with_bank(name, text.replace('"b"', "“b”")), name, "“")


@pytest.mark.parametrize("answer", ["1,250", "1.250", "-12.500"])
def test_between_semicolons_no_mark_is_guessed_at(tmp_path, answer):
    """Spreadsheets write semicolons where the comma marks decimals, and the point thousands."""
    changed = {"bank.csv": divided_by(";").replace("2.5", answer)}
    assert f"`{answer}`" in complaint(tmp_path, changed, "bank.csv", answer)


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    changed = {
        "bank.csv": "text,type,split\nIt rains,statement,gold\nWho won?,question,gold\nA,b,c\n"
    }
    assert "line 1 could both be the header" in complaint(tmp_path, changed, "bank.csv", "Who won?")


def test_decimal_commas_in_a_list_are_not_taken_for_twice_the_numbers(tmp_path):
    changed = {"study.toml": STUDY.replace("[0.2]", "[-0,2, 0,2]")}
    assert "alphas" in refusal(*written(tmp_path, changed))


TABLES = {
    "": "name seed model chat text evals activations probes lens steering detection published",
    "[model]": "id revision loops replay replay_step device dtype cache_tokens",
    "[chat]": "raw system thinking prefill",
    "[text]": "prompt from",
    "[evals]": "temperature top_p samples loops python banks edits",
    "[evals.python]": "program sandbox seconds memory_mib",
    "[[evals.banks]]": "name source path ids size seed system max_tokens",
    "[[evals.edits]]": "name vector at alpha scale project_out positions random",
    "[activations]": "sites tier positions store max_tokens",
    "[probes]": "l2 keep_prefix controls",
    "[lens]": "top layers_for",
    "[steering]": "depths alphas raw_alphas random pairs prompts concepts",
    "[[steering.concepts]]": "source quarters",
    "[detection]": "prompts max_tokens temperature top_p alpha pushes l2 openings",
    "[published]": "credit differences figures",
    "concept": "positive negative subjects frames test_frames pairs",
}


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table or "top")
def test_a_misspelt_key_gets_the_right_one_in_every_table(tmp_path, table):
    """In capitals, and with its last two letters swapped."""
    file, head = ("size.toml", "") if table == "concept" else ("study.toml", table)
    missed = []
    for key in TABLES[table].split():
        for typed in sorted({key.upper(), key[:-2] + key[-1] + key[-2]} - {key}):
            message = complaint(tmp_path, {file: f"{head}\n{typed} = 1"}, file, f"{typed} = 1")
            if f"Did you mean `{key}`?" not in message:
                missed.append(typed)
    assert missed == []


@pytest.mark.parametrize(
    "table, key, typed, right",
    [
        ("[model]", "dtype", "BF16", "bf16"),
        ("[chat]", "thinking", "Off", "off"),
        ("[activations]", "store", "F32", "f32"),
        ("[activations]", "tier", "b", "B"),
        ("[activations]", "positions", "Reply", "reply"),
        ("[[evals.edits]]", "scale", "Token", "token"),
    ],
)
def test_a_word_in_another_case_is_shown_as_it_should_be(tmp_path, table, key, typed, right):
    changed = {"study.toml": f"{table}\n{key} = '{typed}'"}
    message = complaint(tmp_path, changed, "study.toml", key)
    assert re.search(rf"\b{right}\b", message), message


@pytest.mark.parametrize(
    "file, typed, right",
    [
        ("bank.csv", "GSM8K", "gsm8k"),
        ("bank.csv", "demo-maths", "demo-math"),
        ("size.toml", "sentimnet", "sentiment"),
    ],
)
def test_a_misspelt_built_in_source_gets_the_right_one(tmp_path, file, typed, right):
    message = refusal(*written(tmp_path, {"study.toml": STUDY.replace(file, typed)}))
    assert re.search(rf"\b{right}\b", message), message


REAL = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
REAL += ["float16", "float32", "float64", "longdouble"]
SEQ_ID = np.repeat(np.arange(8), 5)
STEERED = ["generate", "--model", OURO_TINY, "--device", "cpu", "--raw", "--prompt", "Hi"]
STEERED += ["--max-tokens", 12, "--at", "resid_mid.2", "--steer"]


def numbers(dtype, shape):
    """Over all of a whole type's range. Fractions have both signs, and bits that f32 lacks."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.normal(size=shape).astype(dtype) / 3
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    # With 24 bits each, so that no rounding to f32 is in doubt.
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    spare = max(8 * dtype.itemsize - 24, 0)
    return values >> spare << spare


def save(path, values, version=None):
    with path.open("wb") as file:
        np.lib.format.write_array(file, values, version)
    return path


@pytest.mark.parametrize("dtype", REAL)
def test_every_real_array_trains_the_probe_of_its_values(tmp_path, dtype):
    values = numbers(dtype, (40, 3, 4))
    np.savez(tmp_path / "meta.npz", seq_id=SEQ_ID)
    [expected] = lines("probe", save(tmp_path / "a.npy", values.astype("<f4")), "--no-controls")
    for ends, order, version in itertools.product("<>", "CF", [(1, 0), (2, 0), (3, 0)]):
        saved = values.astype(values.dtype.newbyteorder(ends), order=order)
        path = save(tmp_path / "a.npy", saved, version)
        assert lines("probe", path, "--no-controls") == [expected], (ends, order, version)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64", "longdouble"])
def test_a_vector_of_any_type_and_shape_pushes_as_far(tmp_path, dtype):
    """A probe standardises its features, and so would miss a wrong scale."""
    values = numbers(dtype, 64)
    expected = lines(*STEERED, save(tmp_path / "v.npy", values.astype("<f4")))
    assert expected != lines(*STEERED, save(tmp_path / "v.npy", values.astype("<f4") / 256))
    for ends, shape in zip("<><", [(64,), (1, 64), (64, 1, 1)], strict=True):
        saved = values.astype(values.dtype.newbyteorder(ends)).reshape(shape)
        assert lines(*STEERED, save(tmp_path / "v.NPY", saved)) == expected


@pytest.mark.parametrize("dtype", REAL[1:])
def test_every_real_column_of_an_archive_reads_alike(tmp_path, dtype):
    probe = ["probe", save(tmp_path / "a.npy", numbers("f4", (40, 3, 4))), "--no-controls"]
    pos = np.tile(np.arange(5), 8)
    columns = {"seq_id": 15 * SEQ_ID, "pos": pos, "token_id": np.where(pos < 2, 100, SEQ_ID)}
    np.savez(tmp_path / "meta.npz", **columns)
    [expected] = lines(*probe)
    assert expected["left_out_tokens"] == 16
    for ends, archive in itertools.product("<>", [np.savez, np.savez_compressed]):
        saved = {name: c.astype(np.dtype(dtype).newbyteorder(ends)) for name, c in columns.items()}
        archive(tmp_path / "meta.npz", **saved, bank=np.array(["sums"] * 40), note=np.array(None))
        assert lines(*probe) == [expected], (ends, archive)


@pytest.fixture(scope="module")
def viewer(tiny_run, tmp_path_factory):
    site = tmp_path_factory.mktemp("viewer") / "site"
    looplens("export", tiny_run, "--out", site)
    return site


@pytest.mark.parametrize(
    "dtype, order, version",
    [(">f2", "C", (2, 0)), (">i8", "C", (3, 0)), ("longdouble", "C", (1, 0)), ("<f4", "F", (1, 0))],
)
def test_the_browser_reads_what_the_command_line_does(
    page, viewer, tmp_path, dtype, order, version
):
    values = (4 * numbers("f8", (400, 3, 4)) + np.eye(3, 4)).astype(dtype, order=order)
    np.savez(tmp_path / "meta.npz", seq_id=np.repeat(np.arange(8), 50))
    [expected] = lines("probe", save(tmp_path / "a.npy", values.astype("<f4", order="C")))
    with hosting(viewer) as host:
        page.goto(f"{host.url}?run=nowhere#page=lab&train=1")
        page.get_by_label("Drop or pick").set_input_files(
            [save(tmp_path / "mine.npy", values, version), tmp_path / "meta.npz"]
        )
        problem = page.locator("div:has(> label.drop)").get_by_role("alert")
        chart = page.get_by_role("figure", name="Confusion")
        expect(problem.or_(chart)).to_be_visible(timeout=60_000)
        assert problem.all_text_contents() == []
        assert confusion(page) == [count for row in expected["confusion"] for count in row]


def header(text, length=None):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", length or len(text)) + text.encode()


def thrifty():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (2, 2))


@pytest.mark.parametrize(
    "content",
    [header("{", 2**32 - 1), header("{'descr': " + "[" * 40 + "]" * 40 + "}"), header("[" * 9000)],
    ids=["4 GiB long", "nested", "never closed"],
)
def test_an_outsized_array_header_is_refused_at_once(tmp_path, content):
    (tmp_path / "a.npy").write_bytes(content)
    message = refusal("probe", tmp_path / "a.npy", before=thrifty, env={"RAYON_NUM_THREADS": 1})
    assert "a.npy" in message and len(message) < 1000


def test_a_small_archive_of_a_vast_column_is_refused_at_once(tmp_path):
    rows, start = 1 << 28, io.BytesIO()
    np.lib.format.write_array_header_1_0(
        start, {"descr": "|i1", "fortran_order": False, "shape": (rows,)}
    )
    with (
        zipfile.ZipFile(tmp_path / "meta.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip,
        zip.open("seq_id.npy", "w") as column,
    ):
        column.writelines([start.getvalue(), *[bytes(1 << 20)] * (rows >> 20)])
    array = save(tmp_path / "a.npy", numbers("f4", (40, 3, 4)))
    assert "meta.npz" in refusal("probe", array, before=thrifty, env={"RAYON_NUM_THREADS": 1})


GREET = ["generate", "--prompt", "Hi", "--max-tokens", 4, "--model"]


def index_of(shards):
    return json.dumps({"weight_map": shards}).encode()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_cannot_name_a_shard_outside_its_model(tiny, is_absolute):
    outside = (tiny / "model.safetensors").rename(tiny.parent / "other.safetensors")
    shard = str(outside) if is_absolute else "../other.safetensors"
    (tiny / "model.safetensors.index.json").write_bytes(index_of({"model.norm.weight": shard}))
    assert shard in refusal(*GREET, tiny)


def test_a_downloaded_index_cannot_lead_outside_the_cache(hub):
    del hub.files["/lab/tiny/model.safetensors"]
    hub.files["/lab/tiny/model.safetensors.index.json"] = index_of({"a": "../../../../planted"})
    refusal(*GREET, "lab/tiny", env=hub.env)
    assert [path for path in hub.asked if "planted" in path] == []


def test_a_tensor_in_two_shards_is_refused_by_name(tiny):
    (tiny / "model.safetensors").rename(tiny / "a.safetensors")
    save_file({"model.norm.weight": np.zeros(64, "f4")}, tiny / "b.safetensors")
    shards = {"model.norm.weight": "a.safetensors", "lm_head.weight": "b.safetensors"}
    (tiny / "model.safetensors.index.json").write_bytes(index_of(shards))
    assert "model.norm.weight" in refusal(*GREET, tiny)


def test_a_clone_made_without_git_lfs_is_recognised(tiny):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 405082\n"
    (tiny / "model.safetensors").write_text(pointer)
    assert "git lfs pull" in refusal(*GREET, tiny)
