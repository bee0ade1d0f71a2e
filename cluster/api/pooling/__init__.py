"""OpenAI's route for embeddings, and vLLM's for reranking and scoring."""
