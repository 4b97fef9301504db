"""Choosing a device and a precision, on machines that these tests only pretend to be."""

import threading
from pathlib import Path

import pytest
import torch

from regraft import RegraftError
from regraft.networks.runtime.device import choose_device, choose_dtype
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.kernels import fast_kernels


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA fails")
def test_a_gpu_that_torch_lists_but_cannot_use_is_passed_over(monkeypatch, capsys):
    monkeypatch.undo()  # the other tests see no GPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert [choose_device().type, choose_device().type] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count("so the CPU does the work") == 1
    with pytest.raises(RegraftError, match="cannot use this machine's GPU"):
        choose_device("cuda")
    for name, value in {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RegraftError, match="cannot use this machine's GPU"):
        choose_device()


@pytest.mark.parametrize(
    ("vendor", "has_instructions", "has_amx", "expected"),
    [
        ("AuthenticAMD", True, False, torch.bfloat16),
        ("AuthenticAMD", False, False, torch.float32),
        ("GenuineIntel", True, True, torch.bfloat16),
        ("GenuineIntel", True, False, torch.float32),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_faster(monkeypatch, vendor, has_instructions, has_amx, expected):
    with monkeypatch.context() as machine:
        machine.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
        machine.setattr(torch.cpu, "_init_amx", lambda: has_amx)
        machine.setattr(Path, "read_text", lambda path: f"vendor_id\t: {vendor}\n")
        chosen = choose_dtype(torch.device("cpu"))
    assert chosen == expected


def test_on_mps_only_the_callers_thread_runs_the_network():
    inference = Inference(torch.device("mps"), torch.float32)
    threads = inference.run(torch.nn.Identity(), lambda batch: threading.get_ident(), range(3))
    assert list(threads) == [threading.get_ident()] * 3


def test_attention_in_16_bits_stays_close_to_exact_attention_where_the_keys_share_a_large_part(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    queries, keys, values = torch.randn(3, 2, 3, 50, 16).bfloat16()
    keys += 30
    exact = torch.nn.functional.scaled_dot_product_attention(queries.double(), keys.double(), values.double())
    with fast_kernels(torch.device("cpu"), torch.bfloat16):
        found = torch.nn.functional.scaled_dot_product_attention(queries, keys, values)
    torch.testing.assert_close(found.double(), exact, atol=0.03, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_to_many_tokens_has_the_values_and_gradients_of_exact_attention(dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    *given, gradient = torch.randn(4, 2, 3, 801, 8).bfloat16()  # the last chunk of queries is a short one
    exact_inputs, inputs = ([each.to(own).requires_grad_() for each in given] for own in (torch.double, dtype))
    exact = torch.nn.functional.scaled_dot_product_attention(*exact_inputs)
    with torch.autocast("cpu", torch.bfloat16), fast_kernels(torch.device("cpu"), torch.bfloat16):
        found = torch.nn.functional.scaled_dot_product_attention(*inputs)
    assert "ChunkedAttention" in found.grad_fn.name()
    ours = [found, *torch.autograd.grad(found, inputs, gradient.to(found.dtype))]
    theirs = [exact, *torch.autograd.grad(exact, exact_inputs, gradient.double())]
    for own, reference in zip(ours, theirs, strict=True):
        assert (own.double() - reference).norm() < 0.02 * reference.norm()
