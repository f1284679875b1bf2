"""Finds the model for a request that names none, as TEI's clients send. It loads no model to do so."""

from v2serve.common.archive_info import READY_MADE
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.codecs.openai.embeddings import is_embedder
from v2serve.envelopes.codecs.openai.rerank import is_reranker
from v2serve.envelopes.errors import Kind, V2Error, show
from v2serve.server.models.catalogue import Catalogue
from v2serve.server.models.model import Model

_KINDS = {"embedding": ("embedding model", is_embedder), "rerank": ("reranker", is_reranker)}


def only_model(catalogue: Catalogue, *kinds: str) -> Model:
    """The one model of the first of these ready-made kinds that the server has."""
    models = [model for model in catalogue.models if model is catalogue.default_of(model.name)]
    for kind in kinds:
        noun, fits = _KINDS[kind]
        found = [model for model in models if (fits(model.info) if model.info else model.handler == kind)]
        if len(found) == 1:
            return found[0]
        if found:
            names = show([model.name for model in found])
            cure = f'send the field "model", or end the URL of the server with /tei/{found[0].name}'
            raise BadField("model", f"the server has the {noun}s {names}: to choose one, {cure}")
    unknown = [model for model in models if not model.info and model.handler not in READY_MADE]
    if len(unknown) == 1 or (unknown and not unknown[0].instance):
        return unknown[0]  # it may be the one, or says why it is not ready
    if not (models or catalogue.ready):
        raise V2Error(Kind.UNAVAILABLE, "the server is starting or stopping")
    nouns = " or ".join(_KINDS[kind][0] for kind in kinds)
    raise BadField("model", f'expected "model" as the name of a model, as the server has loaded no {nouns}')
