"""What a model's own files and the flags say of its sampling, pooling and quantization."""
