"""The scheduler, its requests and its prefix cache."""

from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace as Namespace

BLOCK_SIZE, BLOCKS_PER_REQUEST, BLOCK_COUNT = 4, 3, 6
FINAL_TOKEN_COUNT = BLOCK_SIZE * BLOCKS_PER_REQUEST


@dataclass
class Request:
    request_id: str
    token_ids: list[int]
    block_ids: range
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0
    num_output_placeholders: int = 0
    token_outputs: list = field(default_factory=list)
    status = Namespace(name="RUNNING")

    def __post_init__(self):
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_tokens(self):
        return len(self.token_ids)


class BlockPool:
    def __init__(self):
        self.blocks = [Namespace(block_id=index, block_hash=None) for index in range(BLOCK_COUNT)]

    def _insert_block_hash(self, block_hash, block):
        block.block_hash = block_hash

    def evict_blocks(self, block_ids):
        for block_id in block_ids:
            self.blocks[block_id].block_hash = None


PauseState = Enum("PauseState", "UNPAUSED PAUSED_ALL")


class WaitingQueue:
    def __init__(self, scheduler):
        self._scheduler, self.removed_ids = scheduler, set()

    def __iter__(self):
        scheduler = self._scheduler
        return (each for each in scheduler.requests.values() if each not in scheduler.running)

    def remove_requests(self, requests):
        self.removed_ids.update(each.request_id for each in requests)

    def prepend_request(self, request):
        self.removed_ids.remove(request.request_id)


class Scheduler:
    """Each request has blocks of its own, which stay in the prefix cache when it is preempted."""

    def __init__(self):
        self._pool = BlockPool()
        self.kv_cache_manager = Namespace(block_pool=self._pool)
        self.scheduler_config = Namespace(policy="fcfs")
        self.requests, self.running = {}, []
        self.sched_step_seq, self.max_num_running_reqs = 0, 256
        self._pause_state = PauseState.UNPAUSED
        self.waiting = WaitingQueue(self)

    def add_request(self, request):
        self.requests[request.request_id] = request

    def has_requests(self):
        return bool(self.requests)

    def get_schedulable_requests(self):
        return [
            each
            for each in self.requests.values()
            if each.num_tokens + each.num_output_placeholders < FINAL_TOKEN_COUNT
            and each.request_id not in self.waiting.removed_ids
            and self._pause_state == PauseState.UNPAUSED
        ]

    def schedule(self):
        spans = {}
        for request in self.get_schedulable_requests():
            blocks = [self._pool.blocks[block_id] for block_id in request.block_ids]
            if request not in self.running:
                self.running.append(request)
                for block in blocks[: (request.num_tokens - 1) // BLOCK_SIZE]:
                    if block.block_hash is None:
                        break
                    request.num_computed_tokens += BLOCK_SIZE
            end = request.num_tokens + request.num_output_placeholders
            spans[request.request_id] = span = range(request.num_computed_tokens, end)
            for block in blocks[span.start // BLOCK_SIZE : end // BLOCK_SIZE]:
                self._pool._insert_block_hash("hash", block)
            request.num_computed_tokens = end
            request.num_in_flight_tokens += len(span)
            request.num_output_placeholders += 1
        counts = {request_id: len(span) for request_id, span in spans.items()}
        return Namespace(
            requests=[(self.requests[request_id], span) for request_id, span in spans.items()],
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
        )

    def update_from_output(self, scheduler_output, model_output):
        outputs = {}
        for index, (request, span) in enumerate(scheduler_output.requests):
            request.num_in_flight_tokens -= len(span)
            request.num_output_placeholders -= 1
            request.token_ids += model_output.token_ids[index]
            prompt_logprobs = model_output.prompt_logprobs_dict.get(request.request_id)
            token_scores = model_output.token_scores.get(request.request_id)
            outputs[request.request_id] = (
                model_output.token_ids[index],
                [each[index].tolist() for each in model_output.logprobs[:3]],
                prompt_logprobs and [each.tolist() for each in prompt_logprobs[:3]],
                None if token_scores is None else token_scores.tolist(),
            )
            if request.num_tokens == FINAL_TOKEN_COUNT:
                self.running.remove(self.requests.pop(request.request_id))
        return outputs

    def _preempt_request(self, request, timestamp):
        request.num_computed_tokens = 0

    def _drain_deferred_frees(self):
        pass
