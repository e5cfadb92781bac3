"""torchtitan under `--auto-attach`, or as `-m goodput.integrations.torchtitan` in place of `-m torchtitan.train`."""

from collections.abc import Iterator
from typing import Any

from torchtitan import trainer as titan

from goodput.attachment import OwnState, attach_framework
from goodput.checkpoint.state.modules import Stages
from goodput.errors import StateError
from goodput.integrations.adapters import Stateful, around, as_phase, is_unfinished
from goodput.run import FrameworkRun
from goodput.utils.versions import require_names

TESTED = "0.5"
_NAMES = "Trainer.train Trainer.train_step Trainer.should_continue_training Trainer.microbatch_generator TrainingEngine"
_OF_A_TRAINER = (
    "dataloader gradient_accumulation_steps num_pp_microbatches engine.model_parts engine.optim.optimizers.optimizers "
    "engine.optim.lr_schedulers engine.optim.ema engine.num_completed_steps engine.ntokens_seen engine.load_checkpoint "
    "engine.save_checkpoint engine.forward_backward engine.pp_has_last_stage engine.parallelism_context.cp"
)


def install() -> None:
    require_names(titan, _NAMES, "torchtitan", TESTED)
    if not hasattr(titan.Trainer.train, "is_attached"):
        around(titan.Trainer, "train")(lambda train, trainer: _Job(trainer).run.drive(lambda: train(trainer)))
        titan.Trainer.train.is_attached = True


class _Job:
    run: FrameworkRun

    def __init__(self, trainer: Any) -> None:
        require_names(trainer, _OF_A_TRAINER, "torchtitan", TESTED)
        self._trainer = trainer
        self._engine = engine = trainer.engine
        self._flops_per_token = 0.0
        checkpointer = getattr(engine, "checkpointer", None)
        state = {
            "model": engine.model_parts[0] if len(engine.model_parts) == 1 else Stages(engine.model_parts),
            **{f"optimizer{index or ''}": each for index, each in enumerate(engine.optim.optimizers.optimizers)},
            **{f"lr_scheduler{index or ''}": each for index, each in enumerate(engine.optim.lr_schedulers)},
            "train_state": Stateful(engine.state_dict, engine.load_state_dict),
            "dataloader": trainer.dataloader,
        }
        if engine.optim.ema is not None:
            state["ema"] = engine.optim.ema
        own = OwnState(checkpointer._find_load_step() if checkpointer else 0, self._load_own)
        self.run = run = attach_framework(state, own, lambda: self._flops_per_token, self._on_resize)
        run.restart_warm_while(lambda: is_unfinished(getattr(checkpointer, "save_future", None)))
        engine.load_checkpoint = lambda: False
        around(trainer, "should_continue_training")(self._between_steps)
        around(trainer, "train_step")(self._step)
        around(engine, "forward_backward")(self._forward_backward)
        as_phase(run, "own checkpoint", engine, "save_checkpoint")
        if hasattr(trainer, "validator"):
            as_phase(run, "eval", trainer.validator, "validate")

    def _load_own(self) -> int:
        self._engine.load_checkpoint()
        return int(self._engine.num_completed_steps)

    def _between_steps(self, original: Any) -> Any:
        self.run.reached(self._engine.num_completed_steps)
        return original()

    def _step(self, original: Any, microbatches: Iterator[Any]) -> None:
        batches = self._timed(microbatches)
        if self.run.skip:
            for _ in range(self._trainer.gradient_accumulation_steps * self._trainer.num_pp_microbatches):
                next(batches)
            self._engine.optim.lr_schedulers.step()
            self._engine.num_completed_steps += 1
        else:
            original(batches)
        self.run.end_rehearsed_step()

    def _timed(self, microbatches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.run.phase("data"):
                microbatch = next(microbatches)
            yield microbatch

    def _forward_backward(self, original: Any, **inputs: Any) -> Any:
        engine = self._engine
        ranks = engine.parallelism_context
        before = engine.ntokens_seen
        result = original(**inputs)
        tokens = (engine.ntokens_seen - before) * ranks.cp  # of this data-parallel group, as its FLOPs are
        groups = ranks.dp_replicate * ranks.dp_shard
        self._flops_per_token = result.num_flops / tokens
        self.run.record(tokens=tokens * groups / ranks.world_size)
        if engine.pp_has_last_stage:  # it is this rank's share of the mean
            self.run.record(loss=result.loss * groups * ranks.cp)
        return result

    def _on_resize(self, key: str, old: list[Any]) -> Any:
        checkpointer = self._trainer.config.checkpointer
        if key == "dataloader" and checkpointer and key in checkpointer.exclude_from_loading:
            return {}
        raise StateError(
            f"{key} cannot be divided among another number of data-parallel ranks. To start the data again, as "
            "torchtitan would have to, add `dataloader` to checkpointer.exclude_from_loading"
        )


if __name__ == "__main__":
    from torchtitan.train import main

    install()
    main()
