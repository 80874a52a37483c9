"""Text generation: tokenizers, chat templates, sampling, conversations and batches."""
