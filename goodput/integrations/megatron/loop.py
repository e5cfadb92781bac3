"""Follow Megatron's loop. It is attached where it would load its checkpoint, before its data is opened."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.training import async_utils, training

from goodput.attachment import OwnState, attach_framework
from goodput.integrations.adapters import around, as_phase, refuse_if
from goodput.integrations.megatron.state import FLOPS, describe, newest_step, on_resize, parts_of, require_known
from goodput.run import FrameworkRun
from goodput.utils.versions import require_names

TESTED = "0.21"
_NAMES = (
    "get_run_config get_train_state setup_model_and_optimizer load_checkpoint build_train_valid_test_data_iterators "
    "train evaluate update_num_microbatches save_checkpoint_and_time should_disable_forward_pre_hook force_param_sync "
    "normalize_callbacks unwrap_model RerunDataIterator get_rerun_state_machine get_timers"
)


def install() -> None:
    require_names(training, _NAMES, "megatron-core", TESTED)
    job = _Job()
    around(training, "load_checkpoint")(job.load_checkpoint)
    around(training, "setup_model_and_optimizer")(job.set_up)
    around(training, "build_train_valid_test_data_iterators")(job.open_data)
    around(training, "train")(job.train)


class _Job:
    run: FrameworkRun | None = None

    def __init__(self) -> None:
        self._data: list[tuple[Callable[[], Any], Any]] = []
        self._has_stale_weights = False
        self._flops_per_token = 0.0

    def load_checkpoint(self, original: Any, model: Any, optimizer: Any, scheduler: Any, **options: Any) -> Any:
        if optimizer is None or self.run:
            return original(model, optimizer, scheduler, **options)
        self._attach(model, optimizer, scheduler, lambda: original(model, optimizer, scheduler, **options))
        return self._state.iteration, getattr(self._state, FLOPS)

    def set_up(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        model, optimizer, scheduler = made = original(*args, **kwargs)
        if optimizer and not self.run:
            state = training.get_train_state()
            self._attach(model, optimizer, scheduler, lambda: (state.iteration, getattr(state, FLOPS)))
        return made

    def open_data(self, original: Any, provider: Any, **options: Any) -> Any:
        refuse_if(self.run and not options.get("build_train_dataloader", True), "data that the script iterates itself")
        datasets: dict[str, Any] = {}

        @functools.wraps(provider)
        def provide_once(*args: Any, **kwargs: Any) -> Any:
            if not datasets:
                datasets["all"] = provider(*args, **kwargs)
            return datasets["all"]

        reopen = functools.partial(original, provide_once, **options)
        self._data.append((reopen, iterators := reopen()))
        return iterators

    def train(self, original: Any, *args: Any, callback_manager: Any = None, **kwargs: Any) -> Any:
        if (run := self.run) is None:
            return original(*args, callback_manager=callback_manager, **kwargs)
        callbacks = training.normalize_callbacks(callback_manager)
        callbacks.register("on_train_step_end", functools.partial(self._step_ends, run))
        callbacks.register("on_train_end", lambda _: self._loop_ends(run))
        around(training, "update_num_microbatches")(functools.partial(self._step_begins, run))
        as_phase(run, "eval", training, "evaluate")
        as_phase(run, "own checkpoint", training, "save_checkpoint_and_time")
        as_phase(run, "data", training.RerunDataIterator, "__next__")
        *_, config, own_checkpoints = args
        as_given = dict(vars(config))
        entries = iter([False])

        def enter() -> Any:
            if next(entries, True):
                vars(config).update(as_given)
                for plan in ("save_strategy", "load_strategy"):  # a replacement has none to reuse
                    own_checkpoints.pop(plan, None)
                self._go_back(reopens_data=not run.rehearsing)
            self._has_stale_weights = self._gathers_late
            return original(*args, callback_manager=callbacks, **kwargs)

        return run.drive(enter)

    def _attach(self, model: Any, optimizer: Any, scheduler: Any, load: Callable[[], tuple[int, float]]) -> None:
        config = self._config = training.get_run_config()
        state = self._state = training.get_train_state()
        self._model = model
        self._optimizer = optimizer
        require_known(config, model, optimizer)
        self._gathers_late = self._has_stale_weights = training.should_disable_forward_pre_hook(None, optimizer)

        def load_own() -> int:
            state.iteration, flops = load()
            setattr(state, FLOPS, flops)
            return int(state.iteration)

        chunks = training.unwrap_model(model)
        attached = describe(chunks, optimizer, scheduler, state, lambda: self._has_stale_weights)
        own = OwnState(newest_step(config.checkpoint), load_own)
        self.run = attach_framework(attached, own, lambda: self._flops_per_token, on_resize)
        self.run.restart_warm_while(lambda: not async_utils.is_empty_async_queue())
        state.resume_iteration = state.iteration
        state.resume_num_floating_point_operations = getattr(state, FLOPS)
        training.update_num_microbatches(consumed_samples=state.consumed_train_samples)
        if self.run.restored and not self.run.rehearsing:
            with self.run.unrecorded():
                self._gather_weights()

    def _gather_weights(self) -> None:
        """With --overlap-param-gather the weights are stale between steps, so snapshots have only the masters."""
        if self._gathers_late:
            for each in parts_of(self._optimizer):
                each._copy_main_params_to_model_params()
            for chunk in self._model:
                chunk.start_param_sync(force_sync=True)

    def _go_back(self, *, reopens_data: bool) -> None:
        """Undo what an unfinished step has left, and go on from the restored counters."""
        for timer in training.get_timers()._timers.values():
            timer.reset()
        machine = training.get_rerun_state_machine()
        machine.state = type(machine.state).NOT_RUNNING_YET
        for chunk in self._model:
            for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                group.grad_reduce_handle = group.param_gather_handle = None
            if self._gathers_late and not chunk.remove_forward_pre_hook_handles:
                chunk.enable_forward_pre_hook()
        self._gather_weights()
        for reopen, iterators in self._data if reopens_data else ():
            for used, new in zip(nested_values(list(iterators)), nested_values(list(reopen())), strict=True):
                if used is not None:  # Megatron's evaluation holds on to the old objects
                    vars(used).update(vars(new))

    def _step_begins(self, run: FrameworkRun, original: Any, *args: Any, **kwargs: Any) -> None:
        """Megatron calls this at the top of its loop, in a step that it skips too."""
        state = self._state
        if run.step < state.iteration:
            self._optimizer.zero_grad()  # or the masters' gradients would be saved
            self._account(run)
        self._counted = state.consumed_train_samples, getattr(state, FLOPS)
        if run.skip and state.iteration + 1 not in self._config.train.iterations_to_skip:
            self._config.train.iterations_to_skip.append(state.iteration + 1)
        original(*args, **kwargs)

    def _step_ends(self, run: FrameworkRun, context: Any) -> None:
        run.end_rehearsed_step()
        run.record(loss=context.loss_dict.get("lm loss"))

    def _loop_ends(self, run: FrameworkRun) -> None:
        """Megatron may exit before `train` returns. It has gathered its weights."""
        self._has_stale_weights = False
        self._account(run)
        run.finish()

    def _account(self, run: FrameworkRun) -> None:
        state = self._state
        if run.step < state.iteration:
            samples = state.consumed_train_samples - self._counted[0]
            tokens = samples * self._config.model.transformer.max_seq_length_per_sample
            self._flops_per_token = (getattr(state, FLOPS) - self._counted[1]) / tokens
            run.record(tokens=tokens / dist.get_world_size())
            run.reached(state.iteration)
