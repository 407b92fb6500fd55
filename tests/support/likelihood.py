"""What plain transformers finds of one reply, with no cache, padding or search."""

import torch


def log_probability(model, prompt, reply):
    with torch.no_grad():
        log_probs = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return float(log_probs[range(len(reply)), reply].sum())
