"""PyTorch programs. Usage: with_torch.py MODE"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import torch

from tests.gpu.programs.steps import MODULUS, SIZE, create_matrix, serve

MIB = 1 << 20


class Chain:
    """A matrix on the GPU in which any wrong value spreads and stays."""

    def __init__(self, seed=1):
        self.state = torch.from_numpy(create_matrix(seed)).cuda()
        self.weights = torch.from_numpy(create_matrix(0)).cuda()

    def advance(self, count):
        for _ in range(count):
            self.state = (self.state @ self.weights) % MODULUS

    def add(self, values):
        self.state = (self.state + values.reshape(SIZE, SIZE)) % MODULUS

    def copy_through(self, size):
        """Copies the state through the end of a new allocation of `size` bytes."""
        scratch = torch.empty(size // 4, device=self.state.device)[-SIZE * SIZE :]
        scratch.copy_(self.state.flatten())
        self.advance(1)
        self.add(scratch)

    def read(self):
        return self.state.cpu().numpy()


def _create_resizing_step(chain):
    def step(_):
        for mebibytes in (1, 3, 12, 30, 50):
            chain.copy_through(mebibytes * MIB)
            chain.advance(400)
        torch.cuda.empty_cache()
        return chain.read()

    return step


def set_up_expandable():
    chain = Chain()
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return _create_resizing_step(chain)


def set_up_malloc_async():
    chain = Chain()
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    return _create_resizing_step(chain)


def set_up_compiled():
    chain = Chain()
    layer = torch.compile(lambda x, w: (x @ w + 1) % MODULUS, mode="reduce-overhead")

    def step(_):
        for _ in range(500):
            torch.compiler.cudagraph_mark_step_begin()
            chain.state = layer(chain.state, chain.weights).clone()
        return chain.read()

    return step


def set_up_threads():
    chains = [Chain(seed) for seed in range(1, 5)]
    streams = [torch.cuda.Stream() for _ in chains]
    pool = ThreadPoolExecutor(len(chains))
    torch.cuda.synchronize()

    def advance_chain(chain, stream):
        with torch.cuda.stream(stream):
            chain.advance(300)
            return bytes(chain.read())

    return lambda _: b"".join(pool.map(advance_chain, chains, streams))


def set_up_loader():
    chain = Chain()
    rows = torch.stack([torch.from_numpy(create_matrix(seed)) for seed in range(16)])
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(rows),
        shuffle=True,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
    )

    def step(_):
        for (batch,) in batches:  # each pass forks new workers
            chain.add(batch.cuda(non_blocking=True))
            chain.advance(100)
        return chain.read()

    return step


def set_up_libraries():
    assert torch.backends.cudnn.is_available()
    torch.backends.cudnn.deterministic = True
    chain = Chain()
    filters = torch.randn(16, 16, 3, 3).cuda()

    def step(round_index):
        for _ in range(200):
            chain.advance(4)
            if round_index >= 2:
                image = chain.state.view(1, 16, 64, 64)
                chain.add(torch.nn.functional.conv2d(image, filters, padding=1).round())
            if round_index >= 4:
                chain.add(torch.fft.fft(chain.state).real.round())
        return chain.read()

    return step


def set_up_out_of_memory():
    chain = Chain()
    excessive_size = 2 * torch.cuda.get_device_properties(0).total_memory

    def step(_):
        chain.advance(1000)
        try:
            chain.copy_through(excessive_size)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            chain.copy_through(32 * MIB)
        else:
            raise AssertionError("the GPU gave more memory than it has")
        chain.advance(1000)
        return chain.read()

    return step


def set_up_pinned_history():
    from tests.gpu.programs.triton_kernels import softmax

    chain, history = Chain(), torch.rand(128, 4096).pin_memory()  # 2 MiB
    probabilities, row_indices = torch.empty(16, 4096, device="cuda"), cycle(range(0, 128, 16))

    def step(_):
        rows = history[next(row_indices) :][:16]
        softmax[(16,)](rows, probabilities)
        chain.add((probabilities * 100_000).round())
        chain.advance(10)
        rows.copy_(chain.state.view(16, 4096) / MODULUS)
        return chain.read()

    return step


def set_up_image_upload():
    torch.backends.cudnn.deterministic = True
    chain, images = Chain(), torch.randint(256, (15, 3, 1024, 1024), dtype=torch.uint8)  # 45 MiB
    filters, row_indices = torch.randn(16, 3, 16, 16).cuda(), cycle(range(1024))

    def step(_):
        images[:, :, next(row_indices)] += 1
        patches = torch.nn.functional.conv2d(images.cuda().float(), filters, stride=16)
        chain.add(patches.mean(0).round())
        chain.advance(10)
        return chain.read()

    return step


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    serve(globals()[f"set_up_{sys.argv[1]}"])
