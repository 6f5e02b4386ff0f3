"""The training loop. It is short, and written to be copied."""

from collections.abc import Iterable, Iterator

from tinyq import nn, optim, quantizers
from tinyq.autodiff.context import no_grad
from tinyq.autodiff.tensor import Tensor
from tinyq.backend import Array
from tinyq.training.batches import as_inputs

LABEL_SMOOTHING = 0.1
SCALE_RATE = 10  # Adam steps a scale's logarithm, which can take a higher rate than a weight
CENTER_RATE = 5  # times the span of the centers
EVALUATION_BATCH = 250  # small enough that a convolution's patches take little memory


def train_epoch(
    model: nn.Module,
    batches: Iterable[tuple[Array, Array]],
    optimizer: optim.Adam,
    schedule: optim.CosineAnnealingLR,
) -> Iterator[tuple[Array, Tensor]]:
    """Take one step on each batch. Yields its inputs and loss before any weight changes."""
    model.train()
    for inputs, labels in batches:
        loss = nn.cross_entropy(model(inputs), labels, LABEL_SMOOTHING)
        yield inputs, loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def accuracy(model: nn.Module, images: Array, labels: Array) -> float:
    model.eval()
    correct = 0
    with no_grad():
        for start in range(0, len(images), EVALUATION_BATCH):
            batch = slice(start, start + EVALUATION_BATCH)
            correct += (model(as_inputs(images[batch])).data.argmax(axis=1) == labels[batch]).sum()
    return int(correct) / len(images)


def adam_for(model: nn.Module, lr: float, weight_decay: float) -> optim.Adam:
    """Give each parameter of a calibrated model a rate that suits its units."""
    rates: dict[Tensor, float]
    rates = {p: lr * SCALE_RATE if p.positive else lr for p in model.parameters()}
    for _, module in model.named_modules():
        if isinstance(module, quantizers.SoftQuantizer) and module.centers in rates:
            centers = module.centers.numpy()  # at a weight's rate, one step could swap two
            rates[module.centers] = lr * CENTER_RATE * float(centers.max() - centers.min())
    # A clipped weight gets no gradient. Decay is what brings it back onto the grid.
    groups = [
        {"params": p, "lr": rate, "weight_decay": weight_decay if p.ndim > 1 else 0}
        for p, rate in rates.items()
    ]
    return optim.Adam(groups, decoupled_weight_decay=True)
