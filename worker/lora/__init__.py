"""LoRA adapters: their files, their copies in host memory, and their slots on the device."""
