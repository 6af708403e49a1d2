"""Did a trained agent learn to see? Prints its returns beside those of policies that can't, as in docs/atari.md."""

import argparse
from contextlib import closing
from pathlib import Path

import torch
from scipy import stats
from torch import Tensor

from ssl_framework import R2D2
from ssl_framework.agents.actors import Policy, Steps
from ssl_framework.seeding import seeded


def returns(agent: R2D2, policy: Policy, episodes: int, epsilon: float) -> Tensor:
    """From other starts than those of the run's validations."""
    actors = agent._new_actors(torch.full([episodes], epsilon), seed=1)
    with closing(actors), seeded(1, device=agent.device):
        return actors.play_episodes(policy, filmed=0)[0]


def blindfolded(agent: R2D2) -> Policy:
    """The agent with its memory, actions and rewards, but shown the first frames throughout."""
    first: list[Tensor] = []

    def policy(observations: Tensor, steps: Steps, states: Tensor) -> tuple[Tensor, Tensor]:
        first[:] = first or [observations]
        return agent.policy(first[0], steps, states)

    return policy


def holding(actions: int) -> Policy:
    """Actor i always takes action i."""
    return lambda observations, steps, states: (torch.eye(actions), states)


def row(name: str, values: Tensor) -> str:
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"| {name} | {values.mean():,.0f} ± {margin:,.0f} | {values.min():,.0f} | {values.max():,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path, help="of agents for one game")
    parser.add_argument("--episodes", type=int, default=30)
    args = parser.parse_args()

    print("| Policy | Mean return | Lowest | Highest |\n" + "|---" * 4 + "|")
    for checkpoint in args.checkpoints:
        agent = R2D2.load_from_checkpoint(checkpoint, map_location="cpu").eval()
        name, epsilon = f"`{agent.hparams['objective']}`", float(agent.hparams["eval_epsilon"])
        for label, policy in ((name, agent.policy), (f"{name}, blindfolded", blindfolded(agent))):
            print(row(label, returns(agent, policy, args.episodes, epsilon)), flush=True)
    print(row("Random actions", returns(agent, blindfolded(agent), args.episodes, epsilon=1.0)))
    print(row("Each action, held down", returns(agent, holding(agent.actions), agent.actions, epsilon=0.0)))


if __name__ == "__main__":
    main()
