"""Engine restart: when EngineCore dies, the API server starts another and continues its requests.

The API server's connections, detokenizers and parsers never notice.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import vllm
from concordia_retry import supervisor
from concordia_retry.errors import describe_error
from concordia_retry.wrapping import wrap_method

from ..versions import check_version


def install_restart_hooks() -> None:
    try:
        check_version(vllm.__version__)
        from vllm.v1.engine import utils
        from vllm.v1.engine.core_client import EngineCoreClient

        from .engine_spare import get_context
        from .resume import install_resume_hooks
        from .warm_up import install_warm_up_hook

        install_resume_hooks()
        install_warm_up_hook()
        wrap_method(utils, "get_mp_context", get_context)
        wrap_method(EngineCoreClient, "make_async_mp_client", _create_client)
    except Exception as error:  # the server must start whatever happens here
        supervisor.report_event("no_engine_restart", reason=describe_error(error))


def _create_client(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = signature(original).bind(*args, **kwargs).arguments
    try:
        from .client import RestartingClient
        from .launcher import EngineLauncher
        from .support import check_config

        check_config(arguments["vllm_config"], arguments.get("client_addresses"))
        launcher = EngineLauncher(original, arguments)
    except Exception as error:
        supervisor.report_event("no_engine_restart", reason=describe_error(error))
        return original(**arguments)
    return RestartingClient(launcher)
