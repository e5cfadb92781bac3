"""RLlib's PPO on CartPole, as its guide has it, with its own checkpoints. A file in `out` can make the game hang."""

import json
import os
import time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.algorithms.ppo import PPOConfig

OUT = Path("out").absolute()


class Game(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()

    def reset(self, **options):
        if (OUT / "game.hang").exists():
            (OUT / "game.hang").unlink()
            time.sleep(3600)
        return super().reset(**options)


config = (
    PPOConfig()
    .environment(Game)
    .env_runners(num_env_runners=1, sample_timeout_s=None)
    .learners(num_learners=1)
    .training(train_batch_size_per_learner=256, minibatch_size=256, num_epochs=1)
)
algorithm = config.build_algo()
if saved := sorted(Path().glob("saved-*")):
    algorithm.restore_from_path(saved[-1].absolute())
while not (OUT / "end").exists():
    step = algorithm.train()["training_iteration"]
    Path(algorithm.save_to_path(Path("saving").absolute())).rename(f"saved-{step:06}")
    with (OUT / "driver.jsonl").open("a") as file:
        file.write(json.dumps({"event": "step", "time": time.time(), "pid": os.getpid(), "step": step}) + "\n")
algorithm.stop()
