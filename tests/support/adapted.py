"""A small model with several adapters on disk, and PEFT's answers for each."""

from functools import partial

import jax.numpy as jnp
import peft

from jaxllm import LoRARequest
from tests.support.adapters import make_adapter
from tests.support.helpers import (
    assert_matches,
    edit_json,
    greedy,
    reference_logprobs,
    small_engine,
)
from tests.support.scripted import save_tokenizer

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
LORA |= {"enable_lora_embedding_modules": True}
FIELDS = {
    "plain": {},
    "ends": {"kinds": ("projections", "embedding", "head"), "r": 8},
    "dora": {"use_dora": True},
}


class Adapted:
    """`requests` and `oracles` are by the names in `FIELDS`, and None is the base."""

    def __init__(self, root, base, fields=FIELDS):
        """The adapters' values do not depend on the base's."""
        self.folder, self.base = root / "base", base
        self.base.save_pretrained(self.folder)
        save_tokenizer(self.folder)
        edit_json(self.folder / "tokenizer_config.json", eos_token=...)
        self.requests, self.oracles = {None: None}, {None: self.base}
        for id_, (name, own) in enumerate(fields.items(), start=1):
            self.oracles[name] = make_adapter(self.base, root / name, id_, **own)
            self.requests[name] = LoRARequest(name, id_, root / name)
        self.every = list(self.requests.values())

    def engine(self, **keywords):
        return small_engine(self.folder, **LORA | keywords)

    def assert_right(self, outputs, name=..., is_greedy=True):
        """Each by the adapter that it names, unless `name` says which."""
        assert outputs
        for output in outputs:
            own = (output.lora_request and output.lora_request.name) if name is ... else name
            assert_matches([output], partial(reference_logprobs, self.oracles[own]), is_greedy)

    def on_device(self, name):
        """As a trainer in JAX has it: new arrays, and their config."""
        model = self.oracles[name]
        tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        arrays = {key: jnp.array(x.numpy()) for key, x in tensors.items()}
        return arrays, model.peft_config["default"].to_dict()


def run(llm, prompts, lora_request, params=None):
    return llm.generate(prompts, params or greedy(6), use_tqdm=False, lora_request=lora_request)


def remove_all(llm):
    for id_ in llm.list_loras():
        llm.remove_lora(id_)
