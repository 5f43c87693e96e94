"""The device's slots for LoRA adapters: where they lie, and how an adapter gets into one."""
