"""The GPU kernels: run through wgpu on Mesa's software Vulkan, and compiled for CUDA with NVRTC."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from conftest import array, lines, looplens, read_json, refusal
from oracle import OURO_TINY
from safetensors.numpy import load_file
from test_models import LLAMA, OURO

EXPECTED = read_json(OURO_TINY / "expected.json")
TENSORS = load_file(OURO_TINY / "expected.safetensors")
REFERENCE = ["--model", OURO_TINY, "--device", "wgpu", "--raw", "--prompt", EXPECTED["text"]]
NVIDIA = Path(__file__).parent.parent / "target" / "nvidia"


def by_loop(run, site):
    return array(run, site).swapaxes(0, 1)


def test_the_reference_values_in_f32(tmp_path):
    inside = [
        key.removeprefix("site.")
        for key in TENSORS
        if key.startswith("site.") and "probs" not in key
    ]
    sites = ",".join(
        ["resid.*", "loop_out", "logits", "exit_gate", *(f"{name}.1@2" for name in inside)]
    )
    looplens(
        "capture",
        *REFERENCE,
        "--dtype",
        "f32",
        "--store",
        "f32",
        "--sites",
        sites,
        "--out",
        tmp_path,
    )
    assert read_json(tmp_path / "run.json")["device"].startswith("wgpu")
    expected = {
        "loop_out": TENSORS["loop_out"],
        "logits": TENSORS["loop_logits"],
        "exit_gate": TENSORS["gate_logit"][..., None],
    }
    expected |= {f"resid.{k}": TENSORS["resid"][:, k] for k in range(4)}
    expected |= {f"{name}.1@2": TENSORS[f"site.{name}"][None] for name in inside}
    for site, values in expected.items():
        np.testing.assert_allclose(by_loop(tmp_path, site), values, atol=1e-3, rtol=0, err_msg=site)


@pytest.mark.parametrize("dtype, drift", [("f16", 0.06), ("bf16", 0.44)])
def test_sixteen_bits_drift_no_more_than_the_original(tmp_path, dtype, drift):
    looplens(
        "capture",
        *REFERENCE,
        "--dtype",
        dtype,
        "--store",
        "f32",
        "--sites",
        "logits",
        "--out",
        tmp_path,
    )
    np.testing.assert_allclose(
        by_loop(tmp_path, "logits"), TENSORS["loop_logits"], atol=drift, rtol=0
    )


def test_greedy_steered_and_sampled_replies(tmp_path):
    np.save(tmp_path / "u.npy", TENSORS["steer_vector"])
    generate = ["generate", *REFERENCE, "--dtype", "f32", "--max-tokens", 32]
    assert lines(*generate)[0]["ids"] == EXPECTED["greedy"]
    steer = ["--steer", tmp_path / "u.npy", "--at", "resid.2@2", "--alpha", 0.2, "--scale", "token"]
    assert lines(*generate, *steer)[0]["ids"] == EXPECTED["greedy_steered"]
    sampled = [*generate, "--temperature", 1.3, "--top-p", 0.8]
    assert lines(*sampled) == lines(*("cpu" if word == "wgpu" else word for word in sampled))


def test_an_overflow_is_an_error(tmp_path):
    np.save(tmp_path / "u.npy", np.full(64, 1e6))
    assert "NaN or infinite" in refusal(
        "generate", *REFERENCE, "--dtype", "f16", "--steer", tmp_path / "u.npy", "--at", "k.0"
    )


# 300,001 outputs need more than 65,535 cubes, and their 144 MB more than one buffer of 128 MiB.
HUGE = {
    "model_type": "llama",
    "vocab_size": 300_001,
    "hidden_size": 120,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    "config, options",
    [(OURO | {"hidden_size": 1030}, []), (LLAMA, ["--replay", "1..3"]), (HUGE, [])],
)
def test_every_kernel_agrees_with_the_cpu_on_awkward_sizes(tmp_path, config, options):
    model = oracle.write_checkpoint(tmp_path, config)
    [report] = lines("check", "--model", model, "--device", "wgpu", "--dtype", "f32", *options)
    assert report["device"].startswith("wgpu") and report["comparison"]["draws"] == 24
    assert (
        0 < max(difference["relative"] for difference in report["comparison"]["differences"]) < 1e-4
    )


def test_attention_over_many_pages_and_passes(tmp_path):
    model = oracle.write_checkpoint(tmp_path / "model", OURO)
    capture = [
        "capture",
        "--model",
        model,
        "--raw",
        "--prompt",
        "12 " * 200,
        "--dtype",
        "f32",
        "--store",
        "f32",
    ]
    looplens(*capture, "--device", "wgpu", "--sites", "loop_out", "--out", tmp_path / "run")
    ids = np.load(tmp_path / "run" / "activations" / "meta.npz")["token_id"]
    assert len(ids) > 512
    np.testing.assert_allclose(
        by_loop(tmp_path / "run", "loop_out"),
        oracle.forward(model, ids)["loop_out"],
        atol=1e-3,
        rtol=0,
    )


def test_decoding_replays_a_graph_of_few_launches():
    bench = [
        "bench",
        "--model",
        OURO_TINY,
        "--device",
        "wgpu",
        "--batches",
        "1,32",
        "--prompt-tokens",
        2,
        "--no-wavefront",
    ]
    for decode in lines(*bench, "--tokens", 8, "--repeats", 1, "--prefill", 0)[0]["decode"]:
        launches = decode["launches"]
        assert launches["replays"] >= launches["passes"] - 1 >= 8
        # Three layers, four loops; and per loop a gather, the last addition, the norm and a scatter.
        assert launches["kernels"] / launches["passes"] <= 12 * 9 + 4 * 4 + 7


def test_auto_never_takes_a_software_adapter_and_says_why():
    done = looplens(
        "generate",
        "--model",
        OURO_TINY,
        "--prompt",
        "Hi",
        "--max-tokens",
        1,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert "not cuda" in done.stderr and "llvmpipe" not in done.stderr


def test_with_no_gpu_libraries_the_cpu_runs_and_the_others_name_a_remedy():
    nothing = {
        "CUDA_VISIBLE_DEVICES": "",
        "VK_ICD_FILENAMES": "/none",
        "VK_DRIVER_FILES": "/none",
        "__EGL_VENDOR_LIBRARY_FILENAMES": "/none",
    }
    generate = ["generate", "--model", OURO_TINY, "--prompt", "Hi", "--max-tokens", 1]
    assert " on cpu" in looplens(*generate, env=nothing).stderr
    assert "NVIDIA driver" in refusal(*generate, "--device", "cuda", env=nothing)
    assert "Install its driver" in refusal(*generate, "--device", "wgpu", env=nothing)


@pytest.mark.parametrize(
    "major, wheels",
    [
        (12, ["nvidia-cuda-nvrtc-cu12==12.9.86", "nvidia-cuda-runtime-cu12==12.9.79"]),
        (13, ["nvidia-cuda-nvrtc==13.0.88", "nvidia-cuda-runtime==13.0.96"]),
    ],
)
def test_the_cuda_source_compiles_for_the_t4_and_the_h100(major, wheels):
    folder = NVIDIA / str(major)
    if not folder.exists():
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--target",
                folder,
                *wheels,
            ],
            check=True,
        )
    ctypes.CDLL(next(folder.rglob("libnvrtc-builtins.so.*")))
    nvrtc = ctypes.CDLL(next(folder.rglob(f"libnvrtc.so.{major}")))
    include = next(folder.rglob("cuda_fp16.h")).parent
    kernels = lines("check", "--cuda-source", 128)
    assert len(kernels) == 37
    for kernel in kernels:
        for architecture in ("sm_75", "sm_90"):
            program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
            nvrtc.nvrtcCreateProgram(
                ctypes.byref(program), kernel["source"].encode(), None, 0, None, None
            )
            options = [
                f"--gpu-architecture={architecture}".encode(),
                f"--include-path={include}".encode(),
            ]
            status = nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(*options))
            nvrtc.nvrtcGetProgramLog(program, log)
            assert status == 0, (kernel["kernel"], architecture, log.value.decode())
