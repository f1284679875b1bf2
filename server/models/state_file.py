"""Keeps operators' choices across restarts, in one small file for each store."""

import asyncio
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import platformdirs

from v2serve.archives.paths import real_path
from v2serve.archives.upload import MODELS_FOLDER
from v2serve.server.options import Options, StartError

from .choices import NOTHING_CHOSEN, Choice, Edit, Record

logger = logging.getLogger("v2serve")

FORMAT = 1
_LOCK_SECONDS = 5
# This is read on import. Later, `suit_any_user` may point HOME at a scratch folder, which no restart would find.
try:
    _USERS_FOLDER: Path | None = platformdirs.user_state_path("v2serve")
except RuntimeError:  # The user has no home.
    _USERS_FOLDER = None


class StateError(Exception):
    """The file cannot be read or written. The message says why."""


class _Header(msgspec.Struct):
    format: int


class _Contents(Record, frozen=True):
    format: int
    store: str
    """The store's path is here only for people who look for its file."""
    models: dict[str, Choice]


class StateFile:
    """Servers on one store share it. Each reads it at its start, and then writes only its own changes."""

    def __init__(self, folder: Path, store: Path) -> None:
        store = real_path(store)
        top = store.parent if store.name == MODELS_FOLDER else store  # Either path names the same store.
        self.path = folder.absolute() / f"store-{hashlib.sha256(bytes(top)).hexdigest()[:16]}.json"
        self._store = bytes(store).decode(errors="replace")

    def read(self) -> dict[str, Choice]:
        try:
            text = self.path.read_bytes()
            found = msgspec.json.decode(text, type=_Header).format
            if found > FORMAT:
                raise StateError(f"it has format {found}, and this v2serve reads only format {FORMAT}: upgrade v2serve")
            if found != FORMAT:
                raise ValueError(f"there is no format {found}")
            return msgspec.json.decode(text, type=_Contents).models
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise StateError(f"it cannot be read ({error.strerror}): let this user read it") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StateError(f"it is damaged ({error}): mend it") from None

    def change(self, name: str, edit: Edit) -> None:
        """Returns once the change is on the disk. A crash leaves the old file or the new one, never a part."""
        if not os.path.exists(self.path) and edit(NOTHING_CHOSEN) == NOTHING_CHOSEN:
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._locked():
                before = self.read()
                models = _edited(before, name, edit)
                if models != before:
                    self._write(msgspec.json.format(msgspec.json.encode(_Contents(FORMAT, self._store, models))))
        except OSError as error:
            raise StateError(f"it cannot be written ({error.strerror}): name another folder with --state-dir") from None
        except UnicodeError:
            raise StateError("it holds only UTF-8: rename the archive") from None

    def _write(self, text: bytes) -> None:
        draft = self.path.with_suffix(".new")
        with draft.open("wb") as file:
            file.write(text + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        give_up = time.monotonic() + _LOCK_SECONDS
        with self.path.with_suffix(".lock").open("ab") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > give_up:
                        raise StateError("another server holds its lock: repeat the call") from None
                    time.sleep(0.01)
            yield


class Pins:
    """The choices that this server follows, by the model's name."""

    def __init__(self, options: Options) -> None:
        self.choices: dict[str, Choice] = {}
        self.file: StateFile | None = None
        self._options = options
        self._unsaved: dict[str, str] = {}
        self._writing = asyncio.Lock()

    def open(self, store: Path) -> None:
        """Raises StartError, since a start without the choices could serve a version that was rolled back."""
        given = self._options.state_dir
        folder = given or _USERS_FOLDER
        if self._options.no_config_snapshots or folder is None or not (given or folder.is_absolute()):
            return
        if given and real_path(given).is_relative_to(real_path(store)):
            raise StartError(f"--state-dir {given} is inside the model store, which is only read: name another folder")
        self.file = StateFile(folder, store)
        if not given and not os.path.lexists(self.file.path):  # HOME may be another user's, and unreadable.
            return
        try:
            self.choices = self.file.read()
        except StateError as error:
            raise StartError(
                f"the state file {self.file.path} holds operators' changes to this store's models, but {error}, "
                "delete it to forget them, or start with --ncs to ignore them"
            ) from None

    def of(self, name: str) -> Choice:
        return self.choices.get(name, NOTHING_CHOSEN)

    async def keep(self, name: str, edit: Edit) -> None:
        """If the file cannot be written, the choice holds until the server stops, and `notes` says so."""
        self.choices = _edited(self.choices, name, edit)
        if self._options.no_config_snapshots:
            return
        choice = self.of(name)
        async with self._writing:
            # After a failed write, the file lacks more than this edit.
            problem = await self._save(name, (lambda _: choice) if name in self._unsaved else edit)
            self._unsaved.pop(name, None)
            if problem:
                self._unsaved[name] = f"this change will not last past a restart: {problem}"
                logger.warning("model %s: %s", name, self._unsaved[name])

    def notes(self, name: str) -> dict[str, str]:
        """The fields that the reply to a change gains."""
        return {"warning": self._unsaved[name]} if name in self._unsaved else {}

    async def _save(self, name: str, edit: Edit) -> str:
        """Returns the problem, if there is one."""
        if self.file is None:
            is_needed = self.of(name) != NOTHING_CHOSEN
            return "the server's user has no home: name a folder with --state-dir" if is_needed else ""
        try:
            await asyncio.to_thread(self.file.change, name, edit)
        except StateError as error:
            return f"the state file is {self.file.path}, and {error}"
        return ""


def _edited(choices: dict[str, Choice], name: str, edit: Edit) -> dict[str, Choice]:
    edited = choices | {name: edit(choices.get(name, NOTHING_CHOSEN))}
    return {model: choice for model, choice in sorted(edited.items()) if choice != NOTHING_CHOSEN}
