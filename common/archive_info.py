"""`v2serve.json`: what an archive says about itself. Both `pack` and the worker use it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .worker_config import WorkerConfig

INFO_FILE = "v2serve.json"
BATCH_CHECK_FILE = "v2serve-batch-check.json"
FORMAT_VERSION = 1
READY_MADE = ("module", "embedding", "pipeline", "generation", "image", "detection", "rerank", "speech")


@dataclass(frozen=True)
class ArchiveInfo:
    handler: str
    """A ready-made kind, FILE.py or FILE.py:NAME."""
    filled_in: list[str] = field(default_factory=list)
    """The YAML's keys that `pack` wrote for TorchServe's sake, not the user."""
    batch_multi_input: bool = False
    serving: WorkerConfig | None = None
    """An archive never holds this. The server adds it to its private copy, for the worker."""
    trust_remote_code: bool = False
    """Whether the model's files may run code as they load."""

    @classmethod
    def read(cls, model_dir: Path) -> "ArchiveInfo":
        return cls.parse((model_dir / INFO_FILE).read_text(encoding="utf-8"))

    @classmethod
    def parse(cls, text: str) -> "ArchiveInfo":
        try:
            values = json.loads(text)
            version = values.pop("format")
            if version == FORMAT_VERSION:
                # Before 0.2.0 `pack` loaded a module's file in full, and did not store this.
                values.setdefault("trust_remote_code", values.get("handler") == "module")
                serving = values.pop("serving", None)
                info = cls(**values, serving=WorkerConfig(**serving) if serving else None)
                if (type(info.handler), type(info.filled_in), type(info.trust_remote_code)) == (str, list, bool):
                    return info
                raise TypeError("a value has the wrong type")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{INFO_FILE} is damaged: {error}") from None
        raise ValueError(
            f"the archive has format {version!r}, and this v2serve reads {FORMAT_VERSION}: upgrade v2serve"
        )

    def dumps(self) -> str:
        optional = ("serving",) if self.handler == "module" else ("serving", "trust_remote_code")
        values = {key: value for key, value in asdict(self).items() if value or key not in optional}
        return json.dumps({"format": FORMAT_VERSION, **values}, indent=2) + "\n"
