"""A model of the test workflows. It answers with its name, its batch size and its row."""


def handle(data, context):
    if data is None:
        return None
    limit = context.system_properties["batch_size"]
    rows = [{name: value.decode() for name, value in sorted(row.items())} for row in data]
    return [{"model": context.model_name, "batch_size": limit, "row": row} for row in rows]
