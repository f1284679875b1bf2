"""For `--batch-multi-input`: each item is a request's list of inputs."""


def handle(data, context):
    return data and [{"sum": left["data"][0] + right["data"][0], "company": len(data)} for left, right in data]
