"""Updates of a Hugging Face `Trainer` that is attached by `--auto-attach`."""

import torch

from tests.support.jobs import TORCHRUN
from tests.support.states import assert_same
from tests.support.steering import trains_on, update, write_recipe

SCRIPT = """
import json, os, sys, time
import torch, transformers
import recipe

class Notes(transformers.TrainerCallback):
    done = 0

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        recipe.before_update(model, self.done)
        self.done += 1

    def on_step_end(self, args, state, control, **_):
        if out == "out":
            time.sleep(recipe.SECONDS)
            with open(f"out/rank-{args.process_index}.jsonl", "a") as file:
                note = dict(event="step", step=state.global_step - 1, rank=args.process_index, time=time.time())
                print(json.dumps(note | dict(name=recipe.NAME)), file=file)
        control.should_training_stop |= state.global_step == int(os.environ.get("LAST", -1))

os.makedirs(out := os.environ.get("OUT", "out"), exist_ok=True)
transformers.set_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(5, 9, (200, 8))]
arguments = transformers.TrainingArguments(
    "hf", use_cpu=True, disable_tqdm=True, report_to=[], save_strategy="no", learning_rate=1e-2, max_steps=10**6,
    per_device_train_batch_size=4, lr_scheduler_type="constant", ddp_backend="gloo",
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Notes()])
trainer.train()
if arguments.process_index == 0:
    torch.save(model.state_dict(), f"{out}/weights.pt")
"""


def test_each_update_gets_its_verdict_and_the_end_is_that_of_an_unbroken_run(lab):
    write_recipe(lab, seconds=0.1)
    script = lab.script(SCRIPT, "job/train.py")
    job = lab.run("--auto-attach", script)
    trains_on(lab, job)
    write_recipe(lab, "broken", at_import="import missing")
    assert "ModuleNotFoundError" in update(lab, "--trial=4", code=1)
    write_recipe(lab, "late", "assert done < 10, 'a late bug'")
    assert "a late bug" in update(lab, "--trial=14", code=1)
    write_recipe(lab, "diverging", "[each.data.normal_(std=3) for each in model.parameters()]", 0.1)
    assert "turned back, for its loss" in update(lab, "--trial=12", code=1)
    write_recipe(lab, "slow", seconds=0.6)
    assert "turned back, for its speed: identical for 10 steps" in update(lab, "--trial=10", code=1)
    write_recipe(lab, "second")
    assert "kept: identical for 10 steps" in update(lab, "--trial=10")
    trains_on(lab, job, "second")
    last = {"LAST": str(int(lab.goodput("stop", lab.run_dir).wait().split()[-2]) + 3)}
    assert "not exact" not in job.wait(75)
    lab.run("--auto-attach", script, env=last).wait()
    lab.start(*TORCHRUN, "--standalone", "--nproc-per-node=2", script, env=last | {"OUT": "unbroken"}).wait()
    assert_same(torch.load(lab.out / "weights.pt"), torch.load(lab.folder / "unbroken/weights.pt"))


def test_a_small_change_is_different_but_sound(lab):
    write_recipe(lab)
    job = lab.run("--auto-attach", lab.script(SCRIPT, "job/train.py"))
    trains_on(lab, job)
    write_recipe(lab, "decaying", "[each.data.mul_(0.9999) for each in model.parameters()]")
    assert "kept: differs from step" in update(lab, "--trial=4")
    trains_on(lab, job, "decaying")
    lab.goodput("stop", lab.run_dir).wait()
    job.wait(75)
