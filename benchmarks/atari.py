"""Did a trained agent learn to see? Prints its returns beside those of policies that can't, as in docs/results.md."""

import argparse
from contextlib import closing
from itertools import combinations_with_replacement
from pathlib import Path

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from ssl_framework import R2D2
from ssl_framework.agents.actors import Policy, Steps
from ssl_framework.seeding import seeded

HOLDS = (1, 2, 4)
# The rounds of the search for a routine: the episodes that each routine plays, and how many routines stay in.
ROUNDS = ((1, 16), (8, 1))


def returns(agent: R2D2, policy: Policy, episodes: int, epsilon: float, seed: int = 1) -> Tensor:
    """With another seed than that of the run's validations."""
    actors = agent._new_actors(torch.full([episodes], epsilon), seed)
    with closing(actors), seeded(seed, device=agent.device):
        return actors.play_episodes(policy, filmed=0)[0]


def blindfolded(agent: R2D2) -> Policy:
    """The agent with its memory, actions and rewards, but shown the first frames throughout."""
    first: list[Tensor] = []

    def policy(observations: Tensor, steps: Steps, states: Tensor) -> tuple[Tensor, Tensor]:
        first[:] = first or [observations]
        return agent.policy(first[0], steps, states)

    return policy


def following(routines: Tensor, actions: int) -> Policy:
    """Each actor has a row (a, b, hold): it takes action a for `hold` steps, then b for as long, and so on."""
    a, b, hold = routines.T
    return lambda _, steps, states: (F.one_hot(a.where(steps.age // hold % 2 == 0, b), actions), states)


def best_routine(agent: R2D2, epsilon: float) -> Tensor:
    """It is chosen on other episodes than it is scored on."""
    pairs = combinations_with_replacement(range(agent.actions), 2)
    routines = torch.tensor([(a, b, hold) for a, b in pairs for hold in (HOLDS if a != b else HOLDS[:1])])
    for number, (episodes, kept) in enumerate(ROUNDS, start=1):
        policy = following(routines.repeat(episodes, 1), agent.actions)
        scores = returns(agent, policy, episodes * len(routines), epsilon, seed=1000 * number)
        routines = routines[scores.view(episodes, -1).mean(0).argsort(descending=True, stable=True)[:kept]]
    return routines[0]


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
    routine = best_routine(agent, epsilon)
    name = "The best routine: actions {} and {} in turn, for {} steps each".format(*routine.tolist())
    print(row(name, returns(agent, following(routine.expand(args.episodes, 3), agent.actions), args.episodes, epsilon)))


if __name__ == "__main__":
    main()
