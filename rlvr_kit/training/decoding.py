"""Feeds a model one token a row at a time, from a key-value cache that is allocated once. Chooses no tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from rlvr_kit.training.attention import forward
from rlvr_kit.training.packing import Trie


class Decoder:
    """Prefills each distinct prefix once. `logits` holds every row's next-token logits.

    On a CPU, time goes on arithmetic, so finished rows are dropped. On a GPU it goes on launching kernels, so
    with `fixed_shapes` all rows stay, and one recorded CUDA graph is replayed for each token.
    """

    def __init__(
        self, model: nn.Module, prompts: Sequence[list[int]], new_tokens: int, fixed_shapes: bool
    ) -> None:
        self.model, self.fixed_shapes = model, fixed_shapes
        device = next(model.parameters()).device
        trie = Trie(prompts, device)
        self.used = max(map(len, prompts))
        width = self.used + new_tokens
        # Prompts are right-aligned, so all rows write their next token to one column.
        nodes = torch.tensor([[0] * (self.used - len(path)) + path for path in trie.paths], device=device)
        self.positions = torch.tensor([[len(prompt)] for prompt in prompts], device=device)
        self.tokens = torch.zeros_like(self.positions)
        self.column = torch.tensor([self.used], device=device)
        columns = torch.arange(width, device=device)
        self.visible = (columns >= self.used - self.positions) & (columns < self.used)
        self.cache: dict[nn.Module, list[Tensor]] = {}
        self.graph: torch.cuda.CUDAGraph | None = None

        def attend_and_store(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
        ) -> Tensor:
            self.cache[layer] = [
                part.new_zeros(len(prompts), part.size(1), width, part.size(3)) for part in (key, value)
            ]
            for stored, part in zip(self.cache[layer], (key, value), strict=True):
                stored[:, :, : self.used] = part[0].transpose(0, 1)[nodes].transpose(1, 2)
            return trie.attend(layer, query, key, value, scale)

        ends, rows = nodes[:, -1].unique(return_inverse=True)
        self.logits = forward(model, attend_and_store, trie.tokens, trie.depths, ends)[0, rows]

    def drop(self, finished: set[int]) -> list[int]:
        """Drop rows, unless shapes are fixed. Return the old index of each row that is left."""
        count = len(self.tokens)
        if self.fixed_shapes or not finished:
            return list(range(count))
        left = count - len(finished)
        # The last rows fill the gaps, so the rest of the cache is not copied.
        fillers = (row for row in range(left, count) if row not in finished)
        order = [next(fillers) if row in finished else row for row in range(left)]
        for parts in self.cache.values():
            for gap in finished & set(range(left)):
                for part in parts:
                    part[gap] = part[order[gap]]
        self.tokens, self.positions, self.visible = (
            self.tokens[order],
            self.positions[order],
            self.visible[order],
        )
        return order

    def feed(self, tokens: Tensor) -> None:
        """Append a token to each row, and update `logits`."""
        self.tokens.copy_(tokens[:, None])
        self.visible[:, self.used] = True
        self.used += 1
        if self.fixed_shapes and tokens.is_cuda:
            self._replay()
        else:
            self._forward()
        self.positions += 1
        self.column += 1

    def _forward(self) -> None:
        self.logits = forward(self.model, self._attend, self.tokens, self.positions)[:, 0]

    def _replay(self) -> None:
        if self.graph is None:
            self._forward()  # Libraries set themselves up on first use, which a graph cannot record.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self._forward()
        self.graph.replay()

    def _attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        rows, width = len(query), None if self.fixed_shapes else self.used
        keys, values = (
            stored[:rows].index_copy_(2, self.column, part)[:, :, :width]
            for stored, part in zip(self.cache[layer], (key, value), strict=True)
        )
        # Heads that share a key go in as that key's tokens, so the cache is not repeated for them.
        grouped = query.reshape(rows, keys.size(1), -1, query.size(3))
        output = scaled_dot_product_attention(
            grouped, keys, values, self.visible[:, None, None, :width], scale=scale
        )
        return output.reshape(rows, query.size(1), 1, -1)


@contextmanager
def prepared_weights(model: nn.Module) -> Iterator[None]:
    """Cast each linear layer's weights, and lay them out for the CPU's kernels, once instead of for each token."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    try:
        for layer in layers:
            device = layer.weight.device.type
            dtype = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
            )
            weight = layer.weight.detach().to(dtype)
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            if _onednn_serves(weight):
                layer.forward = partial(
                    _onednn_linear, torch.ops.mkldnn._reorder_linear_weight(weight, 32), bias
                )  # type: ignore[method-assign]
            else:
                layer.forward = partial(linear, weight=weight, bias=bias)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _onednn_serves(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
    )


def _onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")
