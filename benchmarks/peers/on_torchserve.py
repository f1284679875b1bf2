"""A handler for the stock `kservev2` envelope, which hands over one request's inputs."""

import models

run = models.load()


def handle(data, context):
    return data and [run(item["data"]) for item in data]
