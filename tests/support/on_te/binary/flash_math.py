"""Attention over a sequence, computed and rounded as a flash kernel does.

Sums are in fp32. The weights and their gradients are rounded to 16 bits before they enter a product. The
backward pass rebuilds the weights from the log-sum-exp, and reads the output only for `rowsum(dO * O)`.
"""

from dataclasses import dataclass

import torch

from . import fp8


@dataclass
class Attention:
    """Tensors are `[tokens, heads, dim]`, and per-row statistics `[heads, tokens]`.

    Without dropout, all may have a batch of sequences in front.
    """

    scale: float
    window: tuple[int, int]
    """How far a query sees back and ahead; -1 is no limit."""
    aligned_at_the_end: bool
    dropout: float
    seed: int
    sinks: torch.Tensor | None = None
    s_quantizer: object = None
    dp_quantizer: object = None
    """For FP8: how the weights and their gradients are rounded."""

    def forward(self, index, q, k, v):
        """The output, the log-sum-exp and the largest logit."""
        logits = self._logits(q, k)
        largest = logits.amax(-1, keepdim=True) if k.numel() else logits.sum(-1, keepdim=True) - torch.inf
        sinks = torch.tensor(-torch.inf) if self.sinks is None else self.sinks.view(-1, 1, 1)
        shift = torch.maximum(largest, sinks).nan_to_num(neginf=0)
        weights = (logits - shift).exp()
        total = weights.sum(-1, keepdim=True) + (sinks - shift).exp()
        output = _rounded(weights * self._kept(index, logits), q, self.s_quantizer) @ _by_head(v, q)
        output = torch.where(total == 0, 0, output / total)  # a query that sees no key
        return output.transpose(-3, -2), (shift + total.log())[..., 0], largest[..., 0]

    def backward(self, index, q, k, v, output, d_output, lse):
        """The gradients of q, k, v and the sinks."""
        logits, d_output, lse = self._logits(q, k), _by_head(d_output, q), lse[..., None]
        weights = torch.where(logits == -torch.inf, 0, (logits - lse).exp())
        kept = self._kept(index, logits)
        row_sums = (d_output * _by_head(output, q)).sum(-1, keepdim=True)
        d_logits = weights * (kept * (d_output @ _by_head(v, q).mT) - row_sums)
        d_logits = _rounded(d_logits, q, self.dp_quantizer)
        d_q = self.scale * d_logits @ _by_head(k, q)
        d_k = self.scale * d_logits.mT @ _by_head(q, q)
        d_v = _rounded(weights * kept, q, self.s_quantizer).mT @ d_output
        d_k, d_v = (d.unflatten(-3, (k.size(-2), -1)).sum(-3) for d in (d_k, d_v))
        d_sinks = 0
        if self.sinks is not None:
            d_sinks = -((self.sinks.view(-1, 1, 1) - lse).exp() * row_sums).movedim(-3, 0).flatten(1).sum(1)
        return d_q.transpose(-3, -2), d_k.transpose(-3, -2), d_v.transpose(-3, -2), d_sinks

    def _logits(self, q, k):
        own_key = torch.arange(q.size(-3)) + (k.size(-3) - q.size(-3) if self.aligned_at_the_end else 0)
        distance = torch.arange(k.size(-3)) - own_key[:, None]
        back, ahead = (torch.inf if limit < 0 else limit for limit in self.window)
        logits = self.scale * (_by_head(q, q) @ _by_head(k, q).mT)
        return logits.masked_fill((distance < -back) | (distance > ahead), -torch.inf)

    def _kept(self, index, logits):
        """Dropout's factors. The seed and the sequence's index give the same ones in both passes."""
        if not self.dropout:
            return 1
        draws = torch.rand(logits.shape, generator=torch.Generator().manual_seed(self.seed + index))
        return (draws >= self.dropout) / (1 - self.dropout)


def new_rng_state():
    """A kernel moves the generator on whether or not it has dropout."""
    return torch.randint(2**62, (2,))


def _by_head(x, q):
    """`[query heads, tokens, dim]` in fp32."""
    return x.float().transpose(-3, -2).repeat_interleave(q.size(-2) // x.size(-2), -3)


def _rounded(x, like, quantizer):
    return x.to(like.dtype).float() if quantizer is None else fp8.rounded(x, quantizer)
