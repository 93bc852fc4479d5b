"""What the gradient is: plain transformers in float64, one sequence at a time.

Nothing here comes from hybridrl. A trajectory is a line of a run's `rollouts/`.
"""

import statistics

import torch
import transformers


def load(folder, kind=None):
    """Load as `kind`, or else as the class that the config declares if it has a tower."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if kind is None and config.get_text_config() is not config:
        kind = getattr(transformers, config.architectures[0])
    kind = kind or transformers.AutoModelForCausalLM
    return kind.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def distributions(model, tokens, mask, temperature=1.0):
    """[sampled tokens, vocabulary] log-probabilities."""
    logits = model(input_ids=torch.as_tensor(tokens)[None]).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[torch.as_tensor(mask).bool()[1:]]


def logprobs(model, tokens, mask, temperature=1.0):
    targets = torch.as_tensor(tokens)[torch.as_tensor(mask).bool()]
    return distributions(model, tokens, mask, temperature).gather(1, targets[:, None])[:, 0]


def sampled(trajectory, name):
    values = torch.tensor(trajectory[name], dtype=torch.float64)
    return values[torch.tensor(trajectory["loss_mask"]).bool()]


def grpo_advantages(trajectories):
    advantages = []
    for each in trajectories:
        # An episode that forks has a line for each branch, and counts once.
        own = [t for t in trajectories if t["group"] == each["group"]]
        group = list({t.get("episode", id(t)): t["reward"] for t in own}.values())
        std = statistics.stdev(group)
        advantages.append((each["reward"] - statistics.mean(group)) / (std + 1e-6))
    return advantages


def grpo_step(model, trajectories, lr, updates=1, temperature=1.0, kl_coef=0.0, initial=None):
    """Plain SGD, in place. Returns how many tokens the clip and the cap each changed."""

    def of(source, trajectory):
        return logprobs(source, trajectory["tokens"], trajectory["loss_mask"], temperature)

    advantages = grpo_advantages(trajectories)
    with torch.no_grad():
        old = [of(model, each) for each in trajectories]
    clipped = capped = 0
    size = len(trajectories) // updates
    for part in (range(start, start + size) for start in range(0, len(trajectories), size)):
        total = 0
        for i in part:
            new = of(model, trajectories[i])
            ratio = (new - old[i]).exp()
            weight = (old[i] - sampled(trajectories[i], "logprobs")).exp()
            plain, bounded = ratio * advantages[i], ratio.clamp(0.8, 1.2) * advantages[i]
            total -= (torch.minimum(plain, bounded) * weight.clamp(max=2)).sum()
            clipped += int((bounded < plain).sum())
            capped += int((weight > 2).sum())
            if kl_coef:
                difference = of(initial, trajectories[i]).detach() - new
                total += kl_coef * (difference.exp() - difference - 1).sum()
        sgd(model, total / sum(len(old[i]) for i in part), lr)
    return clipped, capped


def sgd(model, loss, lr):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= lr * parameter.grad


def assert_same_change(start, expected, actual, tolerance=1e-3):
    """Each is a mapping of names to tensors. Every tensor's change must agree, relatively."""
    assert set(start) <= set(actual)
    for name, before in start.items():
        wanted = expected[name].detach().double() - before.double()
        error = (actual[name].double() - before.double() - wanted).norm() / wanted.norm()
        assert error < tolerance, f"{name} is off by {error:.1e}"
