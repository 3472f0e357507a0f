"""One pass through a model of the Llama family, made of nybble's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble._decoder_ops import append_and_attend, rms_norm
from nybble._linear import linear
from nybble._weight import Weight
from nybble.decoding import family
from nybble.decoding.cache import CacheForm, KvCache
from nybble.layers import QuantizedLinear, stack_of
from nybble.parallel import is_split


class Tokens(NamedTuple):
    """The tokens of a pass, packed, and where they belong."""

    ids: Tensor
    rotations: Tensor
    slots: Tensor
    kv_lens: Tensor
    page_table: Tensor
    q_starts: Tensor | None = None  # Without it, each sequence has one token.
    max_q_len: int | None = None


class Product(NamedTuple):
    weight: Weight | Tensor
    bias: Tensor | None
    x_scale: float | None

    @staticmethod
    def of(layer: Any) -> "Product":
        x_scale = layer.x_scale if isinstance(layer, QuantizedLinear) else None
        return Product(layer.weight, layer.bias, x_scale)

    @staticmethod
    def of_all(parent: nn.Module, names: Sequence[str]) -> list["Product"]:
        """One for a stack of layers, or else one for each."""
        layers: list[Any] = [getattr(parent, name) for name in names]
        stack = stack_of(layers)
        if stack is None:
            return [Product.of(layer) for layer in layers]
        given = [layer.bias for layer in layers if layer.bias is not None]
        if not given:
            return [Product(stack.weight, None, layers[0].x_scale)]
        biases = [
            given[0].new_zeros(layer.out_features) if layer.bias is None else layer.bias
            for layer in layers
        ]
        return [Product(stack.weight, stack.joined_bias(biases), layers[0].x_scale)]

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        if self.weight.dtype != x.dtype:
            options["out_dtype"] = x.dtype
        return linear(x, self.weight, self.bias, x_scale=self.x_scale, **options)


def _norm_of(module: Any) -> dict[str, Any]:
    """As options of `linear`."""
    return {"norm": module.weight, "epsilon": module.variance_epsilon}


class Layer:
    def __init__(self, layer: Any, is_split: bool) -> None:
        family.stack_projections(layer)  # Loading a state dict parts them.
        own, mlp = layer.self_attn, layer.mlp
        self.is_split = is_split
        self.attention_norm = _norm_of(layer.input_layernorm)
        self.qkv = Product.of_all(own, family.QKV)
        self.head_size: int = own.head_dim
        self.heads = [getattr(own, name).out_features // own.head_dim for name in family.QKV]
        self.head_norms = {}
        if hasattr(own, "q_norm"):
            self.head_norms = {"q_norm": own.q_norm.weight, "k_norm": own.k_norm.weight}
            self.head_norms["epsilon"] = own.q_norm.variance_epsilon
        self.scale: float = own.scaling
        self.window = family.window_of(own)
        self.output = Product.of(own.o_proj)
        self.mlp_norm = _norm_of(layer.post_attention_layernorm)
        self.gate_up = Product.of_all(mlp, family.GATE_UP)
        self.activation = family.activation_of(mlp)
        self.down = Product.of(mlp.down_proj)

    def attend(self, states: Tensor, tokens: Tokens, pool: tuple[Tensor, Tensor]) -> Tensor:
        shape = len(states), -1, self.head_size
        if len(self.qkv) == 1:
            qkv = self.qkv[0](states, **self.attention_norm)
            q, k, v = qkv.view(shape).split_with_sizes(self.heads, 1)
        else:
            x = rms_norm(states, *self.attention_norm.values())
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
            scale=self.scale,
            window=self.window,
            is_settled=True,  # The embedding has been looked up since.
            rotations=tokens.rotations,
            **self.head_norms,
        ).flatten(1)

    def finish(self, states: Tensor, attended: Tensor) -> None:
        """Updates `states` in place."""
        self._add(states, self.output, attended)
        if len(self.gate_up) == 1:
            options = {"activation": self.activation, "gate": "interleaved"}
            hidden = self.gate_up[0](states, **options, **self.mlp_norm)
        else:
            (gate, up), x = self.gate_up, rms_norm(states, *self.mlp_norm.values())
            hidden = gate(x, activation=self.activation, residual=up(x), residual_op="multiply")
        self._add(states, self.down, hidden)

    def _add(self, states: Tensor, product: Product, x: Tensor) -> None:
        is_first = not self.is_split or torch.distributed.get_rank() == 0
        product(x, residual=states if is_first else None, out=states)
        if self.is_split:
            torch.distributed.all_reduce(states)


class Decoder:
    """A view of a model's weights as they are now. `family.check_fusable` must have passed."""

    def __init__(self, model: Any) -> None:
        body = model.model
        self.embedding: Tensor = body.embed_tokens.weight
        self.is_split = is_split(model)
        self._modules = list(body.layers)[: model.config.num_hidden_layers]
        self._layers: list[Layer] = []
        self.norm = _norm_of(body.norm)
        self.head = Product.of(model.lm_head)
        self._rotary = body.rotary_emb

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def _layer(self, index: int) -> Layer:
        """Made on first use, while the GPU works on the one before."""
        if index == len(self._layers):
            self._layers.append(Layer(self._modules[index], self.is_split))
        return self._layers[index]

    def cache_form(self, dtype: torch.dtype | None) -> CacheForm:
        first = self._layer(0)
        dtype = dtype or self.embedding.dtype
        return CacheForm(len(self._modules), first.heads[1], first.head_size, dtype, self.device)

    def rotations(self, length: int) -> Tensor:
        """For `append_kv`, at each position below `length`."""
        positions = torch.arange(length, device=self.device)[None]
        cosines, sines = self._rotary(positions.new_empty(0, dtype=torch.float32), positions)
        half = cosines.shape[-1] // 2
        return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)

    def __call__(self, tokens: Tokens, cache: KvCache, wanted: Tensor | None = None) -> Tensor:
        """Appends the tokens to the cache. Returns the logits of those `wanted`, by default all."""
        states = self.embedding.index_select(0, tokens.ids)
        for index, pool in enumerate(cache.pools):
            layer = self._layer(index)
            attended = layer.attend(states, tokens, pool)
            if wanted is not None and pool is cache.pools[-1]:
                states, attended = states[wanted], attended[wanted]
            layer.finish(states, attended)
        return self.head(states, **self.norm)

    def fingerprint(self) -> list[object]:
        """Decoders that have made a pass make the same launches if they have the same one."""
        found: list[object] = []
        parts: list[Any] = [self.embedding, self.norm, self.head, *map(vars, self._layers)]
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
