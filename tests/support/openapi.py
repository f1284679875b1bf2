"""Reads a server's description as a client would."""

import openapi_spec_validator
from jsonschema import Draft202012Validator

from .bodies import multipart


def send_examples(server):
    """Validates the description, and calls every route that has an example. Returns the answers by path and model."""
    document, answers = server.get("/openapi.json").json, {}
    openapi_spec_validator.validate(document)
    for path, methods in document["paths"].items():
        if "get" in methods:
            assert server.get(path).status == 200, path
            continue
        ((kind, content),) = methods["post"]["requestBody"]["content"].items()
        for model, example in content.get("examples", {}).items():
            sent, headers = example["value"], {"Content-Type": kind}
            Draft202012Validator(content["schema"]).validate(sent)
            if kind == "multipart/form-data":
                sent, headers = multipart(*((name, value.encode()) for name, value in sent.items()))
            answers[path, model] = answer = server.request("POST", path, sent, headers)
            assert answer.status == 200 and b'"error"' not in answer.body, (path, answer.body[:300])
            for reply_kind, reply in methods["post"]["responses"]["200"].get("content", {}).items():
                assert answer.headers["content-type"].startswith(reply_kind)
                if reply_kind == "application/json":
                    Draft202012Validator(reply["schema"]).validate(answer.json)
    return answers
