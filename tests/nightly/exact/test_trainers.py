"""Hugging Face's, TRL's and Lightning's trainers, and Accelerate's loop, cut short and resumed in one process."""

import copy
import importlib
import json

import pytest
import torch
from torch.utils.data import DataLoader

import goodput
from goodput.attachment import _closing
from goodput.errors import StateError
from goodput.harness.worker import exit_status
from tests.support.tiny_llama import write_tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "learning_rate": 1e-2}
ROWS = torch.randint(5, 50, (22, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _accelerate_forgets():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def masked(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 0), "labels": ids}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": ROWS[at]} for at in torch.randperm(len(ROWS)))


def hf_trainer(folder, model=None, data=None, kind=None, callbacks=None, **arguments):
    import transformers

    transformers.set_seed(0)
    model = model or transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2))
    rows = [{"input_ids": row} for row in ROWS]
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "logging_steps": 4}
    arguments = transformers.TrainingArguments(folder / "hf", **QUIET | defaults | arguments)
    return (kind or transformers.Trainer)(model, arguments, masked, data or rows, rows[:4], callbacks=callbacks)


def outcome(trainer, **given):
    from goodput.integrations.huggingface import attach, is_attached

    result = (trainer if is_attached(trainer) else attach(trainer)).train(**given)
    logged = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    return copy.deepcopy(trainer.model.state_dict()), result.global_step, result.training_loss, logged


WORKERS = {"dataloader_num_workers": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 2, "num_train_epochs": 6},
        WORKERS,
        WORKERS | {"dataloader_persistent_workers": True, "eval_strategy": "steps", "eval_steps": 2},
        {"data": Stream(), "max_steps": 18},
    ],
    ids=["plain", "accumulation", "workers", "persistent workers", "stream"],
)
def test_a_trainer_with_a_random_collator_and_its_totals(assert_resumes, arguments):
    assert_resumes(lambda folder: outcome(hf_trainer(folder, **arguments)), 4, 4, 4)


def test_an_early_stop_is_remembered(assert_resumes):
    import transformers

    def script(folder):
        stop = transformers.EarlyStoppingCallback(2, early_stopping_threshold=99)
        every = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
        result = outcome(hf_trainer(folder, callbacks=[stop], metric_for_best_model="loss", **every))
        assert result[1] == 9
        return result

    assert_resumes(script, 5)


def test_a_callbacks_stop_holds_after_a_crash_but_not_for_a_launch_after_one_that_finished(alone, tmp_path):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 8

    def launch(*, crashes):
        steps = outcome(hf_trainer(tmp_path, callbacks=[Stop()]))[1]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exit_status, "has_failed", lambda: crashes)
            _closing.close()
        return steps

    assert [launch(crashes=each) for each in (True, False, False)] == [8, 8, 18]


def test_half_a_checkpoint_of_the_trainers_own_is_passed_over(assert_resumes):
    def script(folder):
        last = None
        if (folder / "hf/checkpoint-3").exists():
            (last := folder / "hf/checkpoint-99").mkdir(exist_ok=True)
        trainer = hf_trainer(folder, save_strategy="steps", save_steps=3)
        return outcome(trainer, resume_from_checkpoint=last and str(last))[0]

    assert_resumes(script, 8)


def test_several_trainers(assert_resumes, monkeypatch):
    monkeypatch.setenv("GOODPUT_KEEP", "1")

    def script(folder):
        first = outcome(one := hf_trainer(folder, num_train_epochs=1))
        second = outcome(two := hf_trainer(folder, copy.deepcopy(one.model), num_train_epochs=1))
        return first, second, outcome(two)

    assert_resumes(script, 3, 7, 6)


def test_a_subclass_that_saves_state_of_its_own_is_refused(alone, tmp_path):
    import transformers

    from goodput.integrations.huggingface import attach

    class Counting(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            (tmp_path / "count.json").write_text(json.dumps(self.count))

    with pytest.raises(StateError, match=r"Counting\._save_checkpoint saves state of its own"):
        attach(hf_trainer(tmp_path, kind=Counting))
    assert attach(hf_trainer(tmp_path, kind=Counting, max_steps=1), {}).train().global_step == 1


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(write_tiny_llama(tmp_path_factory.mktemp("tiny")))


def length(completions, **_):
    return [float(len(set(str(each)))) for each in completions]


WORDS = ["the", "cat", "sees", "every", "tree", "here"]
PAIRS = [(f"{a} {b}", f" {a} {a}", f" {b} tree") for a in WORDS for b in WORDS[:3]]
CHAT = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
DATA = {
    "text": lambda a, b, c: {"text": a + b},
    "pairs": lambda a, b, c: {"prompt": a, "chosen": b, "rejected": c},
    "labels": lambda a, b, c: {"prompt": a, "completion": b, "label": len(a) % 2 == 0},
    "prompts": lambda a, b, c: {"prompt": a},
    "hints": lambda a, b, c: {"prompt": a, "privileged_context": b},
    "chats": lambda a, b, c: {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]},
    "chat prompts": lambda a, b, c: {"prompt": [{"role": "user", "content": a}]},
}
SAMPLED = {"num_generations": 2, "max_completion_length": 4}
# The module, the name before "Trainer", the data, the arguments that take a model or a reward, and settings.
TRL = [
    ("", "SFT", "text", "", {}),
    ("", "DPO", "pairs", "ref_model", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    ("", "KTO", "labels", "ref_model", {}),
    ("", "Reward", "pairs", "", {}),
    ("", "GRPO", "prompts", "reward_funcs", SAMPLED | {"num_iterations": 2, "use_adaptive_entropy": True}),
    ("", "RLOO", "prompts", "reward_funcs", SAMPLED | {"steps_per_generation": 2}),
    ("", "Distillation", "chat prompts", "teacher_model", {"max_completion_length": 4}),
    (".experimental.cpo", "CPO", "pairs", "", {}),
    (".experimental.orpo", "ORPO", "pairs", "", {}),
    (".experimental.gkd", "GKD", "chats", "teacher_model", {"max_new_tokens": 4}),
    (".experimental.gold", "GOLD", "chats", "teacher_model", {"max_completion_length": 4}),
    (".experimental.gmpo", "GMPO", "prompts", "reward_funcs", SAMPLED),
    (".experimental.iw_opd", "IWOPD", "chats", "teacher_model", {"max_completion_length": 4}),
    (".experimental.sdft", "SDFT", "hints", "", SAMPLED | {"teacher_model_kind": "ema"}),
    (".experimental.sdpo", "SDPO", "hints", "reward_funcs", SAMPLED),
]


@pytest.mark.parametrize(("module", "name", "data", "takes", "settings"), TRL, ids=[each[1] for each in TRL])
def test_each_trainer_of_trl(assert_resumes, tiny, module, name, data, takes, settings):
    import datasets
    import transformers

    trl = importlib.import_module(f"trl{module}")

    def script(folder):
        transformers.set_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny, chat_template=CHAT)
        model, other = (transformers.AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2))
        other.lm_head.weight.data *= 2
        common = {"bf16": False, "per_device_train_batch_size": 4, "max_steps": 9}
        trainer = getattr(trl, f"{name}Trainer")(
            model=tiny if name in ("Reward", "SDFT", "SDPO") else model,
            args=getattr(trl, f"{name}Config")(str(folder / "hf"), **QUIET | common | settings),
            train_dataset=datasets.Dataset.from_list([DATA[data](*each) for each in PAIRS]),
            processing_class=tokenizer,
            **{takes: length if takes == "reward_funcs" else other} if takes else {},
        )
        return outcome(trainer)

    assert_resumes(script, 4, 4)


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, at):
        return ROWS[at, :4] / 50 + torch.randn(4)


class PointStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points()[at] for at in range(22))


def lightning_parts(folder, plateau=False, **options):
    import lightning

    from goodput.integrations.lightning import Goodput

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lr, self.net = 0.1, torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 4))
            self.register_buffer("averages", torch.zeros(()))

        def training_step(self, batch, _):
            self.log("loss", loss := (self.net(batch) - 1).square().mean(), on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", self.net(batch).square().mean())

        def on_train_epoch_end(self):
            self.averages += self.trainer.callback_metrics["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.lr)
            schedule = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)}
            return (
                {"optimizer": optimizer, "lr_scheduler": schedule | {"monitor": "val_loss"}} if plateau else optimizer
            )

    lightning.seed_everything(0, verbose=False)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    options = {"max_epochs": 3, "limit_val_batches": 2 * plateau} | options
    return lightning.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=[Goodput()], **quiet, **options
    ), Model()


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({"shuffle": True}, {}),
        ({"shuffle": True, "num_workers": 2, "persistent_workers": True}, {}),
        ({"shuffle": True}, {"plateau": True, "val_check_interval": 4}),
        ({"dataset": PointStream()}, {}),
    ],
    ids=["random transforms", "persistent workers", "a monitored metric", "stream"],
)
def test_lightning(assert_resumes, loading, options):
    def script(folder):
        trainer, model = lightning_parts(folder, **options)
        trainer.fit(model, DataLoader(**{"dataset": Points(), "batch_size": 4} | loading), DataLoader(ROWS[:, :4] / 50))
        return model.state_dict()

    assert_resumes(script, 3, 4, 2, 5)


def test_lightning_with_two_calls_of_fit(assert_resumes):
    def script(folder):
        trainer, model = lightning_parts(folder, max_epochs=1)
        trainer.fit(model, DataLoader(Points(), 4, shuffle=True))
        first = copy.deepcopy(model.state_dict())
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, DataLoader(Points(), 4, shuffle=True))
        return first, model.state_dict()

    assert_resumes(script, 3, 7, 6)


def test_accelerate_in_the_middle_of_its_accumulation(assert_resumes):
    import accelerate

    def script(_):
        accelerate.state.GradientState._reset_state()
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        accelerate.utils.set_seed(0)
        model = torch.nn.Linear(4, 1)
        parts = model, torch.optim.AdamW(model.parameters()), DataLoader(Points(), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*parts)
        run = goodput.attach({"model": model, "optimizer": optimizer, "data": loader})
        for _, batch in zip(run.steps(33), run.batches(loader), strict=False):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_resumes(script, 2, 3)
