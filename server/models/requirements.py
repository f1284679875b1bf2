"""Installs an archive's `requirements.txt` into scratch space."""

import asyncio
import hashlib
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from v2serve.server.pool.backend import LoadError
from v2serve.server.pool.children import Children

_SERVERS_PACKAGES = "server.pth"
# The last two hold the paths of one installation.
_NOT_COMPARED = (_SERVERS_PACKAGES, "RECORD", "direct_url.json")


class Installation:
    """A virtual environment that sees what v2serve's has, so that pip does not fetch torch a second time."""

    def __init__(self, requirements: Path, target: Path) -> None:
        venv.create(target, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
        (self.packages / _SERVERS_PACKAGES).write_text("\n".join(site.getsitepackages()))
        self.log = target / "pip.log"
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", str(target / "bin/python")]
        self.command = [*pip, "install", "--no-cache-dir", "-r", str(requirements)]
        """Run it in the model's folder, with its output in `log`."""
        self._name = requirements.name

    def failure(self) -> str:
        last_lines = " ".join(self.log.read_text(errors="replace").splitlines()[-3:])
        return f"pip could not install {self._name}: {last_lines}"

    def digest(self) -> str:
        """Identifies the files that pip has added. Empty if there are none. A wheel's own hashes may be wrong."""
        lines = []
        for path in sorted(self.packages.rglob("*")):
            if path.is_file() and path.name not in _NOT_COMPARED and path.parent.name != "__pycache__":
                with path.open("rb") as file:
                    lines.append((str(path.relative_to(self.packages)), hashlib.file_digest(file, "sha256").digest()))
        return hashlib.sha256(ascii(lines).encode()).hexdigest()[:32] if lines else ""


async def install_requirements(requirements: Path, target: Path, children: Children) -> Path | None:
    """Returns the folder of packages, or None if the server has them all. `target` is used meanwhile.

    Models with the same packages get the same folder, and so share a fork server.
    """
    installation = await asyncio.to_thread(Installation, requirements, target)
    with installation.log.open("wb") as output:
        pip = children.spawn(installation.command, cwd=requirements.parent, stdout=output, stderr=subprocess.STDOUT)
    try:
        status = await pip.wait()
    finally:
        await pip.end()
    if status:
        raise LoadError(installation.failure())
    digest = await asyncio.to_thread(installation.digest)
    if not digest:
        return None
    packages = children.scratch / f"packages-{digest}"
    if packages.exists():
        await asyncio.to_thread(shutil.rmtree, installation.packages)
    else:
        installation.packages.rename(packages)
    return packages
