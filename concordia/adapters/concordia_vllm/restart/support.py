"""Which configurations of vLLM an engine restart supports."""

from typing import Any

from concordia_retry.errors import UnsupportedError
from vllm.utils.system_utils import get_mp_context

from ..versions import get_version_features


def check_config(config: Any, client_addresses: object) -> None:
    parallel, connector = config.parallel_config, config.kv_transfer_config
    multimodal = config.model_config.multimodal_config
    features = {
        "several API servers or engines": client_addresses or parallel.data_parallel_size > 1,
        "several nodes, or Ray": parallel.nnodes > 1 or parallel.use_ray,
        "vLLM's own fault tolerance": getattr(parallel, "enable_fault_tolerance", False),
        # The API server sends only the hash of an input that the dead engine had cached.
        "a multimodal model": multimodal and not multimodal.language_model_only,
        # vLLM's output handler dies at an error output for one of its requests.
        "a pooling model": config.model_config.runner_type == "pooling",
        # Another server may have freed the KV that a request names.
        "a KV or encoder connector other than Concordia's": config.ec_transfer_config
        or (connector and connector.kv_connector != "ConcordiaConnector"),
        # A forked engine would inherit the clients' connections and the event loop's wake-up pipe.
        "a forked engine (try VLLM_WORKER_MULTIPROC_METHOD=spawn)": (
            get_mp_context().get_start_method() != "spawn"
        ),
        **get_version_features(config),
    }
    for feature, is_used in features.items():
        if is_used:
            raise UnsupportedError(f"engine restart does not support {feature}")
