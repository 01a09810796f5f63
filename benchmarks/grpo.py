"""What GRPO teaches SmolLM2 about simulated sums, and its steps a minute beside TRL's GRPOTrainer.

Each timed trainer runs in a process of its own, on the same prompts and with a learning rate of 0, so that all sample
from the same model throughout. The first step is not timed. The reward differs within nearly every group, so that
scarabs cannot leave groups out of its backward pass.
"""

import json
import sys
import tempfile
import time
from typing import Any

import numpy as np
from common import DEVICE, PRECISIONS, arguments, report, run_timed, train

import scarabs
from scarabs.pretrained.libraries import import_peft
from scarabs.simulate import sums

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GENERATIONS, NEW_TOKENS = 4, 8, 48
PEERS = {"TRL, defaults": {}, "TRL, no checkpointing": {"activation_checkpointing": False}}


def with_scarabs(name: str, rows: list[Any], times: list[float]) -> float:
    lengths = []

    @scarabs.register_callback("clock")
    class Clock(scarabs.Callback):
        def on_log(self, run: Any, line: dict[str, Any]) -> None:
            times.append(time.perf_counter())
            lengths.append(line["answer_length"])

    scarabs.register_reward("letters")(lambda completion: len(completion))
    keys = {"batch_size": PROMPTS, "generations": GENERATIONS, "max_new_tokens": NEW_TOKENS, "learning_rate": 0}
    keys |= {"rewards": ["letters"], "callbacks": ["clock"], "precision": name.rpartition(" ")[2]}
    data = {"train": rows, "valid_fraction": 0}
    train({"task": "grpo", "data": data, "model": {"name": MODEL}, "train": keys, "cluster": {"workers": 0}})
    return float(np.mean(lengths[1:]))


def with_trl(name: str, rows: list[Any], times: list[float]) -> float:
    import_peft()  # before TRL does, with a download
    import datasets
    import trl
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    def letters(completions: list[Any], **_: Any) -> list[int]:
        return [len(completion[0]["content"]) for completion in completions]

    keys = {"per_device_train_batch_size": PROMPTS * GENERATIONS, "num_generations": GENERATIONS, "learning_rate": 0}
    keys |= {"max_completion_length": NEW_TOKENS, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no"}
    keys |= {"bf16": "bf16" in PRECISIONS, "use_cpu": DEVICE.type == "cpu", "report_to": [], **PEERS[name]}
    with tempfile.TemporaryDirectory() as folder:
        config, data = trl.GRPOConfig(folder, **keys), datasets.Dataset.from_list(rows)
        trainer = trl.GRPOTrainer(MODEL, letters, config, data, callbacks=[Clock()])
        trainer.train()
    return float(np.mean([line["completions/mean_length"] for line in trainer.state.log_history[1:-1]]))


def measure(name: str, steps: int) -> None:
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in sums(PROMPTS * (steps + 1))]
    length = (with_trl if name in PEERS else with_scarabs)(name, rows, times := list[float]())
    print(json.dumps([60 * (len(times) - 1) / (times[-1] - times[0]), length]))


def speed(steps: int) -> None:
    names = [*PEERS, *(f"scarabs, {precision}" for precision in PRECISIONS)]
    found = {
        name: run_timed(sys.executable, __file__, "--one", name, steps, is_peer=name in PEERS)[1] for name in names
    }
    best = max(rate for name, (rate, _) in found.items() if name in PEERS)
    lines = [[name, f"{rate:.2f}", f"{rate / best:.2f}", f"{length:.1f}"] for name, (rate, length) in found.items()]
    report(["Trainer", "Steps a minute", "Times TRL's best", "Tokens in an answer"], lines)


def learning(steps: int) -> None:
    rows, started = sums(200 + 8 * steps), time.process_time()
    keys = {"rewards": ["number_match"], "max_new_tokens": 24}
    data = {"train": rows[200:], "valid": rows[:200]}
    result = train({"task": "grpo", "data": data, "model": {"name": MODEL}, "train": keys, "cluster": {"workers": 0}})
    assert result.start
    scores = {"Before": result.start, f"After {result.steps} steps": result.metrics["valid"]}
    report(
        ["Model", "Held-out reward", "Tokens in an answer"],
        [[name, f"{own['reward']:.3f}", f"{own['answer_length']:.1f}"] for name, own in scores.items()],
    )
    print(f"\n{time.process_time() - started:,.0f} CPU seconds")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        sys.exit(measure(sys.argv[2], int(sys.argv[3])))
    parser = arguments(__doc__)
    parser.add_argument("--learn", type=int, metavar="STEPS", help="train for so many steps, and time nothing")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    learning(options.learn) if options.learn else speed(options.steps)
