"""How a request names its LoRA adapter, with vLLM's names."""

import os
from dataclasses import KW_ONLY, dataclass, field

import jaxllm._checks as check


@dataclass(unsafe_hash=True)
class LoRARequest:
    """An adapter in a PEFT folder or on the hub. As in vLLM, equal names make equal requests.

    The engine remembers what it read by `lora_int_id`, and `load_inplace` reads it again. Without
    a `lora_path`, it stands for what `add_lora` was given under that id.
    """

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str | os.PathLike[str] = field(default="", compare=False)
    load_inplace: bool = field(default=False, compare=False)
    _: KW_ONLY
    base_model_name: str | None = field(default=None, compare=False)  # only a label

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            check.refuse("lora_name", "a string", self.lora_name)
        self.lora_int_id = check.integer("lora_int_id", self.lora_int_id, 1)
        if not isinstance(self.lora_path, str | os.PathLike):
            advice = "a folder or a hub id (give an adapter in memory to add_lora, as weights=)"
            check.refuse("lora_path", advice, self.lora_path)
        self.lora_path = os.fspath(self.lora_path)
        self.load_inplace = check.flag("load_inplace", self.load_inplace)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
