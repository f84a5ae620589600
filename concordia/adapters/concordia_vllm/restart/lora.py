"""The LoRA adapters that utility calls have loaded, which a new engine must load again."""

from typing import Any

from .model_files import FileStats, stat_model_files


class LoraRegistry:
    def __init__(self) -> None:
        self._call_arguments: dict[tuple[int, str], Any] = {}  # by adapter id and method
        self._files: dict[int, tuple[str, FileStats]] = {}  # by adapter id, when it was loaded
        self._lost_ids: set[int] = set()  # their files now hold other weights, or none

    def record_success(self, method: str, arguments: tuple[Any, ...]) -> None:
        if method == "add_lora":
            lora_id, path = arguments[0].lora_int_id, arguments[0].lora_path
            self._call_arguments[lora_id, method] = arguments[0]
            self._files[lora_id] = path, stat_model_files(path)
            self._lost_ids.discard(lora_id)
        elif method == "pin_lora":
            self._call_arguments[arguments[0], method] = arguments[0]
        elif method == "remove_lora":
            self._files.pop(arguments[0], None)
            self._call_arguments.pop((arguments[0], "add_lora"), None)
            self._call_arguments.pop((arguments[0], "pin_lora"), None)

    def record_death(self) -> None:
        """An adapter whose files have changed was only in the dead engine's memory."""
        self._lost_ids = {
            lora_id
            for lora_id, (path, files) in self._files.items()
            if stat_model_files(path) != files
        }

    def has_lost_adapter(self, request: Any) -> bool:
        return bool(request.lora_request) and request.lora_request.lora_int_id in self._lost_ids

    def list_calls(self) -> list[tuple[str, Any]]:
        """The method and argument of each call that gives a new engine these adapters."""
        return [
            (method, argument)
            for (lora_id, method), argument in self._call_arguments.items()
            if lora_id not in self._lost_ids
        ]
