"""What a machine with torch and transformers, but no network, lacks. `make gpu-kit` gathers it on one that has.

This module imports only the standard library.
"""

import argparse
import importlib.metadata
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build" / "gpu-kit.tar.xz"
_FOLDERS = ("common", "envelopes", "batching", "runtime", "handlers", "archives", "scoring", "server", "cli")
_FOR_THE_CHECK = ("Pillow", "soundfile", "soxr", "pytest", "pytest-timeout", "hypothesis")
_PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)]


def gather(python: str, without: list[str]) -> None:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    light = [need for need in declared if not re.match(r"(torch|numpy)\b[^-]", need)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={python}"]
        pip += [*_PLATFORMS, "--platform=manylinux2014_x86_64"]
        subprocess.run(
            [*pip, "-d", folder / "ours", "-c", ROOT / "constraints.txt", *light, *_FOR_THE_CHECK], check=True
        )
        subprocess.run([*pip, "-d", folder / "peer", "--no-deps", "nvidia-pytriton==0.7.0", "numpy<2"], check=True)
        left_out = {_normalized(name) for name in ("numpy", *without)}
        for wheel in (folder / "ours").iterdir():
            name = _normalized(wheel.name.partition("-")[0])
            if name not in left_out:
                _unzip(wheel, folder / "kit/packages" / name, r"ts/frontend/")
        for wheel in (folder / "peer").iterdir():
            _unzip(wheel, folder / "kit/triton", rf".*(python_backend_stubs/(?!{python}/)|libpython3|/tests/)")
        home = folder / "kit/triton/pytriton/tritonserver"
        shutil.move(home / f"python_backend_stubs/{python}/triton_python_backend_stub", home / "backends/python")
        for program in (home / "bin/tritonserver", home / "backends/python/triton_python_backend_stub"):
            program.chmod(0o755)
        KIT.parent.mkdir(exist_ok=True)
        subprocess.run(["tar", "-c", "-I", "xz -T0", "-f", KIT, "-C", folder / "kit", "."], check=True)
    print(f"wrote {KIT} ({KIT.stat().st_size / 1e6:.0f} MB)")


def unpack(folder: Path) -> tuple[list[Path], Path | None]:
    """Returns the folders that Python needs on its path, and an environment that holds Triton if there is a kit."""
    (folder / "v2serve").mkdir()
    for name in _FOLDERS:
        (folder / "v2serve" / name).symlink_to(ROOT / name)
    for file in (ROOT / "python_api").glob("*.py"):
        (folder / "v2serve" / file.name).symlink_to(file)
    if not KIT.exists():
        return [folder], None
    subprocess.run(["tar", "-xf", KIT, "-C", folder], check=True)
    installed = {_normalized(package.name) for package in importlib.metadata.distributions()}
    lacking = [package for package in (folder / "packages").iterdir() if package.name not in installed]
    # Triton needs an old numpy, and takes its packages from the first python3 on the PATH.
    venv.create(folder / "peer", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "peer")}))
    packages.rmdir()
    (folder / "triton").rename(packages)
    (packages / "machine.pth").write_text("\n".join(map(str, [*site.getsitepackages(), *lacking])))
    return [folder, *lacking], folder / "peer"


def _normalized(name: str) -> str:
    return re.sub(r"[-.]", "_", name.lower())


def _unzip(wheel: Path, target: Path, unwanted: str) -> None:
    with zipfile.ZipFile(wheel) as opened:
        opened.extractall(target, [name for name in opened.namelist() if not re.match(unwanted, name)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sysconfig.get_python_version(), help="that machine's, like 3.12")
    parser.add_argument("--without", nargs="*", default=[], help="packages that it has, for a smaller kit")
    gather(**vars(parser.parse_args()))
