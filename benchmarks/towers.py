"""Qwen3.6-27B's tower against transformers' in bfloat16, with the same random weights.

Both are timed from their inputs on the device, and then from a decoded picture. Each call is
waited for. The errors are against transformers in float32.

python benchmarks/towers.py [--sides 1024 512] [--depth 27]
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from PIL import Image
from timing import seconds_of

from jaxllm.engine.step.compiler import gpu_options
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.qwen3_5 import TOWER
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import choose_backend

HIDDEN_SIZE = 5120  # the other sizes are the defaults of both sides
SETTINGS = {
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
ON_GPU = jax.default_backend() == "gpu"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


class Ours:
    def __init__(self, vision: dict[str, int], tensors: dict[str, torch.Tensor]) -> None:
        config = HFConfig({"vision_config": vision, "text_config": {"hidden_size": HIDDEN_SIZE}})
        self.tower = TOWER.build(config, jnp.bfloat16)
        self.processor = TOWER.build_processor(config, HFConfig(SETTINGS))
        self.backend = backend = choose_backend(jax.devices()[0], jnp.bfloat16)
        layout = WeightLayout(self.tower, backend)
        on_host = (tensors[name].float().cpu().numpy() for name in layout.names)
        self.weights = [jax.device_put(x.astype(jnp.bfloat16)) for x in on_host]
        self.call = jax.jit(
            lambda weights, *inputs: layout.bind(weights)(*inputs, backend),
            compiler_options=gpu_options(("encode", 0)) if ON_GPU else None,
        )

    def prepare(self, image: Image.Image) -> Any:
        [crop] = self.processor.prepare(image).crops
        bucket = min(size for size in self.tower.buckets if size >= crop.size)
        return jax.device_put((self.tower.pad(crop, bucket), np.int32(crop.size)))

    def encode(self, inputs: Any) -> jax.Array:
        return self.call(self.weights, *inputs).block_until_ready()


class Theirs:
    def __init__(self, vision: dict[str, int], dtype: torch.dtype) -> None:
        config = transformers.Qwen3_5VisionConfig(**vision)
        with DEVICE:
            self.model = transformers.Qwen3_5VisionModel._from_config(
                config, dtype=dtype, attn_implementation="sdpa"
            ).eval()
        has_fast = transformers.utils.is_torchvision_available()
        name = "Qwen2VLImageProcessor" if has_fast else "Qwen2VLImageProcessorPil"
        self.processor = getattr(transformers, name)(**SETTINGS)

    def prepare(self, image: Image.Image) -> Any:
        inputs = self.processor(images=[image], return_tensors="pt").to(DEVICE)
        return inputs["pixel_values"].to(self.model.dtype), inputs["image_grid_thw"]

    @torch.inference_mode()
    def encode(self, inputs: Any) -> torch.Tensor:
        rows = self.model(*inputs).pooler_output
        if ON_GPU:
            torch.cuda.synchronize()
        return rows


def median_ms(call: Callable[[], object], repeats: int) -> float:
    return 1e3 * statistics.median(seconds_of(call) for _ in range(repeats))


def measure(side: Ours | Theirs, image: Image.Image, exact: np.ndarray, repeats: int) -> np.ndarray:
    """Both times, and the relative error."""
    inputs = side.prepare(image)
    for _ in range(1 + repeats // 4):
        rows = side.encode(inputs)
    rows = np.asarray(rows.float().cpu() if isinstance(side, Theirs) else rows, np.float32)
    error = np.linalg.norm(rows[: len(exact)] - exact) / np.linalg.norm(exact)
    calls = lambda: side.encode(inputs), lambda: side.encode(side.prepare(image))
    return np.array([*(median_ms(call, repeats) for call in calls), error])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[1024], help="of square pictures")
    parser.add_argument("--depth", type=int, default=27)
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    vision = {"depth": arguments.depth, "out_hidden_size": HIDDEN_SIZE}
    theirs, wide = Theirs(vision, torch.bfloat16), Theirs(vision, torch.float32)
    wide.model.load_state_dict(tensors := theirs.model.state_dict())
    ours = Ours(vision, tensors)
    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {ours.backend}; torch "
        f"{torch.__version__}, transformers {transformers.__version__} with "
        f"{type(theirs.processor).__name__}"
    )
    for side in arguments.sides:
        pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
        image = Image.fromarray(pixels)
        exact = wide.encode(wide.prepare(image)).cpu().numpy()
        own, peer = (measure(x, image, exact, arguments.repeats) for x in (ours, theirs))
        print(f"{side} x {side}, {len(exact)} tokens")
        for name, a, b in zip(("tower", "processor and tower"), own, peer, strict=False):
            print(f"  {name}: jaxllm {a:.2f} ms, transformers {b:.2f} ms, {b / a:.2f} x as fast")
        print(f"  relative error: jaxllm {own[2]:.4f}, transformers {peer[2]:.4f}")


if __name__ == "__main__":
    main()
