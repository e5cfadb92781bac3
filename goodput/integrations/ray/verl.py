"""The profile for verl's PPO trainers: which calls its trainers take, and what its driver carries from step to step."""

import functools
import os
from typing import Any

from goodput.harness.protocol.worker import AutoAttached
from goodput.harness.worker.agent_client import AgentClient
from goodput.integrations.adapters import around, refuse_if
from goodput.integrations.ray.trainers import Layout, Profile, TrainerGroup, make_restartable
from goodput.utils.versions import installed, require_names

_TESTED = "0.9"
_NEEDED = "_load_checkpoint _fetch_one_gen_batch _submit_batch_to_rollout _reissue_inflight_prompts _compute_metrics"


def trainer_state(actor: Any) -> dict[str, Any]:
    """The policy and the critic share an actor. The reference policy does not change, and comes from the set-up."""
    state: dict[str, Any] = {}
    for role, worker in actor.worker_dict.items():
        engine = getattr(getattr(worker, "actor", worker), "engine", None)
        if engine is not None and engine.optimizer is not None:
            refuse_if(not engine.engine_config.strategy.startswith("fsdp"), f"verl's {engine.engine_config.strategy}")
            name = "critic" if role == "critic" else "model"
            parts = {"": engine.module, "_optimizer": engine.optimizer, "_scheduler": engine.lr_scheduler}
            parts["_scaler"] = getattr(engine, "scaler", None)
            state |= {name + part: value for part, value in parts.items() if value is not None}
    return state


PROFILE = Profile(
    actor="WorkerDict",
    state=trainer_state,
    set_up="init_model|critic_reset|set_loss_fn",
    updates="update_actor|train_mini_batch|train_batch",
    # vLLM's workers read a socket until the last bucket of weights has come, and SGLang would keep half of them.
    syncs="update_weights|execute_checkpoint_engine",
)


class Prompts:
    """The place in the data, with the prompts that have been given out and not yet trained on.

    Those are stored as the numbers of their batches, with a state of the loader from before the oldest.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fetch = trainer._fetch_one_gen_batch
        self._fetched = 0
        self._numbers: dict[str, int] = {}
        self._marks: dict[int, Any] = {}
        self.again: list[Any] = []
        """Batches to give out again."""
        trainer._fetch_one_gen_batch = self._fetch_and_note

    def state(self, open_prompts: set[str]) -> dict[str, Any]:
        self._marks[self._fetched] = self._trainer.train_dataloader.state_dict()
        self._numbers = {uid: number for uid, number in self._numbers.items() if uid in open_prompts}
        first = max(mark for mark in self._marks if mark <= min(self._numbers.values(), default=self._fetched))
        self._marks = {mark: state for mark, state in self._marks.items() if mark >= first}
        unused = sorted({number - first for number in self._numbers.values()})
        return {"loader": self._marks[first], "fetched": self._fetched - first, "unused": unused}

    def load(self, state: dict[str, Any]) -> None:
        self._trainer.train_dataloader.load_state_dict(state["loader"])
        self._marks = {0: state["loader"]}
        batches = [self._fetch_and_note() for _ in range(state["fetched"])]
        self.again = [batches[number] for number in state["unused"]]

    def _fetch_and_note(self) -> Any:
        if not self._marks:
            self._marks[0] = self._trainer.train_dataloader.state_dict()
        batch = self._fetch()
        self._numbers |= dict.fromkeys(batch["uid"], self._fetched)
        self._fetched += 1
        return batch


class Driver:
    """Follows one `PPOTrainer`. The snapshot comes where verl saves: after the update, while the engines sleep."""

    def __init__(self, agent: AgentClient, trainer: Any) -> None:
        is_colocated = trainer.trainer_mode != "separate_async"
        # A checkpoint engine keeps its NCCL group between syncs, and new ranks could not join that. An engine that
        # never sleeps may leave them no room to set up.
        is_kept = is_colocated and trainer.config.actor_rollout_ref.rollout.free_cache_engine
        self.group = TrainerGroup(agent, PROFILE, Layout(is_colocated, is_kept))
        self._agent = agent
        self._trainer = trainer
        self._prompts = Prompts(trainer)
        self._numbers: dict[str, float] = {}
        self._trained: set[str] = set()
        hooks: dict[str, Any] = {
            "_load_checkpoint": self._resume,
            "_reissue_inflight_prompts": self._reissue,
            "step": self._step,
            "on_step_end": self._end_step,
            "_compute_metrics": self._note_metrics,
            "fit": self._fit,
        }
        for name, hook in hooks.items():
            around(trainer, name)(hook)

    def _resume(self, load_own: Any) -> None:
        trainer = self._trainer
        own_step = _own_step(trainer.config.trainer)
        if self._agent.spec.prefers_own_checkpoint(own_step):
            load_own()
        trainer.global_steps, state = self.group.attach(own_step)
        self._agent.send(AutoAttached(installed("verl")))
        if state is not None:
            self._prompts.load(state["prompts"])
            trainer._restored_tq_prompt_count = sum(map(len, self._prompts.again))
            if state["kl"] is not None:
                trainer.kl_ctrl_in_reward.value = state["kl"]
            # Only a validation that the failure may have cut short is done again.
            settings = trainer.config.trainer
            is_due = (
                trainer.global_steps % settings.test_freq == 0 or trainer.global_steps >= trainer.total_training_steps
            )
            settings.val_before_train = bool(settings.get("val_only") or (settings.test_freq > 0 and is_due))

    def _reissue(self, reissue_own: Any) -> Any:
        from verl.utils.tensordict_utils import assign_non_tensor_data

        for batch in self._prompts.again:
            assign_non_tensor_data(batch, "global_steps", self._trainer.global_steps)
            self._trainer._submit_batch_to_rollout(batch)
        return 0 if self._prompts.again else reissue_own()

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        batch = step(*args, **kwargs)
        tags = [tag for tag in batch.tags if not tag.get("is_padding")]
        self._trained = {key.partition("_")[0] for key in batch.keys}
        self._numbers |= {"tokens": sum(tag["seq_len"] for tag in tags), "rollouts_used": len(tags)}
        self._numbers["sequence_length"] = max(self._numbers["tokens"] // max(len(tags), 1), 1)
        return batch

    def _end_step(self, sync_weights: Any) -> None:
        import transfer_queue

        trainer = self._trainer
        queued = {} if trainer.trainer_mode == "sync" else (transfer_queue.kv_list("train") or {}).get("train", {})
        unused = {uid for uid, tag in queued.items() if tag.get("is_prompt")} - self._trained
        controller = getattr(trainer, "kl_ctrl_in_reward", None)
        state = {"prompts": self._prompts.state(unused), "kl": controller and float(controller.value)}
        self.group.step_done(trainer.global_steps, state, self._numbers)
        self._numbers = {}
        sync_weights()

    def _note_metrics(self, compute: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """They come after the step's snapshot, and so go to the ledger with the next."""
        compute(batch, metrics, *args, **kwargs)
        if "critic/score/mean" in metrics:
            self._numbers["reward"] = float(metrics["critic/score/mean"])

    def _fit(self, fit: Any, *args: Any, **kwargs: Any) -> None:
        fit(*args, **kwargs)
        self.group.finish()


def _own_step(settings: Any) -> int:
    """Of the checkpoint that verl would resume by itself."""
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

    folder = settings.resume_from_path if settings.resume_mode == "resume_path" else None
    if settings.resume_mode == "auto":
        folder = find_latest_ckpt_path(os.path.abspath(settings.default_local_dir))  # noqa: PTH100
    return int(folder.rpartition("global_step_")[2]) if folder else 0


def install(agent: AgentClient) -> None:
    from verl.single_controller.ray import RayWorkerGroup
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    require_names(PPOTrainer, _NEEDED, "verl", _TESTED)

    @around(PPOTrainer, "init")
    def attach_first(init: Any, trainer: Any) -> None:
        group = Driver(agent, trainer).group
        make_restartable(PROFILE)

        @around(RayWorkerGroup, "execute_all_async")
        def call(execute: Any, ranks: Any, name: str, *args: Any, **kwargs: Any) -> list[Any]:
            return group.call(ranks.workers, name, functools.partial(execute, ranks, name, *args, **kwargs))

        init(trainer)
