"""Training functions. A test executes this text, edited or not, and provides the globals."""

# ruff: noqa: F821, B008


def create_model(seed=None, weight=None):
    if seed is not None:
        torch.manual_seed(seed)
    model = torch.nn.Linear(8, 1, bias=False)
    if weight is not None:
        model.load_state_dict({"weight": torch.full((1, 8), weight)})
    return model


def compute_loss(output):
    return output.square().mean()


def train(name, model, loss_scale=1, criterion=torch.nn.MSELoss()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    results[name] = steps = []
    for step in resumable_steps(model, optimizer, range(4), state_dir=state_dir):
        crash_at((name, step))
        output = model(torch.full((4, 8), step + 1.0))
        loss = loss_scale * compute_loss(output) + criterion(output, torch.ones(4, 1))
        (loss * options["gain"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(step)
