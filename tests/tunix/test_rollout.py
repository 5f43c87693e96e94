"""Tunix drives the engine, and its own models are the oracle. `scripts/test-tunix` runs these."""

import importlib.util
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest

if not importlib.util.find_spec("tunix"):
    pytest.skip("needs Tunix; see scripts/test-tunix", allow_module_level=True)

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma import model as gemma
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxllm import LLM, EngineError, InvalidArgumentError, SamplingParams
from jaxllm.tunix import Rollout
from tests.support import tunix_models
from tests.support.engine import handle_of
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.manual import ROOT, blocks
from tests.support.tunix_models import END, MODELS, load_actor, make_mesh, tunix_config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

TOLERANCE = 1e-4
CONFIG = RolloutConfig(
    max_prompt_length=16, max_tokens_to_generate=16, temperature=0.9, return_logprobs=True
)
PROMPTS = ["The year was", "Count:"] * 4
PROJECTIONS = ".*(_proj.*|_einsum|_gate|mlp/router|lm_head)"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: tunix_models.save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def mesh():
    return make_mesh(jax.devices()[:1])


@pytest.fixture
def start(folder_of, mesh):
    """The engine starts from other weights than the actor has."""

    def start(actor, name="qwen3", config=CONFIG, **keywords):
        tokenizer = TokenizerAdapter(tunix_models.tokenizer())
        given = {"rollout_actor": actor, "tokenizer": tokenizer, "rollout_config": config}
        keywords = {"model": folder_of(name), "mesh": mesh, "load_format": "dummy"} | keywords
        return closing(Rollout(**given, **keywords))

    return start


@pytest.fixture
def actor(folder_of, mesh):
    return load_actor("qwen3", folder_of("qwen3"), mesh)


@pytest.fixture
def gaps(monkeypatch):
    """For each batch of Tunix's learner, the largest difference between sampler and trainer."""
    found, agreement = [], common.sampler_trainer_agreement

    def record(sampled, trained, mask, **keywords):
        found.append(np.abs(np.asarray(sampled) - np.asarray(trained))[np.asarray(mask)].max())
        return agreement(sampled, trained, mask, **keywords)

    monkeypatch.setattr(common, "sampler_trainer_agreement", record)
    return found


def with_lora(actor, mesh, *rules):
    rules = rules or [qwix.LoraRule(module_path=PROJECTIONS, rank=4, alpha=6.0)]
    with jax.set_mesh(mesh):
        inputs = actor.get_model_input()
        return qwix.apply_lora_to_model(actor, qwix.LoraProvider(rules), rngs=nnx.Rngs(0), **inputs)


def shake(actor, kind):
    rng, state = np.random.default_rng(1), nnx.state(actor, kind)

    def shaken(x):
        return jax.device_put(np.asarray(x) + rng.normal(0, 0.05, x.shape).astype("f"), x.sharding)

    nnx.update(actor, jax.tree.map(shaken, state))
    return nnx.state(actor, kind)


def padded(rows, value):
    return np.array([np.pad(row, (0, 16 - len(row)), constant_values=value) for row in rows])


def actor_logprobs(actor, mesh, output, temperature=CONFIG.temperature):
    tokens = output.left_padded_prompt_tokens, padded(output.tokens, END)
    with mesh:
        logprobs = common.compute_per_token_logps(
            *nnx.split(actor), *tokens, pad_id=END, eos_id=END, temperature=temperature
        )
    return np.where(tokens[1] != END, logprobs, 0)


def gap_to(actor, mesh, output):
    sampled = np.where(padded(output.tokens, END) != END, padded(output.logprobs, 0), 0)
    return np.abs(sampled - actor_logprobs(actor, mesh, output)).max()


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_the_guide_trains_on_policy(has_lora, folder_of, gaps, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _: str(folder_of("qwen3")))
    config = tunix_config("qwen3")
    monkeypatch.setattr(type(config), "qwen3_0p6b", lambda: config)
    load, lora, train = blocks(ROOT / "docs/tunix.md", "python")
    outputs, levels, generate, sleep = [], [], Rollout.generate, LLM.sleep

    def record_output(*arguments):
        outputs.append(generate(*arguments))
        return outputs[-1]

    def record_level(llm, *arguments):
        levels.append(arguments[0])
        return sleep(llm, *arguments)

    monkeypatch.setattr(Rollout, "generate", record_output)
    monkeypatch.setattr(LLM, "sleep", record_level)
    # With larger steps, an engine that missed an update would be far outside the tolerance.
    exec(load + lora * has_lora + train.replace("1e-5", "1e-2"), names := {})
    assert len(gaps) == 3
    assert max(gaps) < TOLERANCE
    assert gap_to(names["actor"], names["mesh"], outputs[-1]) > 100 * TOLERANCE
    assert levels.count(None) >= 3  # the default
    assert handle_of(names["engine"].rollout.llm).info.sleep_level == (1 if has_lora else 2)
    assert len({tuple(tokens) for tokens in outputs[0].tokens}) == 8


FAMILY_CASES = [
    (name, has_lora)
    for name in MODELS
    for has_lora in (False, True)
    if IS_EXHAUSTIVE or (has_lora and name in ("qwen3-moe", "gemma4-shared"))
]


@pytest.mark.parametrize(("name", "has_lora"), FAMILY_CASES)
def test_a_family_matches_its_actor_after_level_2(name, has_lora, start, folder_of, mesh):
    actor, kind = load_actor(name, folder_of(name), mesh), nnx.Param
    if has_lora:
        actor, kind = with_lora(actor, mesh), nnx.LoRAParam
    with start(actor, name, sleep_level=2) as rollout:
        before = rollout.generate(PROMPTS, CONFIG)
        assert gap_to(actor, mesh, before) < TOLERANCE
        rollout.release_for_training()
        rollout.update_params(shake(actor, kind), (kind,))
        rollout.restore_after_training()
        assert gap_to(actor, mesh, rollout.generate(PROMPTS, CONFIG)) < TOLERANCE
        assert gap_to(actor, mesh, before) > 100 * TOLERANCE


def cluster_of(folder, meshes, rollout_config=CONFIG, offload_to_cpu=False, **training):
    training = {"max_steps": 2, "eval_every_n_steps": 100} | training
    return rl_cluster.ClusterConfig(
        rollout_engine=partial(Rollout, model=folder),
        rollout_config=rollout_config,
        role_to_mesh=dict.fromkeys(rl_cluster.Role, meshes[0])
        | {rl_cluster.Role.ROLLOUT: meshes[-1]},
        training_config=rl_cluster.RLTrainingConfig(actor_optimizer=optax.adam(1e-2), **training),
        offload_to_cpu=offload_to_cpu,
    )


def train(actor, cluster, num_steps=2):
    def reward(prompts, completions, **_):
        return [sum(map(str.isdigit, text)) for text in completions]

    tokenizer = tunix_models.tokenizer()
    engine = rl_cluster.RLEngine(actor=actor, tokenizer=tokenizer, cluster_config=cluster)
    grpo = GRPOConfig(num_generations=4, beta=0.0, sampler_is="token")
    learner = GRPOLearner(rl_engine=engine, algo_config=grpo, reward_fns=reward)
    learner.train([{"prompts": np.array(PROMPTS[:2])} for _ in range(num_steps)])


def test_a_sharded_trainer_feeds_a_rollout_on_other_devices(folder_of, gaps):
    meshes = make_mesh(jax.devices()[:2], (2, 1)), make_mesh(jax.devices()[2:4], (1, 2))
    actor = with_lora(load_actor("qwen3", folder_of("qwen3"), meshes[0]), meshes[0])
    train(actor, cluster_of(folder_of("qwen3"), meshes))
    assert len(gaps) == 2
    assert max(gaps) < TOLERANCE


def test_a_trainer_may_wait_on_the_host(actor, folder_of, mesh, gaps):
    train(actor, cluster_of(folder_of("qwen3"), [mesh], offload_to_cpu=True))
    assert len(gaps) == 2
    assert max(gaps) < TOLERANCE


def test_a_resumed_run_samples_from_the_restored_weights(folder_of, mesh, gaps, tmp_path):
    folder = folder_of("qwen3")
    for steps in (1, 2):
        saving = {"checkpoint_root_directory": str(tmp_path), "max_steps": steps}
        train(load_actor("qwen3", folder, mesh), cluster_of(folder, [mesh], **saving), steps)
    assert len(gaps) == 2
    assert max(gaps) < TOLERANCE


def test_adapters_keep_their_own_scales_and_go_alone(actor, start, mesh, monkeypatch, tmp_path):
    rules = [
        qwix.LoraRule(module_path=".*q_proj", rank=2, alpha=8.0),
        qwix.LoraRule(module_path=".*(q|up)_proj", rank=4, alpha=2.0),
    ]
    actor = with_lora(actor, mesh, *rules)
    with start(actor) as rollout:
        for is_colocated in (False, True):
            with monkeypatch.context() as patch:
                patch.setattr(rollout.llm, "update_weights", None)
                if is_colocated:
                    rollout.release_for_training()
                rollout.update_params(shake(actor, nnx.LoRAParam))
                rollout.restore_after_training()
            assert gap_to(actor, mesh, rollout.generate(PROMPTS, CONFIG)) < TOLERANCE
        assert rollout.llm.get_weight_version() == "2"
        rollout.llm.save_checkpoint(tmp_path / "saved")
        prompt, params = {"prompt_token_ids": [1, 2, 3]}, SamplingParams(temperature=0, logprobs=0)
        with LLM(tmp_path / "saved", skip_tokenizer_init=True, max_model_len=32) as saved:
            [merged] = saved.generate(prompt, params)[0].outputs
        rollout.update_params(nnx.state(actor, nnx.LoRAParam))  # which must not count twice
        rollout.restore_after_training()
        assert gap_to(actor, mesh, rollout.generate(PROMPTS, CONFIG)) < TOLERANCE
        [adapted] = rollout.llm.generate(prompt, params)[0].outputs
        assert adapted.cumulative_logprob == pytest.approx(merged.cumulative_logprob, abs=TOLERANCE)


def test_weights_go_in_groups_to_an_engine_that_stands_still(actor, start, mesh, monkeypatch):
    with start(actor) as rollout:
        sent, update = [], rollout.llm.update_weights

        def record(tensors, **keywords):
            assert rollout.llm.is_sleeping()
            sent.append(list(tensors))
            update(tensors, **keywords)

        monkeypatch.setattr(rollout.llm, "update_weights", record)
        monkeypatch.setattr("jaxllm._policy._UPDATE_BYTES", 10_000)
        rollout.update_params(shake(actor, nnx.Any(*map(nnx.PathContains, ("q_proj", "up_proj")))))
        rollout.restore_after_training()
        assert [len(names) for names in sent] == [2, 2]
        assert gap_to(actor, mesh, rollout.generate(PROMPTS, CONFIG)) < TOLERANCE


def test_scores_for_ppo_are_the_actors(actor, start, mesh):
    with start(actor, max_model_len=32) as rollout:
        output = rollout.generate([*PROMPTS, "a" * 16], CONFIG)
        tokens = output.left_padded_prompt_tokens, padded(output.tokens, END)
        expected = actor_logprobs(actor, mesh, output, temperature=1.0)
        np.testing.assert_allclose(rollout.get_per_token_logps(*tokens), expected, atol=TOLERANCE)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="CI has no time for it")
def test_batch_invariant_scores_have_the_bits_of_the_samples(actor, start):
    config = replace(CONFIG, temperature=1.0)
    with start(actor, config=config, max_model_len=32, batch_invariant=True) as rollout:
        output = rollout.generate(PROMPTS, config)
        tokens = output.left_padded_prompt_tokens, padded(output.tokens, END)
        scores = rollout.get_per_token_logps(*tokens)
    for own, sampled, token_ids in zip(scores, output.logprobs, output.tokens, strict=True):
        np.testing.assert_array_equal(
            own[: len(sampled)][token_ids != END], sampled[token_ids != END]
        )


def test_a_seed_repeats_a_run_and_not_a_sample(actor, start):
    def run(seed):
        with start(actor, config=(config := replace(CONFIG, seed=seed))) as rollout:
            return [text for _ in range(2) for text in rollout.generate(["a"] * 4, config).text]

    first = run(jax.random.key(1))
    assert len(set(first)) == 8
    assert run(jax.random.PRNGKey(1)) == first != run(2)


def test_outputs_have_tunix_form(actor, start):
    stops = list(range(10, 20))
    config = replace(CONFIG, eos_tokens=stops, top_p=None, return_logprobs=False)
    prompts = [np.array([1, 2, 3]), np.arange(20)] * 4
    with start(actor) as rollout:
        output = rollout.generate(None, config, prompt_token_ids=prompts)
    assert output.logprobs is None
    assert output.prompt_lengths.tolist() == [3, 20] * 4
    assert output.left_padded_prompt_tokens[0].tolist() == [END] * 29 + [1, 2, 3]
    assert len(set(map(len, output.tokens))) > 1
    for text, tokens in zip(output.text, output.tokens, strict=True):
        has_stopped = tokens[-1] in [*stops, END]
        assert has_stopped or len(tokens) == 16
        assert not set(tokens[:-1]) & {*stops, END}
        assert len(text) == len(tokens) - has_stopped


def test_what_cannot_be_sampled_is_an_error(actor, start):
    with start(actor, max_model_len=32) as rollout:
        with pytest.raises(InvalidArgumentError, match="beam_size"):
            rollout.generate(PROMPTS, replace(CONFIG, beam_size=2))
        with pytest.raises(InvalidArgumentError, match=r"17 tokens .* larger max_model_len"):
            rollout.generate(["a" * 17], CONFIG)
        rollout.update_params(jax.tree.map(lambda x: x * np.nan, nnx.state(actor)))
        rollout.restore_after_training()
        with pytest.raises(EngineError, match="a sample failed"):
            rollout.generate(PROMPTS, CONFIG)


def test_another_model_than_the_actors_is_refused(actor, start):
    with pytest.raises(InvalidArgumentError, match=r"lacks .*layers\.2"):
        start(actor, hf_overrides={"num_hidden_layers": 3})


def test_gemma_2_is_refused(start):
    config = replace(gemma.ModelConfig.gemma2_2b(), num_layers=2)
    with pytest.raises(InvalidArgumentError, match="the actor Gemma is not supported"):
        start(nnx.eval_shape(lambda: gemma.Gemma(config, rngs=nnx.Rngs(0))))


def test_adapters_of_other_kinds_are_refused(actor, start, mesh):
    rule = qwix.LoraRule(module_path=".*q_proj", rank=2, alpha=2.0, weight_qtype="int8")
    with pytest.raises(InvalidArgumentError, match="QLoRA"):
        start(with_lora(actor, mesh, rule))
    mlp = actor.layers[0].mlp
    mlp.up_proj = nnx.LoRA(32, 2, 48, base_module=mlp.up_proj, rngs=nnx.Rngs(0))
    with pytest.raises(InvalidArgumentError, match=r"up_proj\.lora_a is not supported"):
        start(actor)


def test_llama_is_refused_until_the_engine_has_tunix_rope(start, mesh, tmp_path):
    folder = tunix_models.save_model("llama3", tmp_path)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("1000000.0", "500000.0"))
    actor = load_actor("llama3", folder, mesh)
    actor.config = replace(actor.config, rope_theta=500_000)
    with pytest.raises(InvalidArgumentError, match="Tunix's Llama3") as refusal:
        start(actor, model=folder)
    overrides = eval(str(refusal.value).partition("hf_overrides=")[2])
    with start(actor, model=folder, hf_overrides=overrides) as rollout:
        assert gap_to(actor, mesh, rollout.generate(PROMPTS, CONFIG)) < TOLERANCE
