"""LoRA adapters, read from PEFT's folders or from a trainer's memory."""
