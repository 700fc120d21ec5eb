"""Grades one completion of each held-out task, prompted exactly as in training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlvr_kit.runs.grading import Verifiers, grade
from rlvr_kit.tasks.task import Prompt, Task
from rlvr_kit.training.policy import ChatFormat
from rlvr_kit.training.sampler import inference, sample
from rlvr_kit.training.tuned import TunedGRPOTrainer

MIN_CPU_BATCH = 64


def evaluate(
    trainer: TunedGRPOTrainer,
    verifier: Verifiers,
    tasks: Sequence[Task],
    prompts: Sequence[Prompt],
    greedy: bool,
) -> list[dict[str, Any]]:
    chat = ChatFormat(trainer.processing_class, trainer.chat_template_kwargs)
    prompt_ids, size = (
        chat.encode(prompts),
        max(MIN_CPU_BATCH * trainer.args.use_cpu, trainer.args.generation_batch_size),
    )
    completions: list[list[int]] = []
    with trainer.accelerator.autocast():
        for start in range(0, len(tasks), size):
            completions += _complete(trainer, prompt_ids[start : start + size], greedy)
    rows = grade(verifier, tasks, *chat.decode(prompts[0], completions, trainer.eos_token_ids))
    return [row | {"length": len(ids)} for row, ids in zip(rows, completions, strict=True)]


def _complete(trainer: TunedGRPOTrainer, prompt_ids: list[list[int]], greedy: bool) -> list[list[int]]:
    sampling, args = trainer.sampling, trainer.args
    if trainer.own_sampler:
        return sample(trainer.model, prompt_ids, replace(sampling, temperature=0) if greedy else sampling)[0]
    sampling_only = () if greedy else ("temperature", "top_p", "top_k", "min_p")
    options = {name: getattr(args, name) for name in (*sampling_only, "repetition_penalty")}
    options |= {
        "max_new_tokens": sampling.max_new_tokens,
        "eos_token_id": sampling.stop_ids,
        "use_cache": True,
    }
    options |= {} if args.use_vllm else args.generation_kwargs or {}
    batch = trainer.processing_class.pad({"input_ids": prompt_ids}, return_tensors="pt", verbose=False).to(
        args.device
    )
    with inference(trainer.model):
        output = trainer.model.generate(**batch, **options | {"do_sample": not greedy})
    rows = output[:, batch["input_ids"].size(1) :].tolist()
    ends = [next((i + 1 for i, token in enumerate(row) if token in sampling.stop_ids), None) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)]
