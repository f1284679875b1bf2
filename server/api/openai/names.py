"""Finds the model that an OpenAI request names: by its name, or by the Hugging Face id that it came from."""

from functools import lru_cache
from pathlib import Path

from v2serve.archives.origin import origin_of
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.errors import show
from v2serve.server.models.catalogue import Catalogue
from v2serve.server.models.model import Model


def find_model(catalogue: Catalogue, name: str) -> Model:
    if "/" not in name:  # no model's own name has one
        return catalogue.find(name)
    defaults = [model for model in catalogue.models if model is catalogue.default_of(model.name)]
    found = {model.name: model for model in defaults if _origin(model.source.path) == name}
    if len(found) == 1:
        return found.popitem()[1]
    if found and name.rpartition("/")[2] not in found:
        raise BadField("model", f"several models came from {show(name)}: name one of {show(sorted(found))}")
    return catalogue.find(name.rpartition("/")[2] if found else name)


def _origin(path: Path) -> str | None:
    try:
        return _read_origin(path, path.stat().st_mtime_ns)
    except OSError:
        return None


@lru_cache(4096)
def _read_origin(path: Path, changed_at: int) -> str | None:
    return origin_of(path)
