"""Loads a model as a Flax module with its weights in it, for a trainer."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import jaxllm._checks as check
from jaxllm._reporting import progress_bar
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.tensors import StoredTensor
from jaxllm.layers.training import hand_to_trainer
from jaxllm.models.decoder import CausalLM
from jaxllm.models.kernel_check import without_failing_kernels
from jaxllm.models.training.rows import weight_sharding
from jaxllm.runtime.compile_cache import replace_damaged_entries
from jaxllm.runtime.devices import DefaultDevice, Devices, total_bytes
from jaxllm.runtime.forks import refuse_forked_process
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.weights.engine_form import EngineForm
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.loader import WeightLoader
from pallas_kernels.backend import choose_backend

_BYTES_STAGED = 2**29  # on one device, on their way to a mesh, and one more parameter


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    load_format: str = "auto",
    seed: int = 0,
    use_tqdm_on_load: bool = True,
    param_dtype: Any = None,
    mesh: Mesh | None = None,
    attention: str = "auto",
    batch_invariant: bool = False,
) -> CausalLM:
    """Loads a hub id, folder or GGUF file as a Flax NNX module: `model(token_ids)` gives logits.

    They are float32, and differentiable. Parameters have transformers' names and shapes, as in
    `model.model.layers[0].self_attn.q_proj.weight`. A quantized module has its checkpoint's
    tensors instead, and its codes cannot be trained.

    `param_dtype="float32"` keeps master weights, and still computes in `dtype`. With a `mesh`, each
    matrix is sharded over all of its devices. `attention="blockwise"` does without cuDNN. With
    `batch_invariant=True`, results have the bits of an engine with that option. The other keywords
    are those of `LLM`.
    """
    refuse_forked_process()
    check.choice("attention", attention, ("auto", "blockwise"))
    check.flag("batch_invariant", batch_invariant)
    if param_dtype not in (None, "float32", jnp.float32, jnp.dtype("float32").type):
        check.refuse("param_dtype", "float32 or None", param_dtype)
    if not (mesh is None or (isinstance(mesh, Mesh) and not mesh.empty and mesh.local_devices)):
        check.refuse("mesh", "a jax.sharding.Mesh with devices of this process", mesh)
    devices = DefaultDevice() if mesh is None else Devices(mesh.local_devices[:1])
    replace_damaged_entries()
    checkpoint = Checkpoint(
        path,
        dtype=dtype,
        revision=revision,
        hf_overrides=hf_overrides,
        load_format=load_format,
        device=devices.local[0],
        batch_invariant=batch_invariant,
    )
    if not checkpoint.has_head:
        raise CheckpointError(f"{checkpoint.folder.name!r} has no lm_head, so it gives no logits")
    model, has_masters = checkpoint.model, param_dtype is not None
    if has_masters and checkpoint.scheme:
        raise InvalidArgumentError("param_dtype does not work with a quantized checkpoint")
    if batch_invariant:
        backend = choose_backend(devices.local[0], model.dtype, invariant=True)
        with default_jax_settings():
            model.engine_form = EngineForm(
                without_failing_kernels(backend, model, devices.local[0])
            )
    hand_to_trainer(model, model.dtype if has_masters and model.dtype != jnp.float32 else None)
    model.may_use_cudnn, model.is_sharded = attention == "auto", mesh is not None
    layout = WeightLayout(model, backend=None)
    loader = WeightLoader(layout, checkpoint.naming, devices, splits={})
    weights: list[Any] = [None] * len(layout.shapes)
    with default_jax_settings():
        tensors = checkpoint.open_tensors(seed).tensors
        if mesh is None:
            loader.write(weights, tensors, use_tqdm_on_load)
        else:
            _write_sharded(loader, weights, tensors, mesh, use_tqdm_on_load)
    devices.forget_programs()
    return layout.bind(weights)


def _write_sharded(
    loader: WeightLoader,
    weights: list[Any],
    tensors: Mapping[str, StoredTensor],
    mesh: Mesh,
    show_progress: bool,
) -> None:
    """A few parameters at a time are put together on one device, and then spread."""
    shapes, by_index = loader.layout.shapes, loader.by_array(tensors)
    staged = list[int]()
    with progress_bar("Loading weights", total_bytes(shapes), "B", show=show_progress) as bar:
        for count, index in enumerate(by_index, 1):
            staged.append(index)
            num_bytes = total_bytes([shapes[i] for i in staged])
            if num_bytes >= _BYTES_STAGED or count == len(by_index):
                loader.write(weights, {name: x for i in staged for name, x in by_index[i].items()})
                for i in staged:
                    weights[i] = _spread(loader.devices.unstack(weights[i])[0], mesh)
                bar.update(num_bytes)
                staged.clear()


def _spread(array: jax.Array, mesh: Mesh) -> jax.Array:
    sharding = weight_sharding(array.shape, mesh)
    # `device_put` would compare the copies of all processes.
    indices = sharding.addressable_devices_indices_map(array.shape)
    parts = [jax.device_put(array[index], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(
        array.shape, sharding, parts
    ).block_until_ready()
