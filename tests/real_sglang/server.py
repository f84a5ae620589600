"""SGLang's scheduler process on the host, with this process as its tokenizer and clients."""

from array import array
from collections import defaultdict, deque

import pytest
import torch
from concordia_retry.wrapping import wrap_method
from concordia_sglang.scheduler_state import requeue_requests
from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
from sglang.srt.constrained.grammar_manager import GrammarManager
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.managers.scheduler_components.request_list import KeyedReqList, ListKind, move
from sglang.srt.managers.scheduler_components.request_receiver import (
    SchedulerRequestReceiver as RequestReceiver,
)
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args
from transformers import LlamaConfig, LlamaForCausalLM

from tests.fakes.host_cuda import HostCudaMode

VOCABULARY_SIZE = 256
ITERATION_SECONDS = 0.1
RESPONSE_FIELDS = """output_token_logprobs_val output_top_logprobs_idx
    output_token_ids_logprobs_val input_token_logprobs_val input_top_logprobs_idx""".split()  # noqa: SIM905
OPTIONS = """--device=cuda --skip-tokenizer-init --dtype=float32 --context-length=128
    --max-total-tokens=256 --max-running-requests=6 --chunked-prefill-size=32
    --attention-backend=fa3 --sampling-backend=pytorch --mem-fraction-static=0.8
    --cuda-graph-bs-decode 1 2 6 --cuda-graph-bs-prefill 8 32
    --cuda-graph-backend-prefill=breakable"""


def write_model(directory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=VOCABULARY_SIZE, initializer_range=0.2, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(directory)


def parse_options(directory, options):
    return prepare_server_args([f"--model-path={directory}", *OPTIONS.split(), *options.split()])


def create_request(request_id, prompt, sampling, **fields):
    parameters = SamplingParams(**{"max_new_tokens": 8, "ignore_eos": True} | sampling)
    parameters.normalize(None)
    defaults = dict.fromkeys(["input_text", "input_embeds", "mm_inputs", "token_type_ids"])
    defaults |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
    defaults |= {"token_ids_logprob": None, "stream": True}
    return TokenizedGenerateReqInput(
        rid=request_id,
        input_ids=array("q", prompt),
        sampling_params=parameters,
        **defaults | fields,
    )


class Grammar(BaseGrammarObject):
    """A token's residue depends on all accepted tokens, so one accepted twice changes the rest."""

    state = 0
    on_token = staticmethod(lambda token: None)

    def accept_token(self, token):
        self.state += token + 1
        self.on_token(token)

    def allocate_vocab_mask(self, vocab_size, batch_size, device):
        return torch.zeros(batch_size, vocab_size, dtype=torch.bool, pin_memory=True)

    def fill_vocab_mask(self, vocab_mask, idx):
        vocab_mask[idx] = torch.arange(VOCABULARY_SIZE) % 4 != self.state % 4

    def move_vocab_mask(self, vocab_mask, device):
        return vocab_mask.to(device)

    def apply_vocab_mask(self, logits, vocab_mask):
        logits.masked_fill_(vocab_mask, -torch.inf)


class OperatorMode(HostCudaMode):
    """Makes each call of PyTorch a point for `Gpu.add_hook`."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self.call_count = gpu, 0

    def __torch_function__(self, *arguments, **keywords):
        if self._gpu.is_in_step and self._gpu.baselines:
            self.call_count += 1
            self._gpu.run_work("operator")
        return super().__torch_function__(*arguments, **keywords)


class Server:
    """A process can create only one. Each `serve` runs the event loop with a new adapter."""

    def __init__(self, directory, options, gpu):
        self.gpu, self.mode = gpu, OperatorMode(gpu)
        arguments = parse_options(directory, options)
        arguments.resolve_once()
        scheduler_module.load_plugins()
        ranks = scheduler_module.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        scheduler_module.publish(arguments, role="scheduler", ranks=ranks)
        with self.mode:
            self.scheduler = scheduler_module.Scheduler(arguments, PortArgs.init_new(arguments))
        self.runner = self.scheduler.tp_worker.model_runner
        assert gpu.is_enabled, gpu.disabled_reason

    def serve(self, *rounds, before_forward=lambda batch: None):
        """Sends each list of messages once the scheduler is idle. Returns responses by request."""
        scheduler, gpu = self.scheduler, self.gpu
        self.responses, self._rounds = defaultdict(lambda: defaultdict(list)), deque(rounds)
        self.pending_messages = []  # for the next iteration, idle or not
        self.mode.call_count = self.computed_token_count = 0
        for values in gpu.gap_reasons, gpu.retries, gpu.repairs, gpu.refusals:
            values.clear()

        def run_forward(original, batch, **keywords):
            self.computed_token_count += len(batch.out_cache_loc)
            before_forward(batch)
            return original(batch, **keywords)

        attributes = dict(vars(scheduler)), dict(vars(scheduler.tp_worker))
        with pytest.MonkeyPatch.context() as monkeypatch, self.mode:
            monkeypatch.setattr(SenderWrapper, "send_output", self._receive_output)
            monkeypatch.setattr(RequestReceiver, "recv_requests", self._send_messages)
            monkeypatch.setattr(GrammarManager, "process_req_with_grammar", self._attach_grammar)
            wrap_method(scheduler.tp_worker, "forward_batch_generation", run_forward)
            try:
                scheduler.run_event_loop()
            finally:
                for owner, saved in zip((scheduler, scheduler.tp_worker), attributes, strict=True):
                    for name, value in list(vars(owner).items()):
                        if hasattr(value, "__wrapped__"):
                            delattr(owner, name)
                            vars(owner).update({name: saved[name]} if name in saved else {})
                scheduler.gracefully_exit = False
                requeue_requests(scheduler)  # empties the radix tree too
                move(scheduler.waiting_queue, KeyedReqList(ListKind.WAITING))
                gpu.reset()
        return self.responses

    def _send_messages(self, local_reqs):
        self.gpu.seconds += ITERATION_SECONDS
        if not self.scheduler.is_fully_idle() or self.gpu.is_fault_pending:
            return [self.pending_messages.pop()] if self.pending_messages else []
        self.scheduler.on_idle()  # with SGLang's check for leaked slots
        self.gpu.begin_step()
        self.scheduler.gracefully_exit = not self._rounds
        return self._rounds.popleft() if self._rounds else []

    def _attach_grammar(self, request):
        request.grammar = Grammar() if request.rid == "structured" else None

    def _receive_output(self, output, request=None):
        if isinstance(output, AbortReq):
            self.responses[output.rid]["error"].append(output.finished_reason["status_code"])
        for index, request_id in enumerate(getattr(output, "rids", None) or ()):
            start, stop = output.output_ids_offsets[index : index + 2]
            self.responses[request_id]["output_ids"] += output.output_ids_flat[start:stop]
            for name in RESPONSE_FIELDS:
                if (values := getattr(output, name)) and values[index]:
                    self.responses[request_id][name] += values[index]
