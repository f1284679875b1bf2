"""What keeps a loaded model from being forked, tried in this process."""

import fcntl
import mmap
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from v2serve.server.worker.descendants import has_descendants
from v2serve.server.worker.fork_safety import Resources
from v2serve.server.worker.kept_state import KeptState

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers share weights only on Linux")


def locked(path):
    file = path.open()
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda path: path.open("rb"), ""),
        (lambda path: mmap.mmap(-1, 4096, mmap.MAP_PRIVATE), ""),
        (lambda path: path.open("a"), "data"),
        (locked, "data"),
        (lambda path: socket.socket(socket.AF_UNIX), "socket"),
        (lambda path: mmap.mmap(-1, 4096), "shared memory"),
    ],
)
def test_only_files_that_are_read_and_private_memory_may_be_forked(tmp_path, make, named):
    (tmp_path / "data").write_text("data")
    resources = Resources()
    with make(tmp_path / "data"):
        obstacle = resources.obstacle()
    assert named in obstacle and bool(obstacle) == bool(named)


def test_a_thread_is_an_obstacle_until_it_ends():
    resources, done = Resources(), threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        assert resources.obstacle() == "a thread running"
    finally:
        done.set()
    assert not resources.obstacle()


def test_a_subprocess_is_found():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True):
        assert has_descendants()


@pytest.mark.parametrize(
    ("keep", "named"),
    [
        (lambda _: [torch.nn.Linear(2, 2), np.ones(3), random.random, np.random.rand, random.SystemRandom()], ""),
        (lambda _: Path(tempfile.gettempdir(), "written-down"), ""),
        (lambda _: {"deep": [np.random.default_rng()]}, "random generator"),
        (lambda _: random.Random().random, "random generator"),
        (lambda _: torch.Generator(), "random generator"),
        (lambda stack: Path(stack.enter_context(tempfile.TemporaryDirectory()), "input.wav"), "temporary path"),
        (lambda _: os.getpid(), "process id"),
        (lambda _: f"worker-{os.getpid()}.wav", "process id"),
        (lambda _: uuid.uuid4().hex, "UUID"),
    ],
)
@pytest.mark.parametrize("is_global", [False, True])
def test_what_is_meant_to_differ_between_workers_is_found(tmp_path, monkeypatch, keep, named, is_global):
    (tmp_path / "mine.py").write_text(f"import uuid; from os import getpid; '{tempfile.gettempdir()}/written-down'")
    module = ModuleType("mine")
    module.__file__ = str(tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, "mine", module)
    state, handler = KeptState(tmp_path), type("Handler", (), {})()
    with ExitStack() as stack:
        (module if is_global else handler).kept = keep(stack)
        obstacle = state.obstacle(handler)
    assert named in obstacle and bool(obstacle) == bool(named)


@pytest.mark.parametrize(
    ("source", "draws"),
    [
        ("class H:\n  def load(self): self.id = random.randint(0, 9)", True),
        ("TOKEN = secrets.token_hex()", True),
        ("def initialize(): return uuid.uuid4().hex[:8]", True),
        ("class H:\n  def load(self): self.set_up()\n  def set_up(self): self.set_up(random.random())", True),
        ("def load(): return tempfile.mkdtemp(dir='/dev/shm')", True),
        ("def load():\n  with tempfile.TemporaryDirectory(): pass", False),
        ("def load(): random.seed(0); return random.random()", False),
        ("def load(): return np.random.rand(9), torch.rand(9), lambda: random.random()", False),
        ("def forward(): return random.random()", False),
    ],
)
def test_a_value_that_the_load_draws_is_meant_to_differ(tmp_path, monkeypatch, source, draws):
    (tmp_path / "mine.py").write_text(source)
    module = ModuleType("mine")
    module.__file__ = str(tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, "mine", module)
    assert KeptState(tmp_path).obstacle(None) == ("a value drawn at random" if draws else "")
