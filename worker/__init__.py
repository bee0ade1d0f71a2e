"""Running one step on a device."""

import os

# Where accelerate is installed, transformers would import torch_xla through it. On a TPU host that
# import changes libtpu's flags, so only `backend/compilation/tracing.py` may make it.
os.environ.setdefault("USE_TORCH_XLA", "0")
