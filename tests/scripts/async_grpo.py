"""TRL's `AsyncGRPOTrainer` with LoRA, and with `serve PORT` a stand-in for vLLM. Nothing here imports goodput.

The rollout worker, its HTTP client and the adapters' way to the server are TRL's own. The loss is a stand-in, since
TRL's attention has no backward pass on a CPU.
"""

import hashlib
import http.server
import json
import os
import signal
import sys
import time
from pathlib import Path

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def note(event, **facts):
    with Path("out/rank-0.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), "attempt": ATTEMPT, **facts}) + "\n")


class Server(http.server.BaseHTTPRequestHandler):
    """As vLLM does, it keeps adapters only in memory, refuses a name twice, and caches prefixes by that name."""

    adapters = {}  # noqa: RUF012
    cached = {}  # noqa: RUF012
    tokens = 0

    def do_GET(self):
        if self.path == "/metrics":
            return self.answer(200, f"vllm:generation_tokens_total {Server.tokens}\nvllm:num_requests_running 0\n")
        lora = {"max_lora_rank": 8, "max_loras": 64}
        config = {"lora_config": lora, "parallel_config": {"data_parallel_size": 1}}
        models = [{"id": name, "max_model_len": 96} for name in ("tiny", *self.adapters)]
        return self.answer(200, {"data": models, "version": "0.33.0", "vllm_config": config, "pid": os.getpid()})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        match self.path.partition("?")[0]:
            case "/v1/completions":
                return self.generate(asked)
            case "/v1/load_lora_adapter" if asked["lora_name"] in self.adapters:
                return self.answer(400, "this adapter has already been loaded")
            case "/v1/load_lora_adapter":
                weights = Path(asked["lora_path"], "adapter_model.safetensors").read_bytes()
                self.adapters[asked["lora_name"]] = hashlib.sha256(weights).hexdigest()
            case "/v1/unload_lora_adapter":
                self.adapters.pop(asked["lora_name"], None)
            case "/reset_prefix_cache":
                self.cached.clear()
        return self.answer(200, {"success": True})

    def generate(self, asked):
        name = asked["model"]
        if (weights := self.adapters.get(name)) is None:
            note("refused", model=name)
            return self.answer(404, "no such model")
        note("served", model=name, is_stale=self.cached.setdefault(name, weights) != weights)
        time.sleep(0.1)
        Server.tokens += 2
        likeliest = {f"token_id:{token}": -6.0 for token in range(asked["logprobs"] or 0)}
        chances = {"token_logprobs": [-1.0] * 2, "top_logprobs": [likeliest] * 2}
        return self.answer(200, {"choices": [{"token_ids": [2 + asked["seed"] % 2, 0], "logprobs": chances}]})

    def answer(self, status, reply):
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def reward(completions, index, **_):
    note("rewarded", prompt=index[0])
    return [float(place) for place in range(len(completions))]


def train(model, url):
    import datasets
    import peft
    import requests
    import torch
    import transformers
    import trl

    class Trainer(trl.AsyncGRPOTrainer):
        def compute_loss(self, model, inputs, **_):
            self._step_forward_tokens = self._step_seq_len_weighted = self._step_samples = 1.0
            trained = [each for each in model.parameters() if each.requires_grad]
            return sum((each - ATTEMPT - torch.rand(())).square().mean() for each in trained)

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            first = trainer.rollout_worker._loop_kwargs["dataset_start_index"]
            used = [first + group for group in trainer._trained_groups | trainer._dropped_groups]
            note("step", step=state.global_step, version=trainer.model_version, used=used)
            if (ATTEMPT, state.global_step) == (0, 9):
                os.kill(requests.get(f"{url}/v1/models", timeout=60).json()["pid"], signal.SIGKILL)
                time.sleep(600)
            if (ATTEMPT, state.global_step) == (1, 23):
                os.kill(os.getpid(), signal.SIGKILL)

    trl.trainer.async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # which assumes a GPU
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}<eos>{% endfor %}"
    prompts = [{"prompt": [{"role": "user", "content": str(index)}], "index": index} for index in range(2000)]
    settings = trl.AsyncGRPOConfig(
        "trained",
        max_steps=30,
        use_cpu=True,
        bf16=False,
        learning_rate=0.01,
        num_generations=2,
        max_completion_length=4,
        max_concurrent_rollouts=8,
        gradient_accumulation_steps=1,
        weight_sync_steps=2,
        vllm_server_base_url=url,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        reward,
        settings,
        datasets.Dataset.from_list(prompts),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2),
        callbacks=[Faults()],
    )
    trainer.train()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Server).serve_forever()
    train(*sys.argv[1:])
