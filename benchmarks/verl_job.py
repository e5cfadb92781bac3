"""verl's own GRPO command on CPUs, with a tiny Llama. The tests share it."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parents[1] / "tests/scripts/verl"
PACKAGES = Path(sys.prefix, "extras/verl")
PROMPTS_IN_A_STEP = 4
ROLLOUTS_IN_A_STEP = 16
_SETTINGS = f"""
algorithm.adv_estimator=grpo data.train_files=prompts.parquet data.val_files=prompts.parquet
data.train_batch_size={PROMPTS_IN_A_STEP} data.max_prompt_length=32 data.max_response_length=4
data.dataloader_num_workers=0 data.seed=0
@model.path=tiny @model.use_remove_padding=false +@model.override_config.attn_implementation=eager
@model.enable_gradient_checkpointing=false @actor.strategy=fsdp2 @actor.optim.lr=3e-3
+@actor.fsdp_config.mixed_precision.param_dtype=fp32 @actor.ppo_mini_batch_size=4 @actor.ppo_micro_batch_size_per_gpu=8
@rollout.name=cpu @rollout.n=4 @rollout.tensor_model_parallel_size=1 @rollout.agent.num_workers=1
@rollout.log_prob_micro_batch_size_per_gpu=8 @rollout.calculate_log_probs=true reward.num_workers=1
reward.custom_reward_function.path={SCRIPTS}/letters.py reward.custom_reward_function.name=reward
transfer_queue.backend.SimpleStorage.num_data_storage_units=1 trainer.device=cpu
trainer.logger=[console] trainer.val_before_train=false trainer.default_local_dir=own
"""


def command(nodes: int = 1) -> list[str]:
    """With two ranks in all."""
    settings = _SETTINGS.replace("@", "actor_rollout_ref.").split()
    return [
        "-m",
        "verl.trainer.main_ppo",
        *settings,
        f"trainer.nnodes={nodes}",
        f"trainer.n_gpus_per_node={2 // nodes}",
    ]


def resources(gpus: int) -> str:
    """Flags of `ray start`, for a node that claims to have what verl asks for."""
    return f"--num-cpus=12 --num-gpus={gpus} --object-store-memory=200000000"


def prepare(folder: Path, prompts: int = 2048) -> dict[str, str]:
    """Write the model and the prompts, and return the job's variables."""
    import pyarrow.parquet
    import tokenizers
    import torch
    import transformers

    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<eos>", *sorted(bytes_.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(words)}, []))
    inner.pre_tokenizer = bytes_(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    wrap: Any = transformers.PreTrainedTokenizerFast
    tokenizer = wrap(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}<eos>{% endfor %}"
    tokenizer.save_pretrained(folder / "tiny")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.LlamaConfig.from_dict(sizes | tokens | {"tie_word_embeddings": True})
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
    same = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [
        same | {"prompt": [{"role": "user", "content": f"count {index}"}], "extra_info": {"index": index}}
        for index in range(prompts)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "prompts.parquet")
    (folder / "out").mkdir(exist_ok=True)
    # The stand-ins are installed, as what they stand for is. A job's own code is read again at each restart.
    shutil.copytree(SCRIPTS, folder / "site-packages", dirs_exist_ok=True)
    path = [PACKAGES, folder / "site-packages", os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
        "OUT": str(folder / "out"),
        "ROLLOUT_SECONDS": "0.5",
        "TORCHDYNAMO_DISABLE": "1",
        "TQ_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "cache"),
        "RAY_worker_niceness": "0",
    }
