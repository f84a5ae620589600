"""CUDA graphs for `host_cuda`: a replay repeats the captured operators on the same tensors."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_captures = []


def launch_kernel(function, *arguments, **keywords):
    """For a function that stands for one kernel, and so reads its tensors when it runs."""
    if _captures:
        _captures[-1].nodes.append((function, arguments, keywords, None))
        return
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        function(*arguments, **keywords)


class Graph(TorchDispatchMode):
    def __init__(self, **_):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not function.is_view and "empty" not in function.__name__:
            self.nodes.append((function, arguments, keywords or {}, result))
        return result

    def capture_begin(self, **_):
        _captures.append(self.__enter__())

    def capture_end(self):
        _captures.pop().__exit__(None, None, None)

    def raw_cuda_graph_exec(self):
        return 0  # nothing to upload

    def replay(self):
        launch_kernel(self._run_nodes)

    def _run_nodes(self):
        with torch.inference_mode():
            for function, arguments, keywords, targets in self.nodes:
                values = function(*arguments, **keywords)
                for target, value in zip(tree_leaves(targets), tree_leaves(values), strict=True):
                    if torch.is_tensor(target):
                        target.copy_(value)


@contextmanager
def capture_graph(cuda_graph, **_):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
