"""Connects step retry to SGLang's Scheduler."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable
from typing import Any

from concordia_retry import shim
from concordia_retry.errors import describe_error
from concordia_retry.wrapping import wrap_method

from .support import check_arguments, check_scheduler, check_version


def install_hooks(scheduler_class: Any) -> None:
    wrap_method(scheduler_class, "__init__", _initialize_scheduler)


def _initialize_scheduler(
    original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    try:
        check_version()
        check_arguments(args[0] if args else kwargs["server_args"])
    except Exception as error:  # the server must start whatever happens here
        shim.disable_step_retry(describe_error(error))
        return original(scheduler, *args, **kwargs)
    shim.enable_step_retry()
    original(scheduler, *args, **kwargs)
    try:
        check_scheduler(scheduler)
        wrap_method(scheduler, "event_loop_overlap", lambda loop: _run_event_loop(loop, scheduler))
    except Exception as error:
        shim.disable_step_retry(describe_error(error))
    return None


def _run_event_loop(original: Callable[[], None], scheduler: Any) -> None:
    """The scheduler's streams are final only now."""
    try:
        from sglang.srt.utils import DynamicGradMode

        from .retry import SchedulerRetry

        with DynamicGradMode():
            retry = SchedulerRetry(scheduler)
    except Exception as error:
        shim.disable_step_retry(describe_error(error))
    else:
        return retry.run_event_loop(original)
    return original()
