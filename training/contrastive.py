"""Supervised contrastive training: views of one example attract, and all other views repel."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

BATCH_SIZE = 256  # examples, each with all of its views
MAX_LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
MASKED_LOGIT = -30  # excludes a view's similarity to itself from the softmax


def train_contrastive(
    network: nn.Module,
    dataset: Sequence[Tensor],
    epoch_count: int,
    temperature: float,
    use_bfloat16: bool = False,
) -> None:
    """Train `network` on `dataset`, whose tensors are its inputs, each (examples, views, ...)."""
    example_count, view_count = dataset[0].shape[:2]
    batch_size = min(BATCH_SIZE, example_count)
    batch_count = example_count // batch_size
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, MAX_LEARNING_RATE, epoch_count * batch_count + 20, pct_start=0.1
    )
    views = torch.arange(batch_size * view_count)[:, None]
    positives = views - views % view_count + (views + torch.arange(1, view_count)) % view_count
    for epoch in range(epoch_count):
        total_loss = 0.0
        for batch in torch.randperm(example_count)[: batch_count * batch_size].view(
            batch_count, -1
        ):
            inputs = (tensor[batch].flatten(0, 1) for tensor in dataset)
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                vectors = network(
                    *(tensor if use_bfloat16 else tensor.float() for tensor in inputs)
                )
            vectors = nn.functional.normalize(vectors.float())
            logits = vectors @ (vectors.T / temperature)
            logits.diagonal().fill_(MASKED_LOGIT)
            loss = -logits.log_softmax(1).gather(1, positives).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        print(f"epoch {epoch + 1}: loss {total_loss / batch_count:.3f}", flush=True)
    network.eval()
