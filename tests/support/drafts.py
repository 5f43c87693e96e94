"""Random draft heads for small targets: their published files, and an oracle for each.

An oracle keeps no cache. It computes a whole sequence again for every draft, with transformers'
classes where it has them, and otherwise in plain torch around its attention and norms.
"""

import copy
import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock

from tests.support.families import FULL, SLIDING, VARIANTS, VOCAB_SIZE, make_reference, randomize

NUM_DRAFTS = 3
HIDDEN_SIZE, DRAFT_VOCAB_SIZE = 48, 100
_LAYER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 56,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 2048,
}


class Oracle(nn.Module):
    """`config` is the target's. `draft_fields` is the draft's config.json, if it has one."""

    method, draft_fields = "", None

    def __init__(self, target):
        super().__init__()
        vars(self)["target"], self.config = target, target.config  # no part of the state
        self.device = target.device

    def tensors(self):
        """By their published names."""
        return self.state_dict()

    def save(self, folder):
        """Writes the target to `folder`, and returns the `speculative_config` for it."""
        self.target.save_pretrained(folder)
        tensors = {name: x.detach().clone() for name, x in self.tensors().items()}
        config = {"method": self.method, "num_speculative_tokens": NUM_DRAFTS}
        if self.draft_fields is None:
            path = folder / "model.safetensors"
            save_file({k: x.clone() for k, x in load_file(path).items()} | tensors, path)
            return config
        (own := folder / "the-draft").mkdir()
        (own / "config.json").write_text(json.dumps(self.draft_fields))
        save_file(tensors, own / "model.safetensors")
        return config | {"model": str(own)}

    @torch.no_grad()
    def logits(self, token_ids, drafts):
        """`[draft, vocab]`, each given the drafts before it. Unscored tokens have -inf."""
        decoder, residuals = self.target.get_decoder(), []
        norm = decoder.norm if hasattr(decoder, "norm") else decoder.norm_f
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0]))
            for module in (*decoder.layers, norm)
        ]
        ids = torch.tensor([[*token_ids, *drafts]])
        out = decoder(ids[:, : len(token_ids) - 1], use_cache=False, return_shared_kv_states=True)
        for hook in hooks:
            hook.remove()
        return self._logits(ids, residuals, out).numpy()

    def _chain(self, ids, features, run):
        """`run` gives logits and next features for tokens beside the features before them."""
        rows = []
        while features.shape[1] < ids.shape[1] - 1:
            logits, guessed = run(ids[:, 1 : features.shape[1] + 1], features)
            rows.append(logits[0, -1])
            features = torch.cat([features, guessed[:, -1:]], 1)
        return torch.stack(rows)


class QwenMtp(Oracle):
    method = "mtp"

    def __init__(self, target):
        super().__init__(target)
        config = self.config.get_text_config()
        config.mtp_num_hidden_layers = config.num_mtp_layers = 1
        config.mtp_layer_types = [FULL]
        vars(self)["model"] = MtpModel(target, 1).eval()
        self.layer = self.model.layers[0]
        del config.num_mtp_layers, config.mtp_layer_types  # which no published config has

    def tensors(self):
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
        names |= {"post_norm": "norm", "mtp_block": "layers.0"}
        paths = ((name.split(".", 1), x) for name, x in self.layer.state_dict().items())
        return {f"mtp.{names[first]}.{rest}": x for (first, rest), x in paths}

    def _logits(self, ids, residuals, out):
        def run(tokens, features):
            positions = torch.arange(tokens.shape[1]).expand(3, 1, -1)
            positions = positions[0] if self.config.model_type == "qwen3_next" else positions
            x = self.model.forward_layer(0, features, positions, None, input_ids=tokens)
            return self.target.lm_head(x), x

        return self._chain(ids, out.last_hidden_state, run)


class NemotronMtp(Oracle):
    method = "mtp"

    def __init__(self, target):
        super().__init__(target)
        self.config.num_nextn_predict_layers = 1
        config = copy.deepcopy(self.config)
        config.layers_block_type = config.mtp_layers_block_type
        first, last = self.layers = nn.ModuleList(NemotronHBlock(config, i) for i in range(2))
        first.enorm, first.hnorm, last.final_layernorm = (_norm() for _ in range(3))
        first.eh_proj = _linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)

    def tensors(self):
        return self.state_dict(prefix="mtp.")

    def _logits(self, ids, residuals, out):
        first, last = self.layers

        def run(tokens, features):
            embedded = self.target.get_input_embeddings()(tokens)
            x = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(features)], -1))
            mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
            x = last.final_layernorm(last(first(x, attention_mask=mask)))
            return self.target.lm_head(x), x

        return self._chain(ids, out.last_hidden_state, run)


class GemmaAssistant(Oracle):
    method = "mtp"

    def __init__(self, target, variant, **fields):
        super().__init__(target)
        model_type, own = VARIANTS[variant]
        kept = ("sliding_window", "global_head_dim", "attention_k_eq_v")
        text = {name: own[name] for name in (*kept, "num_global_key_value_heads") if name in own}
        text |= {k: x for k, x in _LAYER.items() if k != "rope_theta"} | {"head_dim": 16}
        text |= {"hidden_size": 32, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        config = transformers.AutoConfig.for_model(
            model_type.replace("_text", "_assistant"),
            text_config=text | {"model_type": model_type, "num_kv_shared_layers": 3},
            backbone_hidden_size=HIDDEN_SIZE,
            **fields,
        )
        auto = transformers.AutoModelForCausalLM
        self.assistant = auto.from_config(config, attn_implementation="eager")
        self.draft_fields = json.loads(config.to_json_string())
        if clusters := self.assistant.masked_embedding:
            clusters.token_ordering.copy_(_shuffled_tokens())

    def tensors(self):
        return {k: x for k, x in self.assistant.state_dict().items() if k != "lm_head.weight"}

    def _logits(self, ids, residuals, out):
        features, count = out.last_hidden_state[:, -1:], out.last_hidden_state.shape[1]
        # Its cache would have dropped what lies behind the window.
        window, shared, rows = self.config.sliding_window, dict(out.shared_kv_states), []
        shared[SLIDING] = tuple(x[:, :, -window:] for x in shared[SLIDING])
        for token in ids[:, count:-1].split(1, dim=1):
            joined = torch.cat([self.target.get_input_embeddings()(token), features], -1)
            result = self.assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[count]]), shared_kv_states=shared
            )
            row, features = result.logits[0, 0], result.last_hidden_state
            if self.assistant.masked_embedding:  # the others are put just below the lowest
                row = row.masked_fill(row == row.min(), -torch.inf)
            rows.append(row)
        return torch.stack(rows)


class _Layer(nn.Module):
    def __init__(self, config, input_size, has_head_norms):
        super().__init__()
        self.config, self.rope = config, llama.LlamaRotaryEmbedding(config)
        self.input_layernorm, self.post_attention_layernorm = _norm(), _norm()
        self.mlp, dim = llama.LlamaMLP(config), config.head_dim
        q_size, kv_size = config.num_attention_heads * dim, config.num_key_value_heads * dim
        self.num_key_value_groups = q_size // kv_size
        sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        parts = {name: _linear(input_size, size) for name, size in sizes.items()}
        parts |= {f"{x}_norm": _norm(dim) if has_head_norms else nn.Identity() for x in "qk"}
        self.self_attn = nn.ModuleDict(parts | {"o_proj": _linear(q_size, HIDDEN_SIZE)})

    def forward(self, residual, inputs, is_visible):
        """The last of `inputs` are those of the `residual`'s positions."""
        own, count = self.self_attn, residual.shape[1]
        q, k, v = (
            own[f"{x}_proj"](inputs).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for x in "qkv"
        )
        positions = torch.arange(inputs.shape[1])
        angles = self.rope(inputs, positions[None])
        q, k = llama.apply_rotary_pos_emb(own.q_norm(q), own.k_norm(k), *angles)
        mask = torch.where(is_visible(positions[-count:, None], positions), 0, -torch.inf)
        mixed, _ = llama.eager_attention_forward(
            self, q[:, :, -count:], k, v, mask.expand(1, 1, count, -1), self.config.head_dim**-0.5
        )
        x = residual + own.o_proj(mixed.flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


class _Separate(Oracle):
    """`taps` index the target's residuals. `own` says which tables the draft's files have."""

    def __init__(self, target, fields, taps, own):
        super().__init__(target)
        self.draft_fields, self.taps = fields, taps
        self.fields = fields | fields.get("transformer_layer_config", {})
        self.layer_config = transformers.LlamaConfig(**_LAYER)
        self.fc, self.norm = _linear(len(taps) * HIDDEN_SIZE, HIDDEN_SIZE), _norm()
        self.ids = _shuffled_tokens()[: fields.get("draft_vocab_size")].sort().values
        self.embed_tokens = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE) if "embedding" in own else None
        self.lm_head = _linear(HIDDEN_SIZE, len(self.ids)) if "head" in own else None
        if "draft_vocab_size" in fields:
            self.d2t = nn.Buffer(self.ids - torch.arange(len(self.ids)))
            self.t2d = nn.Buffer(torch.isin(torch.arange(VOCAB_SIZE), self.ids))

    def _embed(self, tokens):
        return (self.embed_tokens or self.target.get_input_embeddings()).weight[tokens]

    def _score(self, x):
        logits = torch.full((*x.shape[:-1], VOCAB_SIZE), -torch.inf)
        logits[..., self.ids] = (self.lm_head or self.target.lm_head)(self.norm(x))
        return logits


class Eagle3(_Separate):
    method = "eagle3"

    def __init__(self, target, fields, taps, own, has_head_norms=False):
        super().__init__(target, fields, taps, own)
        self.is_speculators = "speculators_model_type" in fields
        self.layers = nn.ModuleList([_Layer(self.layer_config, 2 * HIDDEN_SIZE, has_head_norms)])
        self.layers[0].hidden_norm = _norm()
        self.input_norm = _norm(len(taps) * HIDDEN_SIZE) if fields.get("norm_before_fc") else None
        self.fc_norm = nn.ModuleList(_norm() for _ in taps if fields.get("fc_norm"))

    def tensors(self):
        layer = "layers.0" if self.is_speculators else "midlayer"
        return {name.replace("layers.0", layer): x for name, x in self.state_dict().items()}

    def _logits(self, ids, residuals, out):
        parts, layer = [residuals[index] for index in self.taps], self.layers[0]
        if self.input_norm:
            parts = self.input_norm(torch.cat(parts, -1)).chunk(len(parts), -1)
        if self.fc_norm:
            parts = [norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)]
        norms_residual = self.fields.get("norm_before_residual", self.is_speculators)
        is_visible = partial(_is_within, self.fields.get("sliding_window") or torch.inf)

        def run(tokens, features):
            normed = layer.hidden_norm(features)
            inputs = torch.cat([layer.input_layernorm(self._embed(tokens)), normed], -1)
            x = layer(normed if norms_residual else features, inputs, is_visible)
            return self._score(x), self.norm(x) if self.fields.get("norm_output") else x

        return self._chain(ids, self.fc(torch.cat(parts, -1)), run)


class DFlash(_Separate):
    method = "dflash"

    def __init__(self, target, fields, taps, own, embedding_scale=1):
        super().__init__(target, fields, taps, own)
        self.fields |= fields.get("dflash_config", {})
        kinds, self.embedding_scale = self.fields["layer_types"], embedding_scale
        self.layers = nn.ModuleList(_Layer(self.layer_config, HIDDEN_SIZE, True) for _ in kinds)
        self.hidden_norm = _norm()

    def _logits(self, ids, residuals, out):
        context = self.hidden_norm(self.fc(torch.cat([residuals[i] for i in self.taps], -1)))
        start, fields = context.shape[1], self.fields
        num_drafts = ids.shape[1] - start - 1
        masks = [fields["mask_token_id"]] * (num_drafts - fields.get("sample_from_anchor", 0))
        x = self._embed(torch.tensor([[ids[0, start], *masks]])) * self.embedding_scale

        def is_visible(kind, query, key):
            if kind == FULL:
                return key >= 0
            if fields.get("sliding_window_non_causal"):
                return key >= start - fields["sliding_window"]
            return _is_within(fields["sliding_window"], query, key)

        for layer, kind in zip(self.layers, fields["layer_types"], strict=True):
            inputs = torch.cat([context, layer.input_layernorm(x)], 1)
            x = layer(x, inputs, partial(is_visible, kind))
        return self._score(x)[0, -num_drafts:]


def _is_within(window, query, key):
    return (key <= query) & (query - key < window)


def _norm(size=HIDDEN_SIZE):
    return llama.LlamaRMSNorm(size, 1e-5)


def _linear(in_size, out_size):
    return nn.Linear(in_size, out_size, bias=False)


def _shuffled_tokens():
    return torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def _speculators(kind, layer, **fields):
    proposal = {"proposal_type": "greedy", "speculative_tokens": NUM_DRAFTS}
    settings = {"algorithm": kind, "default_proposal_method": "greedy"}
    settings |= {"proposal_methods": [proposal]}
    settings |= {"verifier": {"architectures": [], "name_or_path": None}}
    return fields | {
        "speculators_model_type": kind,
        "speculators_config": settings,
        "transformer_layer_config": _LAYER | layer,
        "draft_vocab_size": DRAFT_VOCAB_SIZE,
    }


_IDS, _BOTH = "eagle_aux_hidden_state_layer_ids", ("embedding", "head")
_WINDOWED = {"model_type": "qwen3", "sliding_window": 19}
_TWO_KINDS = _WINDOWED | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
_EAGLE3 = _LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
_EAGLE3_1 = _EAGLE3 | {"fc_norm": True, "norm_output": True, "eagle_config": {_IDS: [0, 1]}}
_DFLASH = _LAYER | _TWO_KINDS | {"architectures": ["DFlashDraftModel"], "block_size": 8}
_DFLASH |= {"num_target_layers": 2}
_DFLASH |= {"dflash_config": {"mask_token_id": 299, "target_layer_ids": [0, 1]}}
_CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 4}
_UNCAPPED = {"final_logit_softcapping": None}
# By name: the target's variant and what is changed in it, then the oracle.
HEADS = {
    "mtp-qwen3_5": ("qwen3_5", {}, QwenMtp),
    "mtp-qwen3_5_moe": ("qwen3_5_moe", {}, QwenMtp),
    "mtp-qwen3_next": ("qwen3_next", {}, QwenMtp),
    "mtp-nemotron_h": ("nemotron_h", {}, NemotronMtp),
    "assistant": ("gemma4", {}, partial(GemmaAssistant, variant="gemma4")),
    "assistant-clusters": (
        *("gemma4-small", {}),
        partial(GemmaAssistant, variant="gemma4-small", **_CLUSTERS),
    ),
    "assistant-unified": ("gemma4_unified", {}, partial(GemmaAssistant, variant="gemma4_unified")),
    "eagle3": (
        *("llama", {"num_hidden_layers": 7}),
        partial(
            Eagle3,
            fields=_EAGLE3 | {"draft_vocab_size": DRAFT_VOCAB_SIZE},
            taps=(2, 3, 4),
            own=("head",),
        ),
    ),
    "eagle3.1": ("gemma3", {}, partial(Eagle3, fields=_EAGLE3_1, taps=(1, 2), own=())),
    "eagle3-speculators": (
        *("qwen3-window", {}),
        partial(
            Eagle3,
            fields=_speculators(
                "eagle3",
                _WINDOWED | {"layer_types": [SLIDING]},
                norm_before_fc=True,
                **{_IDS: [1, 0, 2]},
            ),
            taps=(1, 0, 2),
            own=_BOTH,
            has_head_norms=True,
        ),
    ),
    "dflash": (
        *("gemma4_unified", _UNCAPPED),
        partial(DFlash, fields=_DFLASH, taps=(1, 2), own=(), embedding_scale=HIDDEN_SIZE**0.5),
    ),
    "dflash-speculators": (
        *("qwen3", {}),
        partial(
            DFlash,
            fields=_speculators(
                "dflash",
                _TWO_KINDS,
                block_size=NUM_DRAFTS,
                mask_token_id=5,
                aux_hidden_state_layer_ids=[1, 2],
                sliding_window_non_causal=True,
                sample_from_anchor=True,
            ),
            taps=(1, 2),
            own=_BOTH,
        ),
    ),
}


def make_head(name, **target_fields):
    variant, changes, make_oracle = HEADS[name]
    model_type, fields = VARIANTS[variant]
    target = make_reference(model_type, **fields | changes | target_fields)
    target.set_attn_implementation("eager")  # which a test can make round as FP8 pages do
    target.config.architectures = [type(target).__name__]
    return randomize(make_oracle(target).eval(), seed=1)
