"""The driver's part of an algorithm: from rewards to advantages, and from a batch to updates.

The advantages are pure functions in float64, and rows without a reward never reach them. What a
row's tokens have in common is worked out from its header, and spread over them by the trainer.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from hybridrl.algorithms import objectives
from hybridrl.algorithms.distillation import DistillationObjective, with_teachers_term
from hybridrl.core import plugins
from hybridrl.core.batch import Batch, Deferred, has_input
from hybridrl.core.config.algorithm import AlgorithmSettings, TeacherSettings
from hybridrl.core.errors import RunError
from hybridrl.core.failures import failed, with_failures_last
from hybridrl.core.microbatch import Objective
from hybridrl.core.routes import ROUTES
from hybridrl.core.sampling import SamplingParams

_LOSSES = {"clipped": objectives.clipped, "gspo": objectives.gspo, "cispo": objectives.cispo}
_TOKENS_AT_ONCE = 2**14
"""How many tokens GAE works on at once: few enough to stay in the processor's cache."""


class Algorithm:
    def __init__(
        self,
        settings: AlgorithmSettings,
        max_new_tokens: int,
        updates_per_step: int = 1,
        passes_per_step: int = 1,
        savings_off: Collection[str] = (),
        sampling: SamplingParams = SamplingParams(),  # noqa: B008 (it is immutable)
        teacher: TeacherSettings | None = None,
    ) -> None:
        self.settings = settings = settings.with_preset()
        self._max_new_tokens = max_new_tokens
        self._updates, self._passes = updates_per_step, passes_per_step
        built_in: dict[str, Callable[[Batch], Tensor]] = {
            "group_std": lambda batch: group_std(batch["reward"], batch["group"]),
            "group_mean": lambda batch: group_mean(batch["reward"], batch["group"]),
            "leave_one_out": lambda batch: leave_one_out(batch["reward"], batch["group"]),
            "returns": lambda batch: self._gae(batch, torch.zeros(len(batch["loss_mask"])), 1.0),
            "gae": lambda batch: self._gae(batch, batch["values"], settings.gae_lambda),
        }
        self._advantage = plugins.choose(settings.advantage, built_in, "algorithm.advantage")
        loss = plugins.choose(settings.loss, _LOSSES, "algorithm.loss")
        self.objective = objectives.PolicyObjective(settings, loss, sampling)
        self._teacher = teacher
        if teacher:
            self.objective = DistillationObjective(settings, loss, sampling, teacher)
        self._first_to_score = int(passes_per_step == 1 and "reuse_logprobs" not in savings_off)
        # A loss or an objective of the user's own may be more than a multiple of the advantage.
        self._skips_groups = (
            settings.loss in _LOSSES
            and not (settings.entropy_coef or (settings.kl_coef and settings.kl_in == "loss"))
            and "skip_groups" not in savings_off
            and not teacher
        )

    def with_advantages(self, batch: Batch) -> Batch:
        """Add `advantages` [tokens], and for a critic `returns`. Unscored rows get 0."""
        batch = self._with_advantages_of_rewards(batch)
        if self._teacher and not self._teacher.top_k:
            return with_teachers_term(batch, self._teacher.weight)
        return batch

    def _with_advantages_of_rewards(self, batch: Batch) -> Batch:
        scored = batch["reward"].isfinite()
        inner = self._with_total_rewards(batch.select(scored))
        found = torch.as_tensor(self._advantage(inner) if len(inner) else []).double()
        if found.shape not in ((len(inner),), (tokens := int(inner["length"].sum()),)):
            raise RunError(
                f"algorithm.advantage gave shape {list(found.shape)}. It must give one value for "
                f"each of the {len(inner)} rows, or for each of the {tokens} tokens."
            )
        if len(found) == len(inner) and "values" not in inner:
            return batch.with_tokens(advantages=self._row_advantages(batch, scored, inner, found))
        sampled = inner["loss_mask"]
        found = _finite((inner.per_token(found) if len(found) == len(inner) else found)[sampled])
        places = batch.per_token(scored) & batch["loss_mask"]

        def spread(values: Tensor) -> Tensor:
            return torch.zeros(len(places)).masked_scatter(places, values.float())

        if "values" in inner:
            batch = batch.with_tokens(returns=spread(found + inner["values"][sampled]))
        found = whiten(found) if self.settings.whiten else found
        return batch.with_tokens(advantages=spread(lowered_advantages(inner, found)))

    def updates(self, batch: Batch, for_policy: bool = True) -> list[Batch]:
        """Cut a batch into one pass's updates, and give every token its `loss_weight`.

        Rows that cannot change the gradient are left out, but still count in the others' weights.
        """
        counted = batch["reward"].isfinite()
        if self.settings.mask_truncated:
            counted &= ~_truncated(batch)
        needed = counted
        is_built_in = isinstance(self.objective, objectives.PolicyObjective)
        if for_policy and is_built_in and self._skips_groups:
            moving = batch["group"][batch.has_advantage()]
            needed = counted & torch.isin(batch["group"], moving)
        lengths = batch.sums("loss_mask")
        updates = []
        for rows in self._rows_of_updates(batch["group"]):
            kept = rows[needed[rows]]
            part = batch.select(kept)
            weights = self._loss_weights(lengths[kept], lengths[rows[counted[rows]]])
            spread = Deferred(part.only().with_rows(value=weights.float()), _at_all_tokens)
            updates.append(part.with_tokens(loss_weight=spread))
        return updates

    def plan_step(
        self,
        batch: Batch,
        step: int,
        objective: Objective,
        old_logprobs: Callable[[list[Batch]], list[Batch]],
    ) -> tuple[list[Batch], Callable[[list[dict[str, float]], float], dict[str, Any]]]:
        """Return the batch of each of a step's optimizer steps, for the policy or the critic.

        Also returns the function that makes metrics of their statistics and the learning rate.
        A first update that is not repeated needs no `old_logprobs`: its forward pass gives them.
        """
        for role, name in objective.roles.items():
            if name not in batch:
                raise RunError(f"The loss needs the {role}'s '{name}'. Call run.annotate first.")
        batch = batch.with_tokens(current=_current_tokens(batch, step))
        parts = self.updates(batch, for_policy=objective is self.objective)
        parts = [part.only("tokens", "loss_mask", *objective.fields) for part in parts]
        if "old_logprobs" in objective.fields and (later := parts[self._first_to_score :]):
            pairs = zip(later, old_logprobs(later), strict=True)
            parts[self._first_to_score :] = [part.merge(old) for part, old in pairs]
        return parts * self._passes, lambda updates, lr: objective.metrics(updates, parts, lr)

    def _row_advantages(
        self, batch: Batch, scored: Tensor, inner: Batch, found: Tensor
    ) -> Deferred:
        """Give the sampled tokens of the `scored` rows, which `inner` has, their row's value."""
        counts, found = batch.sums("loss_mask"), _finite(found)
        found = whiten(found, counts[scored]) if self.settings.whiten else found
        lowered = found - _excess_of_failures(inner, found)
        values = torch.zeros(len(batch)).masked_scatter(scored, lowered.float())
        inputs = batch.only("loss_mask").with_rows(value=values)
        return Deferred(inputs, _at_sampled_tokens, (values * counts).tolist())

    def _rows_of_updates(self, groups: Tensor) -> list[Tensor]:
        """Return each update's rows. They are neighbours, and whole groups if there are enough."""
        runs = groups.unique_consecutive(return_counts=True)[1]
        if len(runs) < self._updates:
            runs = torch.ones(len(groups), dtype=torch.long)
        sizes = [int(part.sum()) for part in runs.tensor_split(self._updates)]
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [torch.arange(start, end) for start, end in edges]

    def _loss_weights(self, lengths: Tensor, all_lengths: Tensor) -> Tensor:
        """Return the weight of a token in each row, which makes the loss a plain weighted sum.

        `lengths` has these rows' numbers of sampled tokens, and `all_lengths` the whole update's.
        """
        ones, rows = torch.ones_like(lengths), len(all_lengths)
        return {
            "token_mean": ones / all_lengths.sum(),
            "sequence_mean": ones / (rows * lengths),
            "sequence_sum": ones / rows,
            "constant": ones / (rows * self._max_new_tokens),
        }[str(self.settings.aggregation)]

    def _with_total_rewards(self, batch: Batch) -> Batch:
        """Spread all rewards and penalties over `token_rewards`, and set `reward` to their sum.

        The KL penalty lies on every sampled token, a turn's reward on the turn's last token, and
        the rest on the row's last sampled token.
        """
        settings = self.settings
        final = batch["reward"] - settings.truncated_penalty * _truncated(batch).double()
        if settings.overlong_share:
            used, limit = _response_lengths(batch), self._limits(batch)
            final = final - overlong_penalty(used, limit, settings.overlong_share)
        if settings.truncated_reward is not None:
            final = final.masked_fill(_truncated(batch), settings.truncated_reward)
        inputs, summed = batch.with_rows(final=final), final
        if "token_rewards" in batch or (settings.kl_coef and settings.kl_in == "reward"):
            # Summed before the turns' parts move, so that rounding cannot tell equal totals apart.
            summed = batch.per_row(_rewards_but_for_turns(settings, inputs))
        totals = lowered_rewards(batch, summed, summed)
        spread = functools.partial(_token_rewards, settings)
        rewards = Deferred(inputs.with_rows(shift=totals - summed), spread)
        return batch.with_tokens(token_rewards=rewards).with_rows(reward=totals)

    def _limits(self, batch: Batch) -> Tensor | int:
        """Return the length limit under which each row was sampled, which a schedule may set."""
        limits = [x.get("max_new_tokens") for x in batch["context"]] if "context" in batch else []
        if not any(limits):
            return self._max_new_tokens
        return torch.tensor([limit or self._max_new_tokens for limit in limits]).double()

    def _gae(self, batch: Batch, values: Tensor, lam: float) -> Tensor:
        """Take an episode's tokens in the order of their sampling, whichever branch they are in.

        What an agent does next depends on every earlier reply, so a reply's last token is followed
        by the first of the next call, and only the episode's last token ends it.
        """
        mask = batch["loss_mask"]
        counts = batch.per_row(mask).long()
        found = gae(batch["token_rewards"][mask], values[mask], counts, self.settings.gamma, lam)
        return found.new_zeros(len(mask)).masked_scatter(mask, found)


def group_mean(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return r - mean in each group, [rows]. Dr. GRPO (Liu et al., arXiv:2503.20783)."""
    _, index, counts = groups.unique(return_inverse=True, return_counts=True)
    rewards = rewards.double()
    # Measured from the group's least reward, so that equal rewards give exactly 0.
    least = rewards.new_zeros(len(counts)).scatter_reduce(
        0, index, rewards, "amin", include_self=False
    )
    above = rewards - least[index]
    return above - _group_sums(above, groups) / counts[index]


def group_std(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return (r - mean) / (sample std + 1e-6), [rows]. GRPO (Shao et al., arXiv:2402.03300)."""
    scale = _scale(_group_sums(rewards.double().abs(), groups))
    centred = group_mean(rewards * scale, groups)
    variance = _group_sums(centred**2, groups) / _others_in_group(groups)
    return centred / (variance.sqrt() + 1e-6 * scale)


def leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """Return r - the others' mean, [rows]. RLOO (Ahmadian et al., arXiv:2402.14740)."""
    others = _others_in_group(groups)
    return group_mean(rewards, groups) * (others + 1) / others


def gae(rewards: Tensor, values: Tensor, counts: Tensor, gamma: float, lam: float) -> Tensor:
    """Return A_t = sum_k (gamma lam)^k (r + gamma V' - V)_(t+k), with V = 0 at a row's end.

    `rewards` and `values` hold the sampled tokens only, row after row, and `counts` [rows] says
    how many each row has. With zero values and `lam` 1 it is the discounted return.
    (Schulman et al., arXiv:1506.02438.)
    """
    total = len(rewards)
    goes_on = torch.ones(total, dtype=torch.bool)
    goes_on[counts[counts > 0].cumsum(0) - 1] = False
    found = torch.zeros(total + 1, dtype=torch.float64)
    for end in range(total, 0, -_TOKENS_AT_ONCE):
        start = max(0, end - _TOKENS_AT_ONCE)
        v = torch.nn.functional.pad(values[start : end + 1].double(), (0, int(end == total)))
        discounts = gamma * goes_on[start:end].double()
        found[start:end] = rewards[start:end] + discounts * v[1:] - v[:-1]
        _accumulate_backwards(found[start : end + 1], lam * discounts)
    return found[:total]


def whiten(values: Tensor, counts: Tensor | None = None) -> Tensor:
    """Shift and scale `values`, each taken `counts` times, to mean 0 and sample variance 1."""
    if len(values) < 2 or values.min() == values.max():
        return torch.zeros_like(values)
    scale = float(_scale(values.abs().max()))
    values, counts = values * scale, torch.ones_like(values) if counts is None else counts
    centred = values - (values * counts).sum() / counts.sum()
    return centred / ((centred**2 * counts).sum() / (counts.sum() - 1) + 1e-8 * scale**2).sqrt()


def overlong_penalty(lengths: Tensor, limit: Tensor | int, share: float) -> Tensor:
    """Ramp from 0 to 1 over the last `share` of `limit`, [rows]. DAPO (arXiv:2503.14476)."""
    return ((lengths - limit) / (share * limit) + 1).clamp(0, 1)


def lowered_rewards(batch: Batch, rewards: Tensor, ceilings: Tensor) -> Tensor:
    """Lower each failed row of `rewards` [rows] to its group's lowest, or to its own ceiling."""
    pairs = zip(batch["status"], ceilings.tolist(), strict=True)
    of_failures = [ceiling if failed(status) else None for status, ceiling in pairs]
    lowered = with_failures_last(rewards.tolist(), batch["group"].tolist(), of_failures)
    return torch.tensor(lowered, dtype=torch.float64)


def lowered_advantages(batch: Batch, advantages: Tensor) -> Tensor:
    """Shift each failed row of [sampled tokens] down until its mean is its group's lowest.

    A lower reward does not ensure that under a critic, a discount or a user's own function.
    Where a whole group failed, the mean is at most 0.
    """
    if not any(map(failed, batch["status"])):
        return advantages
    counts = batch.sums("loss_mask").long()
    means = torch.stack([row.mean() for row in advantages.split(counts.tolist())])
    return advantages - _excess_of_failures(batch, means).repeat_interleave(counts)


def _excess_of_failures(batch: Batch, means: Tensor) -> Tensor:
    """Return by how much each failed row's mean advantage is above its group's lowest, [rows]."""
    failures = torch.tensor([failed(status) for status in batch["status"]], dtype=torch.bool)
    kinds, index = batch["group"].unique(return_inverse=True)
    lowest = means.new_zeros(len(kinds)).scatter_reduce(
        0, index[~failures], means[~failures], "amin", include_self=False
    )
    return (means - lowest[index]).clamp(min=0).where(failures, 0)


def _finite(advantages: Tensor) -> Tensor:
    if not advantages.isfinite().all():
        raise RunError("An advantage is NaN or infinite. Check the rewards and the advantage.")
    return advantages


def _at_all_tokens(inputs: Batch) -> Tensor:
    return inputs.per_token(inputs["value"])


def _at_sampled_tokens(inputs: Batch) -> Tensor:
    return inputs.per_token(inputs["value"]).where(inputs["loss_mask"], 0)


def _last_sampled(batch: Batch) -> Tensor:
    mask = batch["loss_mask"]
    return mask.nonzero()[batch.per_row(mask).cumsum(0).long() - 1, 0]


def _rewards_but_for_turns(settings: AlgorithmSettings, inputs: Batch) -> Tensor:
    """Add up the roles' token rewards, the KL penalty, and `final` on each row's last token."""
    mask = inputs["loss_mask"]
    rewards = torch.zeros(len(mask), dtype=torch.float64)
    if "token_rewards" in inputs:
        rewards += inputs["token_rewards"].where(mask, 0)
    if settings.kl_coef and settings.kl_in == "reward":
        estimator = str(settings.kl_estimator)
        estimate = objectives.kl(inputs["logprobs"], inputs["reference_logprobs"], estimator)
        rewards -= settings.kl_coef * estimate.where(mask, 0)
    rewards[_last_sampled(inputs)] += inputs["final"]
    return rewards


def _token_rewards(settings: AlgorithmSettings, inputs: Batch) -> Tensor:
    """Add `shift` to each row's last token, and move each turn's reward from there to the turn."""
    rewards, last = _rewards_but_for_turns(settings, inputs), _last_sampled(inputs)
    rewards[last] += inputs["shift"]
    earned = [(row, *x) for row, own in enumerate(inputs["turn_rewards"]) for x in own.items()]
    rows, places, amounts = torch.tensor(earned, dtype=torch.float64).reshape(-1, 3).T
    rewards.index_add_(0, last[rows.long()], -amounts)
    return rewards.index_add_(0, inputs.starts[rows.long()] + places.long(), amounts)


def _accumulate_backwards(terms: Tensor, decays: Tensor) -> None:
    """Add decays[t] * terms[t + 1] to terms[t], in place and from the end. `terms` is one longer.

    Each pass doubles the number of terms that a place has summed (a parallel prefix scan).
    """
    span = 1
    while len(decays):
        terms[:-span] += decays * terms[span:]
        decays, span = decays[:-span] * decays[span:], 2 * span


def _scale(sizes: Tensor) -> Tensor:
    """Give 1, or where squares of this size might overflow, a power of two that prevents it."""
    return torch.ones_like(sizes, dtype=torch.float64).masked_fill(sizes > 2.0**400, 2.0**-600)


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    kinds, index = groups.unique(return_inverse=True)
    return values.new_zeros(len(kinds)).index_add(0, index, values)[index]


def _others_in_group(groups: Tensor) -> Tensor:
    """Count each row's peers, as at least 1: a row that is alone has a centred reward of 0."""
    return (_group_sums(torch.ones(len(groups), dtype=torch.float64), groups) - 1).clamp(min=1)


def _response_lengths(batch: Batch) -> Tensor:
    """Count each row's tokens after the prompt, as `rollout.max_new_tokens` does.

    Observations are included. An agent's limit is for each call, so its longest reply counts.
    """
    rows = zip(batch["length"].tolist(), batch.shapes(), batch.abridged("calls"), strict=True)
    lengths = [
        max((each["tokens"] for each in calls), default=length - shape.prompt_tokens)
        for length, shape, calls in rows
    ]
    return torch.tensor(lengths).double()


def _current_tokens(batch: Batch, step: int) -> Deferred:
    """Mark the sampled tokens that engine and trainer compute alike, for `logprob_gap`.

    After a weight sync the engine routes a response's earlier tokens anew, and the trainer replays
    the routes that they were sampled with. So the two read another context.
    """
    whole_rows, counts = has_input(batch, ROUTES), None
    if (versions := batch.summary("versions")) is not None:
        counts = [
            0
            if whole_rows and min(own) < step - 1
            else sum(count for version, count in own.items() if version >= step - 1)
            for own in versions
        ]
    mark = functools.partial(_sampled_since, step - 1, whole_rows)
    return Deferred(batch.only("loss_mask", "versions"), mark, counts)


def _sampled_since(version: int, whole_rows: bool, inputs: Batch) -> Tensor:
    is_stale = inputs["versions"] < version
    if whole_rows:
        is_stale = inputs.per_token(inputs.per_row(is_stale) > 0)
    return inputs["loss_mask"] & ~is_stale


def _truncated(batch: Batch) -> Tensor:
    return torch.tensor([each == "length" for each in batch["finish_reason"]], dtype=torch.bool)
