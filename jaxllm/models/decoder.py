"""The decoder that families assemble. Attribute paths are transformers' tensor names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxllm.layers.batch import AnyBatch, Batch
from jaxllm.layers.deferred import Input
from jaxllm.layers.embedding import Embedding, MediaRows
from jaxllm.layers.ledger import Ledger
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.proposer import RESIDUALS_TAP, Proposer
from jaxllm.layers.recurrent import RecurrentConfig
from jaxllm.layers.splitting import Splitter, add_onto, gather_columns
from jaxllm.layers.state import StateTree
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.rope import read_max_length
from jaxllm.models.towers.tower import TowerSpec
from jaxllm.models.training import passes
from jaxllm.models.training.engine_pass import EngineForm
from jaxllm.models.training.inputs import read_inputs


class Stateful(Protocol):
    """A layer that may see earlier tokens. A trainer gives it whole sequences, and no state."""

    def state_spec(self) -> StateTree: ...

    def __call__(
        self, x: jax.Array, state: StateTree, batch: AnyBatch, /
    ) -> tuple[jax.Array, StateTree]: ...


class DecoderLayer(nnx.Module):
    """Pre-norm. `blocks` are a `Stateful` and then a feed-forward block, under their names."""

    def __init__(
        self, config: HFConfig, norm: NormConfig, dtype: DTypeLike, **blocks: nnx.Module
    ) -> None:
        self.input_layernorm = RMSNorm(config.size("hidden_size"), norm, dtype)
        self.post_attention_layernorm = RMSNorm(config.size("hidden_size"), norm, dtype)
        self._mixer_name, self._feed_forward_name = blocks
        for name, block in blocks.items():
            setattr(self, name, block)

    def state_spec(self) -> StateTree:
        return getattr(self, self._mixer_name).state_spec()

    def __call__(
        self, x: jax.Array, state: StateTree, batch: AnyBatch
    ) -> tuple[jax.Array, StateTree]:
        mixer = getattr(self, self._mixer_name)
        feed_forward = getattr(self, self._feed_forward_name)
        mixed, state = mixer(self.input_layernorm.before(mixer, x), state, batch)
        x = add_onto(x, mixed, batch)
        fed = feed_forward(self.post_attention_layernorm.before(feed_forward, x), batch)
        return add_onto(x, fed, batch), state


def layer_runner(batch: Batch) -> Callable[[Any, jax.Array, StateTree], Any]:
    """Calls layers in a step. Those that are built alike are traced and lowered only once."""

    @partial(jax.jit, static_argnums=0)
    def layer_step(graph: Any, weights: Any, x: jax.Array, state: StateTree, own: Batch) -> Any:
        return nnx.merge(graph, weights)(x, state, own), own.taps

    def run(layer: Any, x: jax.Array, state: StateTree) -> Any:
        own = replace(batch, taps={name: [] for name in batch.taps})
        results, taps = layer_step(*nnx.split(layer), x, state, own)
        for name, values in taps.items():
            batch.taps[name].extend(values)
        return results

    return run


class Embedded(NamedTuple):
    rows: jax.Array  # [..., token, hidden]
    layer_inputs: jax.Array | None = None  # [..., token, layer, size], where each layer takes more

    def input_of(self, index: int) -> jax.Array | None:
        return None if self.layer_inputs is None else self.layer_inputs[..., index, :]


class Decoder(nnx.Module):
    """The embedding and the layers. `CausalLM` applies the last norm, with its head."""

    embedding_name, norm_name = "embed_tokens", "norm"
    donors: tuple[int | None, ...] = ()  # by layer, the one whose state it borrows

    def __init__(
        self,
        config: HFConfig,
        layers: Sequence[Stateful],
        norm: NormConfig,
        dtype: DTypeLike,
        embedding_scale: float = 1.0,
    ) -> None:
        self.dtype, size = jnp.dtype(dtype), config.size("hidden_size")
        embedding = Embedding(config.size("vocab_size"), size, dtype, embedding_scale)
        setattr(self, self.embedding_name, embedding)
        self.layers = nnx.List(layers)
        setattr(self, self.norm_name, RMSNorm(size, norm, dtype))

    @property
    def embedding(self) -> Embedding:
        return getattr(self, self.embedding_name)

    @property
    def last_norm(self) -> RMSNorm:
        return getattr(self, self.norm_name)

    def unused_tensors(self) -> tuple[str, ...]:
        """Prefixes of tensors that a checkpoint may hold to no purpose."""
        return ()

    def embed(self, token_ids: jax.Array, media: MediaRows | None = None) -> Embedded:
        """A tower's rows do not take the embedding's scale."""
        rows = self.embedding(token_ids)
        return Embedded(rows if media is None else media.over(rows))

    def run_layers(
        self, embedded: Embedded, state: list[StateTree], batch: Batch
    ) -> tuple[jax.Array, list[StateTree]]:
        """Stops before the last norm, which only rows that are sampled from need."""
        x, new_state, run = embedded.rows, list[StateTree](), layer_runner(batch)
        for index, (layer, own) in enumerate(zip(self.layers, state, strict=True)):
            batch.report(RESIDUALS_TAP, x)
            lent = self.borrowed_state(index, new_state)
            x, changed = run(layer, x, own if lent is None else lent)
            new_state.append(changed if lent is None else own)
            x = self.after_layer(layer, x, embedded.input_of(index))
        batch.report(RESIDUALS_TAP, x)
        return x, new_state

    def borrowed_state(self, index: int, earlier: list[StateTree]) -> StateTree | None:
        """For a layer that reads an earlier one's new state, and has none of its own."""
        return None

    @staticmethod
    def after_layer(layer: Any, x: jax.Array, own_input: jax.Array | None) -> jax.Array:
        return x


class CausalLM(nnx.Module):
    """A language model. Calling it, `token_logprobs` and `hidden_states` are public."""

    proposer_name = ""
    may_use_cudnn, is_sharded = True, False  # as `load_model` was asked
    engine_form: EngineForm | None = None  # if it was asked for the engine's bits

    def __init__(self, config: HFConfig, decoder: Decoder, logit_cap: float | None = None) -> None:
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.max_length, self.dtype = read_max_length(config), decoder.dtype
        self.model, self.logit_cap, self.num_shards = decoder, logit_cap, 1
        head = Linear(self.hidden_size, self.vocab_size, self.dtype, out_dtype=jnp.float32)
        self.lm_head = None if config.flag("tie_word_embeddings") else head

    def __call__(
        self,
        token_ids: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        _read_out: passes.ReadOut = passes.logits,
    ) -> Any:
        """Float32 logits `[..., position, vocab]` for `token_ids [..., position]`.

        Each run of one id in `segment_ids` is a sequence of its own, and 0 is padding. `positions`
        are those of the position encoding, and by default start from 0 in each segment.
        `routed_experts [..., position, layer, choice]` take the place of the routers' choices,
        except where they are negative.
        """
        # The other methods come through here, since Qwix applies its adapters to this one alone.
        options = positions, segment_ids, routed_experts
        # A bare call keeps its forward-mode derivative, which cuDNN lacks.
        is_bare = _read_out is passes.logits and all(x is None for x in options)
        inputs = read_inputs(self, token_ids, *options, self.may_use_cudnn and not is_bare)
        return _read_out(self, inputs, passes.run_decoder(self, inputs))

    def token_logprobs(
        self,
        token_ids: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        return_hidden_states: bool = False,
    ) -> Any:
        """Float32 `[..., position - 1]`: entry i is for token i + 1, given those before it.

        It is 0 for padding and for a segment's first token. All the logits are never held at once.
        `temperature` is one number, or one for each row.
        """
        read_out = passes.logprobs_at(temperature, return_hidden_states)
        return self(
            token_ids,
            positions=positions,
            segment_ids=segment_ids,
            routed_experts=routed_experts,
            _read_out=read_out,
        )

    def hidden_states(
        self,
        token_ids: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
    ) -> jax.Array:
        """`[..., position, hidden]`, after the last norm, in the model's dtype."""
        return self(
            token_ids,
            positions=positions,
            segment_ids=segment_ids,
            routed_experts=routed_experts,
            _read_out=passes.hidden_states,
        )

    def shard(self, splitter: Splitter) -> None:
        self.num_shards = splitter.num_shards
        if self.lm_head is not None:
            self.lm_head.keep_vocabulary(splitter)

    @property
    def proposer(self) -> Proposer | None:
        return getattr(self, self.proposer_name) if self.proposer_name else None

    def attach(self, proposer: Proposer) -> None:
        """Recurrent layers then keep what they need to take back a step's drafts."""
        self.proposer_name = proposer.prefix
        setattr(self, proposer.prefix, proposer)
        for _, layer in nnx.iter_modules(self):
            if isinstance(config := getattr(layer, "config", None), RecurrentConfig):
                vars(layer)["config"] = replace(config, num_tentative=proposer.num_drafts + 1)

    def state_specs(self) -> list[StateTree]:
        """By layer. With a proposer, its state and the `Ledger` follow."""
        specs = [layer.state_spec() for layer in self.model.layers]
        if proposer := self.proposer:
            specs += [proposer.state_spec(), Ledger.spec(proposer, self.dtype)]
        return specs

    def tied_weights(self) -> dict[str, str]:
        """Tensors that a checkpoint may hold as a copy of, or in place of, another."""
        names = nnx.state(self.model.embedding) if self.lm_head is None else ()
        return {f"lm_head.{name}": f"model.{self.model.embedding_name}.{name}" for name in names}

    def last_hidden_state(self, hidden: jax.Array) -> jax.Array:
        """What the head reads, in float32. Embeddings are pooled from it."""
        return self.model.last_norm(hidden.astype(jnp.float32))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The last norm and the head."""
        return self.head(self.model.last_norm.deferred(hidden))

    def head(self, normed: Input) -> jax.Array:
        embedding, head, cap = self.model.embedding, self.lm_head, self.logit_cap
        logits = embedding.attend(normed, jnp.float32) if head is None else head(normed)
        if self.num_shards > 1:
            logits = gather_columns(logits)[..., : self.vocab_size]
        # The cap must not hide an infinite logit from the sampler's check.
        return jnp.where(jnp.isinf(logits), logits, cap * jnp.tanh(logits / cap)) if cap else logits


@dataclass(frozen=True)
class Parsers:
    """The formats in which a model reasons and calls tools, by the names of the server's flags."""

    reasoning: str | None = None
    calls: str | None = None


@dataclass(frozen=True)
class Family:
    """What a family's file exports."""

    build: Callable[[HFConfig, DTypeLike], CausalLM]  # from the language model's own config
    model_types: tuple[str, ...]  # the first is the family's name
    architectures: tuple[str, ...]
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are no part of the language model
    parsers: Parsers = Parsers()  # unless the chat template shows others
    towers: tuple[TowerSpec, ...] = ()  # at most one for each modality
    decoder_name: str = "language_model"  # in a wrapper that has towers
