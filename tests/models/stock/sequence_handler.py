"""Adds up each sequence's numbers, for `sequenceBatching`."""

totals = {}


def handle(data, context):
    if data is None:
        return None
    results = []
    for index, row in enumerate(data):
        name = context.get_sequence_id(index)
        totals[name] = totals.get(name, 0) + int(row.get("data") or row.get("body"))
        context.set_response_header(index, context.header_key_sequence_id, name)
        results.append(totals[name])
    return results
