"""What the decoder's operators should compute, in float64."""

import torch


def normed(x, weight, epsilon):
    x = x.double()
    return x * weight.double() / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def assert_rounded(result, exact, size=None):
    """To half a step of the result's dtype, and fp32's error on terms of that `size`."""
    info = torch.finfo(result.dtype)
    size = exact.abs() if size is None else size
    bound = info.eps / 2 * exact.abs().clamp(min=info.tiny) + 2e-5 * size
    assert ((result.double() - exact).abs() <= bound).all()


def turned(heads, rotations):
    cos, sin = rotations.double()[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def allowed_winners(logits, noise, marks, penalty, temperature, top_k, top_p):
    """The winner, for a top_p that is a little smaller and a little larger."""
    scores = logits.float()
    penalized = torch.where(scores < 0, scores * penalty, scores / torch.tensor(penalty))
    scores = torch.where(marks & 1 != 0, penalized, scores).masked_fill(marks & 2 != 0, -torch.inf)
    if noise is None:
        return scores.argmax(1)[None]
    scores = scores.double() / temperature
    if 0 < top_k < scores.shape[1]:
        scores[scores < scores.topk(top_k).values[:, -1:]] = -torch.inf
    ordered = scores.sort(descending=True).values
    before = ordered.softmax(1).cumsum(1) - ordered.softmax(1)
    winners = []
    for p in (top_p - 1e-4, top_p + 1e-4):
        least = ordered.gather(1, (before < p).sum(1, keepdim=True).clamp(min=1) - 1)
        winners.append((scores.softmax(1) / noise).masked_fill(scores < least, -1).argmax(1))
    return torch.stack(winners)
