"""A stand-in for vLLM, which samples from the real weights, and a probe that notes in $OUT what the job does."""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import ray
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput


def note(event, **facts):
    with Path(os.environ["OUT"], f"rank-{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), "pid": os.getpid(), **facts}) + "\n")


def digest(tensors):
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha256(b"".join(each.detach().float().numpy().tobytes() for each in local)).hexdigest()


def fail_if_asked(place):
    """A file named for the place, and for how to fail, is a request."""
    for request in Path(os.environ["OUT"]).glob(f"{place}.*"):
        with contextlib.suppress(FileNotFoundError):
            request.unlink()
            note("fault", place=place)
            if request.suffix == ".raise":
                raise RuntimeError("this was asked for")
            if request.suffix == ".hang":
                time.sleep(3600)
            os.kill(os.getpid(), signal.SIGSTOP if request.suffix == ".stop" else signal.SIGKILL)


class Engine:
    """As vLLM under verl, it starts with random weights."""

    def __init__(self, path, length):
        self.model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path)).eval()
        self.length = length
        self.version = None
        self.serving = asyncio.Event()
        self.serving.set()

    async def load(self, weights, version):
        self.model.load_state_dict(weights)
        self.version = version

    async def generate(self, prompt_ids, **_):
        fail_if_asked("generate")
        await asyncio.sleep(float(os.environ["ROLLOUT_SECONDS"]))
        await self.serving.wait()
        ids = list(prompt_ids)
        chances = []
        with torch.no_grad():
            for _ in range(self.length):
                row = self.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
                ids.append(int(row.exp().multinomial(1)))
                chances.append(float(row[ids[-1]]))
        note("rollout", prompt=prompt_ids, version=self.version, digest=digest([self.model.model.norm.weight]))
        more = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self.version)
        return TokenOutput(token_ids=ids[-self.length :], log_probs=chances, stop_reason="completed", extra_fields=more)

    async def abort_all_requests(self, **_):
        self.serving.clear()

    async def resume_generation(self, **_):
        self.serving.set()

    async def idle(self, **_):
        pass

    sleep = wake_up = release_kv_cache = resume_kv_cache = clear_kv_cache = idle


class Replica(RolloutReplica):
    async def launch_servers(self):
        name = f"engine-{self.replica_rank}"
        node = await self.workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        beside = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        actor = ray.remote(Engine).options(name=name, num_cpus=0, scheduling_strategy=beside)
        engine = actor.remote(self.model_config.path, self.config.response_length)
        await engine.idle.remote()
        self.servers = [engine]
        self._server_handle = engine
        self._server_address = name
        if not self.replica_rank:
            watch_driver(sys.modules["verl.trainer.ppo.v1.trainer_base"])


class Sender(BaseRollout):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        register_optimizer_step_post_hook(note_update)

    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, global_steps=None, **_):
        whole = {name: tensor.detach().clone() for name, tensor in weights}
        fail_if_asked("sync")
        note("sync", version=global_steps, digest=digest([whole["model.norm.weight"]]))
        await ray.get_actor(f"engine-{torch.distributed.get_rank()}").load.remote(whole, global_steps)


def note_update(optimizer, *_):
    states = list(optimizer.state.values())
    tensors = [*optimizer.param_groups[0]["params"], *(each["exp_avg_sq"] for each in states)]
    note("update", rank=torch.distributed.get_rank(), step=int(states[0]["step"]), digest=digest(tensors))
    fail_if_asked("update")


def watch_driver(module):
    update = module.PPOTrainer._update_actor
    log = module.Tracking.log

    def update_and_note(trainer, batch, metrics):
        read = module.tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=["prompts"])
        note("batch", step=trainer.global_steps, prompts=[each.tolist() for each in read["prompts"].unbind()])
        return update(trainer, batch, metrics)

    def log_and_note(tracking, data, step, **options):
        if "critic/score/mean" in data:
            note("step", step=step, reward=data["critic/score/mean"], gap=data["training/rollout_probs_diff_max"])
        log(tracking, data, step, **options)

    module.PPOTrainer._update_actor = update_and_note
    module.Tracking.log = log_and_note
