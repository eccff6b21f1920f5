"""One encoder-decoder for every model family, its KV cache and its linear kernels."""
