"""The training program that wrote states/huggingface-format-1, with a step count of 3.

Its weights and gradients are small integers, so that they do not depend on the CPU.
"""

import torch

from concordia.integrations.huggingface import resumable_steps


def create_linear_training_state(seed=0):
    """With `seed=None`, the trainable weights are random."""
    model = torch.nn.Sequential(torch.nn.Linear(128, 160, False), torch.nn.Linear(160, 1, False))
    model[0].requires_grad_(False).weight.copy_(torch.arange(160 * 128).view(160, 128) % 7)
    if seed is not None:
        model[1].weight.data.fill_(1)
        torch.manual_seed(seed)
    return model, torch.optim.SGD(model[1].parameters(), lr=1, momentum=0.5)


def train_linear_model(model, optimizer, step_count, state_dir):
    """Returns the numbers of the steps that ran."""
    batches, steps = [torch.full((9000,), float(step)) for step in range(step_count)], []
    for batch in resumable_steps(model, optimizer, batches, state_dir=state_dir):
        model(batch[:128] + torch.randint(3, (128,))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(int(batch[0]))
    return steps
