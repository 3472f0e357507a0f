"""One pass through a model of a known family (family.py), made of nybble's operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble._decoder_ops import append_and_attend, rms_norm
from nybble._weight import Weight
from nybble.decoding import family
from nybble.decoding.cache import CacheForm, KvCache
from nybble.decoding.parts import Norm, Product
from nybble.parallel import is_split


class Tokens(NamedTuple):
    """The tokens of a pass, packed, and where they belong."""

    ids: Tensor
    rotations: tuple[Tensor, ...]  # For each kind of RoPE.
    slots: Tensor
    kv_lens: Tensor
    page_table: Tensor
    q_starts: Tensor | None = None  # Without it, each sequence has one token.
    max_q_len: int | None = None


class Layer:
    def __init__(self, layer: Any, is_split: bool, rope_kinds: list[tuple[str, ...]]) -> None:
        family.stack_projections(layer)  # Loading a state dict parts them.
        own, mlp = layer.self_attn, layer.mlp
        self.is_split = is_split
        self.attention_norm = Norm.of(layer.input_layernorm)
        self.qkv = Product.of_all(family.qkv_of(own))
        self.output = Product.of(own.o_proj)
        self.head_size: int = own.head_dim
        heads = self.output.weight.shape[1] // self.head_size
        kv_heads = (sum(part.weight.shape[0] for part in self.qkv) // self.head_size - heads) // 2
        self.heads = [heads, kv_heads, kv_heads]
        self.rope = rope_kinds.index((own.layer_type,)) if len(rope_kinds) > 1 else 0
        self.options = {
            "scale": own.scaling,
            "window": family.window_of(own),
            "softcap": family.softcap_of(own),
        }
        if hasattr(own, "q_norm"):
            q_norm, epsilon = Norm.of(own.q_norm)
            self.options |= {
                "q_norm": q_norm,
                "k_norm": Norm.of(own.k_norm).weight,
                "epsilon": epsilon,
            }
        self.gate_up = Product.of_all(family.gate_up_of(mlp))
        self.activation = family.activation_of(mlp)
        self.down = Product.of(mlp.down_proj)
        self.mlp_norm = Norm.of(layer.post_attention_layernorm)
        self.output_norm: Norm | None = None
        self.down_norm: Norm | None = None
        if hasattr(layer, "pre_feedforward_layernorm"):  # Each branch ends in a norm, too.
            self.output_norm, self.mlp_norm = (
                self.mlp_norm,
                Norm.of(layer.pre_feedforward_layernorm),
            )
            self.down_norm = Norm.of(layer.post_feedforward_layernorm)

    def attend(self, states: Tensor, tokens: Tokens, pool: tuple[Tensor, Tensor]) -> Tensor:
        shape = len(states), -1, self.head_size
        if len(self.qkv) == 1:
            qkv = self.qkv[0](states, self.attention_norm)
            q, k, v = qkv.view(shape).split_with_sizes(self.heads, 1)
        else:
            x = rms_norm(states, *self.attention_norm)
            q, k, v = (product(x).view(shape) for product in self.qkv)
        return append_and_attend(
            q,
            k,
            v,
            *pool,
            tokens.slots,
            tokens.kv_lens,
            tokens.page_table,
            q_starts=tokens.q_starts,
            max_q_len=tokens.max_q_len,
            is_settled=True,  # The embedding has been looked up since.
            rotations=tokens.rotations[self.rope],
            **self.options,
        ).flatten(1)

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """The next states, which may overwrite these."""
        states = self._add(states, self.output, attended, self.output_norm)
        if len(self.gate_up) == 1:
            gate = "halves" if isinstance(self.gate_up[0].weight, Tensor) else "interleaved"
            hidden = self.gate_up[0](states, self.mlp_norm, activation=self.activation, gate=gate)
        else:
            (gating, up), x = self.gate_up, rms_norm(states, *self.mlp_norm)
            hidden = gating(x, activation=self.activation, residual=up(x), residual_op="multiply")
        return self._add(states, self.down, hidden, self.down_norm)

    def _add(self, states: Tensor, product: Product, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is not None:
            return rms_norm(product(x), *norm, residual=states)
        is_first = not self.is_split or torch.distributed.get_rank() == 0
        product(x, residual=states if is_first else None, out=states)
        if self.is_split:
            torch.distributed.all_reduce(states)
        return states


class Decoder:
    """A view of a model's weights as they are now. `family.check_fusable` must have passed."""

    def __init__(self, model: Any) -> None:
        body = model.model
        self.embedding: Tensor = body.embed_tokens.weight
        self.is_split = is_split(model)
        self._modules = list(body.layers)[: model.config.num_hidden_layers]
        self._layers: list[Layer] = []
        self.embedding_scale: Tensor | None = getattr(body.embed_tokens, "embed_scale", None)
        self.norm = Norm.of(body.norm)
        self.head = Product.of(model.lm_head)
        self.logit_cap: float | None = family.logit_cap_of(model)
        self._rotary = body.rotary_emb
        self.rope_kinds = family.rope_kinds(body.rotary_emb)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def _layer(self, index: int) -> Layer:
        """Made on first use, while the GPU works on the one before."""
        if index == len(self._layers):
            self._layers.append(Layer(self._modules[index], self.is_split, self.rope_kinds))
        return self._layers[index]

    def cache_form(self, dtype: torch.dtype | None) -> CacheForm:
        first = self._layer(0)
        dtype = dtype or self.embedding.dtype
        return CacheForm(len(self._modules), first.heads[1], first.head_size, dtype, self.device)

    def rotations(self, length: int) -> Tensor:
        """For `append_kv`, for each kind of RoPE and each position below `length`."""
        positions = torch.arange(length, device=self.device)[None]
        like = positions.new_empty(0, dtype=torch.float32)
        pairs = [self._rotary(like, positions, *kind) for kind in self.rope_kinds]
        return torch.cat([torch.cat([part.chunk(2, -1)[0] for part in pair], -1) for pair in pairs])

    def __call__(self, tokens: Tokens, cache: KvCache, wanted: Tensor | None = None) -> Tensor:
        """Appends the tokens to the cache. Returns the logits of those `wanted`, by default all."""
        states = self.embedding.index_select(0, tokens.ids)
        if self.embedding_scale is not None:
            states *= self.embedding_scale.to(states.dtype)
        for index, pool in enumerate(cache.pools):
            layer = self._layer(index)
            attended = layer.attend(states, tokens, pool)
            if wanted is not None and pool is cache.pools[-1]:
                states, attended = states[wanted], attended[wanted]
            states = layer.finish(states, attended)
        logits = self.head(states, self.norm)
        cap = self.logit_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)

    def fingerprint(self) -> list[object]:
        """Decoders that have made a pass make the same launches if they have the same one."""
        found: list[object] = []
        parts: list[Any] = [
            self.embedding,
            self.embedding_scale,
            self.norm,
            self.head,
            self.logit_cap,
        ]
        parts += map(vars, self._layers)
        for part in parts:
            if isinstance(part, (dict, list, tuple)):
                parts += part.values() if isinstance(part, dict) else part
                found.append(len(part))
            elif isinstance(part, Weight):
                found += part._packed.data_ptr(), part._fields
            elif part is None or isinstance(part, (int, float, str)):
                found.append(part)
            else:
                found += part.data_ptr(), part.shape, part.stride(), part.dtype
        return found
