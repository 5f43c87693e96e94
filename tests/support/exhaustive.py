"""Whether to run all the combinations that CI only samples."""

import os

IS_EXHAUSTIVE = bool(os.environ.get("JAXLLM_EXHAUSTIVE"))
