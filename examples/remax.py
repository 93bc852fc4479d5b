"""A loop of your own: ReMax (Li et al., arXiv:2310.10505), whose baseline is the greedy response.

    python examples/remax.py RECIPE.yaml [key=value ...]

Checkpoints, resuming, recovery, evaluation and metrics work as they do for the built-in loop.
"""

import sys

import hybridrl


def remax(run: hybridrl.Run) -> None:
    for step in run.remaining_steps():
        prompts = run.rollouts.next_prompts()
        batch = run.annotate(run.rollouts.sample(prompts))
        greedy = run.rollouts.sample(prompts, samples=1, temperature=0)

        baseline = greedy["reward"].repeat_interleave(run.recipe.rollout.group_size)
        advantages = (batch["reward"] - baseline).nan_to_num().float()  # NaN is "unscored".
        batch = batch.with_tokens(advantages=batch.per_token(advantages))

        stats = run.update(batch, step)
        run.record(step, batch, {**stats, "reward/greedy": float(greedy["reward"].nanmean())})


def main(file: str, *overrides: str) -> None:
    hybridrl.train(hybridrl.Recipe.load(file, overrides), loop=remax)


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(*sys.argv[1:])) if sys.argv[1:] else __doc__)
