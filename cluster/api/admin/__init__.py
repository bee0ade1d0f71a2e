"""The routes that change a running server: those of vLLM, and SGLang's update of the weights."""
