"""A decode loop over a paged cache. On a GPU, one captured graph serves every step."""

import torch

import nybble

BATCH, HEADS, KV_HEADS, D = 4, 32, 8, 128
PAGE_SIZE, MAX_PAGES, STEPS = 16, 8, 40

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.bfloat16)

# An engine would hand out pages as sequences grow. Here each has its own from the start.
k_cache, v_cache = torch.randn(2, BATCH * MAX_PAGES, PAGE_SIZE, KV_HEADS, D)
page_table = torch.randperm(BATCH * MAX_PAGES, dtype=torch.int32).view(BATCH, MAX_PAGES)
kv_lens = torch.tensor([0, 5, 31, 70], dtype=torch.int32)  # The prompts.

q = torch.zeros(BATCH, 1, HEADS, D)
k, v = torch.zeros(2, BATCH, KV_HEADS, D)
out = torch.empty_like(q)


def step() -> None:
    """Appends each sequence's new key and value, then attends. No length reaches the host."""
    pages, slots = page_table[torch.arange(BATCH), kv_lens // PAGE_SIZE], kv_lens % PAGE_SIZE
    k_cache[pages, slots] = k
    v_cache[pages, slots] = v
    kv_lens.add_(1)
    nybble.attention(q, k_cache, v_cache, kv_lens=kv_lens, page_table=page_table, out=out)


run = step
if q.is_cuda:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay

for _ in range(STEPS):
    for new in (q, k, v):  # A model's projections would write these.
        new.normal_()
    run()

print("lengths:", kv_lens.tolist())
keys, values = (cache[page_table[-1]].flatten(0, 1)[: kv_lens[-1]] for cache in (k_cache, v_cache))
query, keys, values = (x.transpose(0, 1).float() for x in (q[-1], keys, values))
expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
print("matches torch:", torch.allclose(out[-1, 0].float(), expected[:, 0], atol=0.01))
