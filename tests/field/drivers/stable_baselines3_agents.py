"""Trains stable-baselines3's PPO on CartPole and its SAC on Pendulum."""

from common import run, show_training
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env


def main():
    ppo = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=0),
        n_steps=128,
        batch_size=512,
        n_epochs=4,
        policy_kwargs={"net_arch": [256, 256]},
        seed=0,
    ).learn(3072)
    show_training([ppo.logger.name_to_value["train/loss"]], ppo.policy.parameters())

    sac = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1000, batch_size=512, seed=0).learn(140)
    show_training([float(sac.logger.name_to_value["train/critic_loss"])], sac.policy.parameters())


if __name__ == "__main__":
    run(main)
