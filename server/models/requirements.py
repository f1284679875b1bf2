"""Installs an archive's `requirements.txt` into scratch space."""

import asyncio
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from v2serve.server.pool.backend import LoadError
from v2serve.server.pool.children import Children


async def install_requirements(requirements: Path, target: Path, children: Children) -> Path:
    """Returns the folder of packages. pip sees what the server has, so it does not fetch torch a second time."""
    await asyncio.to_thread(venv.create, target, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    (packages / "server.pth").write_text("\n".join(site.getsitepackages()))
    log = target / "pip.log"
    pip_install = [sys.executable, "-m", "pip", "--python", str(target / "bin/python"), "install", "--no-cache-dir"]
    with log.open("wb") as output:
        pip = children.spawn(
            [*pip_install, "-r", requirements], cwd=requirements.parent, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        status = await pip.wait()
    finally:
        await pip.end()
    if status:
        last_lines = " ".join(log.read_text(errors="replace").splitlines()[-3:])
        raise LoadError(f"pip could not install {requirements.name}: {last_lines}")
    return packages
