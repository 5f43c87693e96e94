"""From a file's bytes, or an array, to the pixels or samples that a processor takes."""

from jaxllm.media.decoding.audio import decode_audio
from jaxllm.media.decoding.images import decode_image
from jaxllm.media.decoding.libraries import missing_library
from jaxllm.media.decoding.limits import MediaLimits

__all__ = ["MediaLimits", "decode_audio", "decode_image", "missing_library"]
