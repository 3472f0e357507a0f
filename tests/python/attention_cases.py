"""Random batches for `attention`, in every layout, and their float64 answers."""

from dataclasses import dataclass
from itertools import accumulate

import torch

E4M3 = torch.float8_e4m3fn
LAYOUTS = ["contiguous", "heads first", "packed", "NHD", "HND", "joined", "two tables"]
LOG2_E = 1.4426950408889634


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def filled(shape, dtype, device):
    """NaN in any float dtype."""
    return torch.full(shape, torch.nan, device=device).to(dtype)


def visible(q_len, kv_len, causal=False, window=None, chunk=None, tree=None, offset=None):
    p = torch.arange(kv_len - q_len, kv_len)[:, None]
    j = torch.arange(kv_len)
    seen = torch.ones(q_len, kv_len, dtype=torch.bool)
    if causal:
        seen &= j <= p
    if window:
        seen &= j > p - window
    if chunk:
        seen &= j >= p // chunk * chunk
    if tree is not None:
        t = j - (kv_len - q_len if offset is None else offset)
        words = torch.nn.functional.pad(tree[:q_len].cpu(), (0, 1))
        seen &= (t < 0) | (words[:, (t // 32).clamp(0, tree.shape[1])] >> (t % 32) & 1 == 1)
    return seen


@dataclass
class Answer:
    out: torch.Tensor
    lse: torch.Tensor
    top: torch.Tensor
    size: torch.Tensor
    """What each result would be if no values cancelled."""
    blur: torch.Tensor
    """How far a row's scores may be off. FP8 tensor cores cut each of their terms to 14 bits."""
    coarse: torch.Tensor
    """How far each result may be off, where the weights are rounded to e4m3."""


def attend(q, k, v, seen, scale, softcap=None, sinks=None, in_fp8=False):
    """For one sequence, `[tokens, heads, d]`."""
    kv_heads = k.shape[1]
    q, k, v = q.double().unflatten(1, (kv_heads, -1)), k.double(), v.double()
    scores = torch.einsum("qhgd,khd->qhgk", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~seen.to(q.device)[:, None, None], -torch.inf)
    extra = q.new_full((*q.shape[:3], 1), -torch.inf)
    top = torch.cat([scores, extra], -1).amax(-1)
    if sinks is not None:
        extra[:] = sinks.view(kv_heads, -1, 1)
    lse = torch.cat([scores, extra], -1).logsumexp(-1)
    weights = (scores - lse[..., None]).exp().nan_to_num(0)
    out, size = (torch.einsum("qhgk,khd->qhgd", weights, x) for x in (v, v.abs()))
    blur, coarse = torch.zeros_like(top), torch.zeros_like(out)
    if in_fp8 and len(k):
        blur = torch.einsum("qhgd,khd->qhgk", q.abs(), k.abs()).amax(-1) * abs(scale) * 2**-9
        if 64 < q.shape[-1] <= 128:
            steps = weights.minimum(weights.amax(-1, keepdim=True) * 2**-18).maximum(weights / 16)
            coarse = torch.einsum("qhgk,khd->qhgd", steps, v.abs()) + size * 2**-7
    return Answer(*(x.flatten(1, 2) for x in (out, lse * LOG2_E, top, size, blur, coarse)))


class Batch:
    """Sequences of given lengths. Every slot that holds no key holds NaN."""

    def __init__(
        self,
        device,
        q_lens,
        kv_lens,
        heads=8,
        kv_heads=2,
        d=64,
        dv=None,
        dtype=torch.bfloat16,
        kv_dtype=None,
        layout="NHD",
        page=16,
        shares_v=False,
    ):
        def values(count, heads, size, dtype):
            return torch.randn(count, heads, size, device=device).to(dtype)

        self.device, self.q_lens, self.kv_lens = device, q_lens, kv_lens
        self.dv, self.shares_v = dv or d, shares_v and layout != "two tables"
        self.qs = [values(n, heads, d, dtype) for n in q_lens]
        self.ks = [values(n, kv_heads, d, kv_dtype or dtype) for n in kv_lens]
        self.vs = [values(n, kv_heads, self.dv, kv_dtype or dtype) for n in kv_lens]
        if self.shares_v:
            self.vs = [k[..., : self.dv] for k in self.ks]
        self.layout, self.page = layout, page

    def arguments(self):
        if len(set(self.q_lens)) == 1 and self.layout != "packed":
            arguments = {"q": torch.stack(self.qs)}
        else:
            starts = integers([0, *accumulate(self.q_lens)], self.device)
            arguments = {"q": torch.cat(self.qs), "q_starts": starts}
        arguments |= self._packed() if self.layout == "packed" else self._cache()
        if self.shares_v:
            arguments["v"] = arguments["k"][..., : self.dv]
        return arguments

    def _packed(self):
        both = torch.cat([torch.cat(self.ks), torch.cat(self.vs)], -1)
        starts = integers([0, *accumulate(self.kv_lens)], self.device)
        return {"k": both[..., : -self.dv], "v": both[..., -self.dv :], "kv_starts": starts}

    def _cache(self):
        count, (_, kv_heads, d), dtype = len(self.ks), self.ks[0].shape, self.ks[0].dtype
        is_paged = self.layout not in ("contiguous", "heads first")
        size = self.page if is_paged else max(self.kv_lens) + 5
        width = max(self.kv_lens) // size + 1
        used = torch.arange(width) * size < torch.tensor(self.kv_lens)[:, None]
        pages, tables = count, [torch.arange(count)[:, None]] * 2
        if is_paged:
            pages = 2 * int(used.sum()) + 2
            orders = torch.randperm(pages).view(2, -1)
            tables = [torch.full(used.shape, -7).masked_scatter(used, order) for order in orders]
            tables[1] = tables[self.layout == "two tables"]

        if self.layout in ("heads first", "HND"):
            pools = filled((2, pages, kv_heads, size, d), dtype, self.device).transpose(2, 3)
        elif self.layout == "joined":
            pools = filled((pages, 2, size, kv_heads, d), dtype, self.device).transpose(0, 1)
        elif self.layout == "two tables":
            pools = [filled((pages, size, kv_heads, d), dtype, self.device)] * 2
        else:
            pools = filled((2, pages, size, kv_heads, d), dtype, self.device)
        k, v = pools[0], pools[1][..., : self.dv]
        for pool, table, sequences in ((k, tables[0], self.ks), (v, tables[1], self.vs)):
            for row, keys in zip(table, sequences, strict=True):
                j = torch.arange(len(keys))
                pool.view(torch.uint8)[row[j // size], j % size] = keys.view(torch.uint8)

        arguments = {"k": k, "v": v, "kv_lens": integers(self.kv_lens, self.device)}
        names = ["page_table", "v_page_table"][: is_paged + (self.layout == "two tables")]
        for name, table in zip(names, tables, strict=False):
            arguments[name] = table.int().to(self.device)
        return arguments

    def answer(
        self, scale=None, softcap=None, sinks=None, tree_mask=None, tree_offsets=None, **mask
    ):
        answers = []
        q, k = torch.cat(self.qs), self.ks[0]
        in_fp8 = q.is_cuda and q.dtype == E4M3 and q.shape[:2].numel() > 64 * k.shape[1]
        for b, (q, k, v) in enumerate(zip(self.qs, self.ks, self.vs, strict=True)):
            tree = None if tree_mask is None else tree_mask[b]
            offset = None if tree_offsets is None else int(tree_offsets[b])
            seen = visible(len(q), len(k), tree=tree, offset=offset, **mask)
            factor = q.shape[-1] ** -0.5 if scale is None else scale
            answers.append(vars(attend(q, k, v, seen, factor, softcap, sinks, in_fp8)).values())
        return Answer(*map(torch.cat, zip(*answers, strict=True)))

    def poisoned(self, q, dtype):
        return filled((*q.shape[:-1], self.dv), dtype, self.device)

    def assert_right(self, out, answer):
        """Each element is within one rounding of its weights, and one of itself."""
        kv_dtype = self.ks[0].dtype
        weights = torch.finfo(torch.float16 if kv_dtype == E4M3 else kv_dtype).eps / 2
        info = torch.finfo(out.dtype)
        slack = (
            2e-5 + weights * out.is_cuda + 2 * answer.blur[..., None]
        ) * answer.size + answer.coarse
        bound = info.eps / 2 * (answer.out.abs() + slack + info.tiny) + slack
        error = (out.double().view_as(answer.out) - answer.out).abs()
        assert (error <= bound).all(), f"{(~(error <= bound)).nonzero()[:3].tolist()}"
