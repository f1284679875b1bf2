"""`torch.compile` needs a compiler, but looks for one only at the first forward, which may be a client's."""

import functools
import importlib
import os
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


@contextmanager
def checking_for_a_compiler(model_dir: Path, on_gpu: bool) -> Iterator[None]:
    """Around a load. Libraries compile functions that may never run, so only a handler's own calls count."""
    compile_, problems = torch.compile, []

    @functools.wraps(compile_)
    def checked(*arguments: Any, **options: Any) -> Any:
        is_inductor = options.get("backend") in (None, "inductor") and not options.get("disable")
        if is_inductor and _is_asked_by_a_handler(model_dir) and (missing := _missing_compiler(on_gpu)):
            problems.append(
                RuntimeError(
                    f"the model asks for torch.compile, but there is no {missing}, or do not compile the model"
                )
            )
            raise problems[0]
        return compile_(*arguments, **options)

    torch.compile = checked
    try:
        yield
    finally:
        torch.compile = compile_
    if problems:  # TorchServe's BaseHandler swallows it
        raise problems[0]


def is_failure_to_compile(error: BaseException | None) -> bool:
    """As when the compiler is there, but Python's headers are not."""
    return error is not None and any(kind.__name__ == "BackendCompilerFailed" for kind in type(error).__mro__)


def _is_asked_by_a_handler(model_dir: Path) -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("torch."):  # as in Module.compile
            is_own = Path(frame.f_globals.get("__file__") or "").is_relative_to(model_dir)
            return is_own or module.startswith(("v2serve.", "ts."))
    return False


def _missing_compiler(on_gpu: bool) -> str:
    config = importlib.import_module("torch._dynamo").config
    if config.suppress_errors or config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return ""
    if on_gpu:  # Triton builds each kernel's launcher
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return "" if any(map(shutil.which, names)) else f"C compiler ({names[0]}): install one, or name it in CC"
    wanted = importlib.import_module("torch._inductor.config").cpp.cxx
    names = [wanted] if isinstance(wanted, str) else list(filter(None, wanted))
    return "" if any(map(shutil.which, names)) else f"C++ compiler ({names[0]}): install one, or name it in CXX"
