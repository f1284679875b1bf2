"""OpenAI's API, and the rerank routes that go with it."""
