"""Embeddings, reranking and the pipelines of transformers."""
