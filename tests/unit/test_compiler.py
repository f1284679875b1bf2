"""Whose `torch.compile` stops a load on a machine with no compiler. test_store.py shows it in a server."""

import contextlib
import runpy

import pytest
import torch
import torch._inductor.config

from v2serve.handlers.compiler import checking_for_a_compiler, is_failure_to_compile


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")

    def run(code, folder=tmp_path, on_gpu=False):
        (tmp_path / "h.py").write_text(code)
        with checking_for_a_compiler(folder, on_gpu):
            return runpy.run_path(str(tmp_path / "h.py"), {"torch": torch, "contextlib": contextlib})

    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        yield run


@pytest.mark.parametrize(
    "code",
    [
        "torch.compile(abs)",
        "torch.nn.ReLU().compile()",
        "@torch.compile(mode='max-autotune')\ndef f(x): return x",
        "with contextlib.suppress(Exception): torch.compile(abs)",
    ],
)
def test_a_handlers_own_call_fails_the_load(load, code):
    before = torch.compile
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler \(no-such-compiler\).*CXX"):
        load(code)
    with pytest.raises(RuntimeError, match=r"no C compiler \(no-such-cc\)"):
        load(code, on_gpu=True)
    assert torch.compile is before


def test_what_needs_no_compiler_loads(load, tmp_path):
    assert load("f = torch.compile(lambda x: x + 1, backend='eager')")["f"](torch.ones(1)) == 2
    load("torch.compile(abs, disable=True)")
    load("torch.compile(abs)", folder=tmp_path / "elsewhere")  # a library's


def test_a_failure_of_the_compiler_is_told_from_one_of_the_input():
    def broken(graph, inputs):
        raise OSError("Python.h: No such file or directory")

    with pytest.raises(Exception, match=r"Python\.h") as failure:
        torch.compile(lambda x: x * 2, backend=broken)(torch.ones(1))
    assert is_failure_to_compile(failure.value) and not is_failure_to_compile(RuntimeError("shapes differ"))
