"""Samples completions from a model, for training and evaluation alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlvr_kit.errors import TrainingError
from rlvr_kit.training.decoding import Decoder, prepared_weights
from rlvr_kit.training.packing import entropy


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. Temperature 0 is greedy decoding."""

    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)


def sample(
    model: nn.Module, prompts: Sequence[list[int]], sampling: Sampling, fixed_shapes: bool | None = None
) -> tuple[list[list[int]], float]:
    """A completion for each prompt, with its stop token if it reached one, and their mean entropy a token."""
    if fixed_shapes is None:
        fixed_shapes = next(model.parameters()).is_cuda
    completions: list[list[int]] = [[] for _ in prompts]
    rows, unfinished = list(range(len(prompts))), set(range(len(prompts)))
    total_entropy = 0.0
    with inference(model), prepared_weights(model):
        decoder = Decoder(model, prompts, sampling.max_new_tokens, fixed_shapes)
        while True:
            tokens, entropies = _choose(decoder.logits, sampling)
            for row, token, token_entropy in zip(rows, tokens.tolist(), entropies.tolist(), strict=True):
                if row in unfinished:
                    completions[row].append(token)
                    total_entropy += token_entropy
                    if token in sampling.stop_ids or len(completions[row]) == sampling.max_new_tokens:
                        unfinished.remove(row)
            if total_entropy != total_entropy:
                raise TrainingError(
                    "The model's output is not finite. Lower learning_rate, or use precision='fp32'."
                )
            if not unfinished:
                return completions, total_entropy / sum(map(len, completions))
            order = decoder.drop({index for index, row in enumerate(rows) if row not in unfinished})
            rows = [rows[index] for index in order]
            decoder.feed(tokens[order])


def _choose(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    entropies = entropy(log_probs)
    if sampling.temperature == 0:
        return logits.argmax(-1), entropies
    if sampling.top_k:
        log_probs = TopKLogitsWarper(sampling.top_k)(None, log_probs)
    if sampling.top_p < 1:
        log_probs = TopPLogitsWarper(sampling.top_p)(None, log_probs)
    if sampling.min_p:
        log_probs = MinPLogitsWarper(sampling.min_p)(None, log_probs)
    # One random number a row. torch.multinomial draws one for every word of the vocabulary.
    cumulative = log_probs.exp().cumsum(-1)
    total = cumulative[:, -1:]
    return torch.searchsorted(cumulative, (1 - torch.rand_like(total)) * total)[:, 0], entropies
