"""Search in two steps: embeddings find the candidates, and a reranker puts them in order.

pip install openai cohere
v2serve pack embed --handler embedding --model sentence-transformers/all-MiniLM-L6-v2
v2serve pack rerank --handler rerank --model cross-encoder/ms-marco-MiniLM-L6-v2
v2serve start &
python examples/search/search.py "How many people live in Oslo?"
"""

import argparse

import cohere
import numpy as np
import openai

DOCUMENTS = [
    "Many people live in Oslo for its forests and its fjord.",
    "Oslo has a population of about 720,000.",
    "Bergen is known for its rain and its wooden wharf.",
    "Stockholm is home to about a million people.",
    "A sourdough loaf needs a day to rise.",
    "Cats sleep for up to sixteen hours a day.",
    "The night train from Oslo reaches Trondheim by morning.",
    "Octopuses have three hearts.",
]


def search(url: str, query: str, candidates: int = 4, results: int = 2) -> list[tuple[float, str]]:
    def embed(texts: list[str], prompt_name: str) -> np.ndarray:
        # MiniLM has no prompts, so these change nothing. A model that was saved with them needs them.
        reply = embedder.embeddings.create(model="embed", input=texts, extra_body={"prompt_name": prompt_name})
        return np.array([item.embedding for item in reply.data])

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as embedder:
        similarities = embed(DOCUMENTS, "document") @ embed([query], "query")[0]
    near = [DOCUMENTS[index] for index in np.argsort(-similarities)[:candidates]]

    with cohere.ClientV2(base_url=url, api_key="unused") as reranker:
        ranking = reranker.rerank(model="rerank", query=query, documents=near, top_n=results)
    return [(result.relevance_score, near[result.index]) for result in ranking.results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("query")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()
    for score, document in search(arguments.url, arguments.query):
        print(f"{score:.3f}  {document}")
