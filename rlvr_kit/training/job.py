"""One training run from end to end: set up, evaluate, train, save, evaluate again.

Nothing is written until every check has passed. With several processes, only the main one writes and prints.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from transformers.utils import logging as transformers_logging

from rlvr_kit.curriculum import uniform_schedule
from rlvr_kit.errors import InputError, TrainingError
from rlvr_kit.runs import files
from rlvr_kit.runs.grading import Verifiers, verifier_for
from rlvr_kit.runs.identity import check_same_run, code_fingerprint, recordable
from rlvr_kit.runs.writer import RunWriter
from rlvr_kit.tasks.task import Task, TaskSet, fingerprint
from rlvr_kit.training import checkpoints, presets, progress
from rlvr_kit.training.config import build_config, check_passed_through
from rlvr_kit.training.evaluation import evaluate
from rlvr_kit.training.policy import ChatFormat, load_model, weights_fingerprint
from rlvr_kit.training.recording import Recorder, as_reward
from rlvr_kit.training.settings import Settings
from rlvr_kit.training.support import obstacle, serves_generation
from rlvr_kit.training.trainer import ScheduledTrainer, seed_with

# Caps the steps, and the held-out tasks with them, to try a notebook or a script quickly.
STEP_CAP_VARIABLE = "RLVR_KIT_STEPS"


class Job:
    def __init__(self, tasks: TaskSet, verifier: Verifiers, settings: Settings) -> None:
        """Load the model, settle every setting and build the trainer."""
        check_passed_through(settings)
        settings = presets.pick_hardware(settings)
        state = PartialState(cpu=settings.device == "cpu")
        model_options = dict(settings.grpo.get("model_init_kwargs") or {})
        model_options.setdefault("trust_remote_code", settings.grpo.get("trust_remote_code", False))
        model, tokenizer = load_model(str(settings.model), model_options)

        if "enable_thinking" in str(
            tokenizer.chat_template
        ):  # Thinking would not end within the length limit.
            options = {"enable_thinking": False} | settings.grpo.get("chat_template_kwargs", {})
            settings = replace(settings, grpo=settings.grpo | {"chat_template_kwargs": options})
        chat = ChatFormat(tokenizer, settings.grpo.get("chat_template_kwargs", {}))
        thinks = chat.options.get("enable_thinking") or chat.opens_thinking(chat.prompt(tasks[0], ""))
        settings = presets.pick_for_model(settings, model.num_parameters(), {t.kind for t in tasks}, thinks)
        assert settings.steps and settings.prompts_per_step and settings.max_new_tokens
        steps, self.held_out = settings.steps, tasks.held_out
        if cap := int(os.environ.get(STEP_CAP_VARIABLE) or 0):
            steps, self.held_out = min(steps, cap), self.held_out[: 8 * cap]

        schedule = uniform_schedule(tasks, steps, settings.prompts_per_step, settings.seed)
        used = list({task.id: task for step in (*schedule, self.held_out) for task in step}.values())
        instructions = {
            task.kind: verifier_for(verifier, task).instruction
            if settings.instruction is None
            else settings.instruction
            for task in (*tasks, *tasks.held_out)
        }
        prompts = {task.id: chat.prompt(task, instructions[task.kind]) for task in used}
        encoded = chat.encode(list(prompts.values()))
        lengths = [len(ids) for ids in encoded]
        _check_context(model, used[lengths.index(max(lengths))], max(lengths), settings.max_new_tokens)

        sizes = state.num_processes, presets.tokens_that_fit(model, settings), max(lengths)
        config = build_config(replace(settings, steps=steps), *sizes, packed=True)
        if why_not := obstacle(
            model.to(config.device), config, encoded[0], max(lengths) + settings.max_new_tokens
        ):
            config = build_config(replace(settings, steps=steps), *sizes, packed=False)
        path = "tuned path" if serves_generation(config) else "tuned updates, with TRL's generation"

        self.verifier, self.settings = verifier, settings
        self.first_prompt = chat.render(prompts[used[0].id])
        distinct = set(instructions.values())
        self.recorded = asdict(settings) | {
            "steps": steps,
            "instruction": distinct.pop() if len(distinct) == 1 else instructions,
            "tasks": f"{tasks.name}: {len(tasks):,} to train on, {len(self.held_out):,} held out",
            "verifier": repr(verifier),
            "path": f"TRL's own path, because {why_not}" if why_not else path,
            "processes": state.num_processes,
            "micro_batch": config.per_device_train_batch_size,
            "updates_per_step": config.max_steps // steps,
        }
        self.recorded = recordable(self.recorded)
        self.fingerprints = {
            "tasks": fingerprint([[task.id for task in part] for part in (tasks, self.held_out)]),
            "prompt": fingerprint([instructions, tokenizer.chat_template, chat.options]),
            "model": weights_fingerprint(model),
            "verifier": code_fingerprint(verifier),
        }
        config.output_dir = "."  # TRL makes this folder at once, and the run's own does not exist yet.
        self.trainer = ScheduledTrainer(
            schedule,
            prompts,
            settings.checkpoint_every,
            tuned=not why_not,
            model=model,
            processing_class=tokenizer,
            args=config,
            reward_funcs=as_reward(verifier),
            peft_config=LoraConfig(**presets.LORA) if settings.lora else None,
        )
        self.writer: RunWriter | None = None

    def run(self, out: str | Path | None, resume: bool, after_step: Callable[[Path], None]) -> Path:
        try:
            opened = self._open(out, resume) if self.trainer.is_world_process_zero() else None
            folder, done, checkpoint = broadcast_object_list([opened])[0]
            self.trainer.args.output_dir = str(folder / files.CHECKPOINTS)
            if done is not None:
                with self._explained_errors(folder):
                    self._train(done, checkpoint, lambda: after_step(folder))
            self.trainer.accelerator.wait_for_everyone()
            return folder
        finally:
            if self.writer:
                self.writer.close()

    def _open(self, out: str | Path | None, resume: bool) -> tuple[Path, int | None, Path | None]:
        """Return the folder, the step to go on from (None if the run is finished) and its checkpoint."""
        settings, steps = self.settings, self.recorded["steps"]
        expects_checkpoints = bool(settings.checkpoint_every) or settings.device == "cuda"
        checkpoints.check_free_space(
            Path(out or "runs").expanduser(), self.trainer.model, settings.save_model, expects_checkpoints
        )
        self.writer = RunWriter(out)
        folder, done, checkpoint = self.writer.folder, 0, None
        if resume and (folder / files.HEADER).exists():
            header = files.read_header(folder)
            check_same_run(header, self.recorded, self.fingerprints)
            recorded_steps = len(files.read_log(folder / files.STEPS))
            if steps < recorded_steps:
                raise InputError(
                    f"Cannot resume: the run already has {recorded_steps} steps, and steps is {steps}."
                )
            if header.pop("finished", False) and steps == recorded_steps:
                progress.say(f"The run in {_short(folder)} is already finished.")
                return folder, None, None
            done, checkpoint = checkpoints.last_checkpoint(folder, min(recorded_steps, steps))
            files.write_header(folder, header | {"settings": self.recorded})
            self.writer.rewind(done)
            progress.say(f"Resuming after step {done}, of {recorded_steps} recorded.")
        else:
            self.writer.start(self.recorded, self.fingerprints)
        progress.show_choices(self.recorded, presets.describe_device(settings), self.first_prompt)
        return folder, done, checkpoint

    def _train(self, done: int, checkpoint: Path | None, after_step: Callable[[], None]) -> None:
        trainer, steps = self.trainer, self.recorded["steps"]
        trainer.saved_step = done
        if not done:
            self._evaluate(0)

        def on_recorded(step: dict[str, Any]) -> None:
            bar.advance(step)
            if (
                self.settings.eval_every
                and step["step"] % self.settings.eval_every == 0
                and step["step"] < steps
            ):
                self._evaluate(step["step"])
            after_step()

        trainer.add_callback(Recorder(trainer, self.writer, on_recorded))
        try:
            with closing(progress.ProgressBar(done, steps, shown=bool(self.writer))) as bar:
                if checkpoint and done == steps:  # Asked to resume at its end, TRL would take one more step.
                    trainer._load_from_checkpoint(str(checkpoint))
                else:
                    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            self._evaluate(steps)
        finally:
            trainer.optimizer = trainer.lr_scheduler = None
            trainer.model.zero_grad()
            # Also after an interrupt or an error, since the weights are those of a whole update.
            if self.writer and self.settings.save_model and (trainer.finished_steps or done == steps):
                checkpoints.export_model(trainer.model, trainer.processing_class, self.writer.folder)
        if self.writer:
            files.write_header(self.writer.folder, files.read_header(self.writer.folder) | {"finished": True})
            model = f", and the model in its folder {files.MODEL}" if self.settings.save_model else ""
            progress.say(f"The run is in {_short(self.writer.folder)}{model}.")

    def _evaluate(self, step: int) -> None:
        if not (self.writer and self.held_out):
            return
        recorded = {
            (row["step"], row["decoding"]) for row in files.read_log(self.writer.folder / files.EVALS)
        }
        prompts = [self.trainer.prompts[task.id] for task in self.held_out]
        for decoding in ("sampled", "greedy"):
            if (step, decoding) not in recorded:
                seed_with(self.settings.seed, "evaluation", step)
                rows = evaluate(
                    self.trainer, self.verifier, self.held_out, prompts, greedy=decoding == "greedy"
                )
                progress.show_evaluation(self.writer.add_evaluation(step, decoding, self.held_out, rows))

    @contextmanager
    def _explained_errors(self, folder: Path) -> Iterator[None]:
        kept = f"Finished steps are kept in {_short(folder)}, for rk.load_run or resume=True."
        try:
            yield
        except KeyboardInterrupt:
            progress.say(f"Interrupted. {kept}")
            raise
        except TrainingError as error:
            raise TrainingError(f"{error} {kept}") from error
        except OSError as error:
            raise TrainingError(f"{error}. {kept}") from error
        except (MemoryError, RuntimeError) as error:
            if not isinstance(
                error, MemoryError | torch.OutOfMemoryError
            ) and "DefaultCPUAllocator" not in str(error):
                raise
            size = self.trainer.args.per_device_train_batch_size
            raise TrainingError(
                f"Out of memory. Lower per_device_train_batch_size (now {size}) and resume. "
                f"If that is not enough, lower max_new_tokens or prompts_per_step in a new run. {kept}"
            ) from error


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hide the bars that transformers shows as it reads and writes weights. Downloads still show theirs."""
    previous = transformers_logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def _check_context(model: Any, task: Task, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and prompt_tokens + new_tokens > limit:
        raise InputError(
            f"The model reads {limit:,} tokens at most, but {task.text[:60]!r} has {prompt_tokens:,} "
            f"and max_new_tokens is {new_tokens:,}. Shorten one of them."
        )


def _short(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
