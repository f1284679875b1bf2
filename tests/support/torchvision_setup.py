"""torchvision, timm and captum, in a folder under build/ that only the tests which need them have on their path.

PyPI's torchvision does not import beside the CPU build of torch, but conda-forge's does. They stay out of .venv
because transformers imports more slowly with torchvision, and then chooses other image processors.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from support import ROOT

_FROM_PYPI = ("timm==1.0.32", "captum==0.9.0")
_LIBRARIES = ("libstdcxx", "libgcc", "libjpeg-turbo", "libpng", "libwebp-base", "giflib", "libzlib")
# torchvision 0.28 goes with torch 2.13.
_MINOR_VERSION_GAP = 15


def torchvision_environment():
    """Installs them at first use. Returns the environment for a process that can import them."""
    major, minor = sys.version_info[:2]
    version = f"0.{int(torch.__version__.split('.')[1]) + _MINOR_VERSION_GAP}"
    from_conda = (f"torchvision={version}.*=cpu_py{major}{minor}*", *_LIBRARIES)
    prefix = ROOT / "build/torchvision"
    packages, record = prefix / f"lib/python{major}.{minor}/site-packages", prefix / "installed.txt"
    wanted = "\n".join(from_conda + _FROM_PYPI)
    prefix.parent.mkdir(exist_ok=True)
    with FileLock(f"{prefix}.lock"):  # Two lanes of tests may need it at once.
        if not record.is_file() or record.read_text() != wanted:
            if not shutil.which("micromamba"):
                pytest.skip("needs micromamba, to install conda-forge's torchvision")
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ("--override-channels", "--channel", "conda-forge")
            subprocess.run(
                ["micromamba", "create", "-qy", "--prefix", prefix, *channel, "--no-deps", *from_conda], check=True
            )
            pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
            subprocess.run([*pip, "--target", packages, *_FROM_PYPI], check=True)
            record.write_text(wanted)
    paths = {"PYTHONPATH": packages, "LD_LIBRARY_PATH": prefix / "lib"}
    joined = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()}
    return os.environ | joined
