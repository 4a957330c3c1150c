"""Trains a policy with torchrl's clipped PPO loss on rollouts of its batched pendulum."""

import torch
from common import descend, run, show_training
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

STATE = ["th", "thdot"]


def main():
    env = TransformedEnv(PendulumEnv(seed=0))
    env.append_transform(UnsqueezeTransform(dim=-1, in_keys=STATE, in_keys_inv=STATE))
    env.append_transform(CatTensors(STATE, "observation", del_keys=False))
    network = nn.Sequential(MLP(2, 2, num_cells=[128, 128]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(2, 1, num_cells=[128, 128]), in_keys=["observation"])
    estimate_advantage = GAE(gamma=0.95, lmbda=0.9, value_network=critic, average_gae=True)
    objective = ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(objective.parameters(), lr=3e-4)
    losses = []
    for _ in range(16):
        with torch.no_grad():
            starts = env.reset(env.gen_params(batch_size=[64]))
            rollout = env.rollout(32, actor, tensordict=starts, auto_reset=False)
            estimate_advantage(rollout)
        for _ in range(4):
            terms = objective(rollout.reshape(-1))
            loss = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
            losses.append(descend(optimizer, loss))
    show_training(losses, objective.parameters())


if __name__ == "__main__":
    run(main)
