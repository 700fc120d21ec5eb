"""The trainer behind `rk.train`: it takes each step's tasks from a schedule, and saves between steps."""

import math
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset
from torch import nn
from transformers import PrinterCallback, set_seed

from rlvr_kit.tasks.task import Prompt, Task, fingerprint
from rlvr_kit.training.checkpoints import mark_complete, whole_or_nothing
from rlvr_kit.training.tuned import TunedGRPOTrainer

# Half of the ten minutes that a run may lose at most, which leaves the other half for a slow step.
CHECKPOINT_SECONDS = 300


def seed_with(*parts: Any) -> None:
    set_seed(int(fingerprint(parts), 16) % 2**32)


class ScheduledTrainer(TunedGRPOTrainer):
    def __init__(
        self,
        schedule: Sequence[Sequence[Task]],
        prompts: dict[str, Prompt],
        checkpoint_every: int | None,
        **options: Any,
    ) -> None:
        # TRL's loader only sets the pace. Through Arrow, references would be retyped.
        placeholder = Dataset.from_dict({"prompt": [prompts[schedule[0][0].id]] * sum(map(len, schedule))})
        super().__init__(train_dataset=placeholder, **options)
        self.remove_callback(PrinterCallback)
        self.args.model_init_kwargs = None  # Used by now. Checkpoints would store any access token in it.
        self.schedule, self.prompts, self.checkpoint_every = schedule, prompts, checkpoint_every
        self.updates_per_step = self.args.max_steps // len(schedule)
        self.saved_step, self.saved_at = 0, monotonic()

    @property
    def finished_steps(self) -> int:
        return self.state.global_step // self.updates_per_step

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        rank = self.accelerator.process_index
        # Seeded by the step, so that neither a resume nor an evaluation shifts what follows.
        seed_with(self.args.seed, self.finished_steps, rank)
        tasks = [task for task in self.schedule[self.finished_steps] for _ in range(self.num_generations)]
        own = tasks[rank * len(inputs) : (rank + 1) * len(inputs)]
        return super()._generate_and_score_completions(
            [{"prompt": self.prompts[t.id], "task": t} for t in own]
        )

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        if not self.args.fp16 and not math.isfinite(grad_norm):
            model.zero_grad()  # Skip the update, as the fp16 scaler does: one NaN would ruin every weight.
        return grad_norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(
            *args, **kwargs
        )  # This records the step, so no checkpoint is ahead of it.
        step = self.finished_steps
        if self.state.global_step % self.updates_per_step or step == self.saved_step:
            return
        overdue = monotonic() - self.saved_at > CHECKPOINT_SECONDS
        if broadcast_object_list([overdue])[0] or (
            self.checkpoint_every and step % self.checkpoint_every == 0
        ):
            folder = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
            with whole_or_nothing(folder):
                self._save_checkpoint(self.model_wrapped, None)
                self.accelerator.wait_for_everyone()
            if self.is_world_process_zero():
                mark_complete(folder, step)
            self.saved_step, self.saved_at = step, monotonic()

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.args.fp16:  # A run begun on a T4 may resume in bf16, which has no scaler.
            super()._load_scaler(checkpoint)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Checkpoints are disposable, and need none."""
