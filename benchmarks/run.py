"""Runs the benchmarks of speed, scale and reliability, or with --all those of quality too, and prints their tables.

A script that fails or hangs does not stop the others. The last table gives each one's wall time.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
from common import HAS_RAY, HERE, arguments, report

# Each script with its arguments, and the minutes that it takes on two fast cores.
SPEED = {
    "end_to_end {data} --peers {peers}": 4,
    "training_speed {data} --peers {peers}": 6,
    "preparation --peers {peers}": 3,
    "tokenizing {data}": 2.5,
    "awkward_inputs {data}": 1,
    "in_service {data}": 1,
    "busy_core {data}": 0.5,
    "pretraining_time {data}": 4,
    "language_speed {data}": 7,
    "start_up": 0.1,
    "grpo": 4,
    "text_speed {data}": 1.5,
    "chat_server": 1,
    "by_id": 0.5,
    "comparing": 0.5,
    "exporting": 1.5,
    "large_catalogue": 1.5,
    "large_tables": 0.7,
    "saving {data}": 0.5,
    "kills {data}": 2,
    "faults": 2,
    "frozen_bases {data}": 0.5,
    "zero_memory": 1,
    "batch_memory": 1.5,
    "past_scale": 2,
    "vocabularies": 1.5,
    "sharding": 3,
    "scale {data}": 6,
}
OTHERS = [
    "quality {data}",
    "tables {data} --peers {peers}",
    "leaderboard {data}",
    "movielens {data}",
    "next_items {data}",
    "event_features {data}",
    "long_histories",
    "next_period {data}",
    "incremental {data}",
    "added_column {data}",
    "explanations {data}",
    "language_quality {data}",
    "frozen_bases {data} --quality",
    "grpo --learn 60",
    "llama_cpp {data}",
    "task_quality {data}",
    "domain_adaptation {data}",
    "tuning {data}",
    "comparing --coverage 200",
    "old_program {data}",
]
NEED_RAY = {"batch_memory", "scale", "vocabularies", "past_scale", "tuning", "in_service", "chat_server"}


def name_of(command: str) -> str:
    return command.split()[0]


def run(name: str, words: list[str], minutes: float | None) -> str:
    """Returns how the script ended."""
    if name in NEED_RAY and not HAS_RAY:
        return "left out, since Ray is not installed"
    script = subprocess.Popen([sys.executable, "-u", HERE / f"{name}.py", *words])
    try:
        return "failed" if script.wait(60 * minutes if minutes else None) else "ran"
    except subprocess.TimeoutExpired:
        for process in [script, *psutil.Process(script.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        script.wait()
        return "timed out"


if __name__ == "__main__":
    parser = arguments(__doc__, data=True, peers=True)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="SCRIPT")
    parser.add_argument("--patience", type=float, default=3, help="end a script after so many times its usual minutes")
    options = parser.parse_args()
    commands = [*SPEED, *OTHERS] if options.all else list(SPEED)
    if options.only:
        if unknown := set(options.only) - set(map(name_of, commands)):
            parser.error(f"No such script: {', '.join(sorted(unknown))}. Those of quality need --all.")
        commands = [command for command in commands if name_of(command) in options.only]

    rows, failed, began = [], [], time.monotonic()
    for command in commands:
        name, *words = (word.format(data=options.data, peers=options.peers) for word in command.split())
        limit = options.patience * max(SPEED[command], 1) if command in SPEED else None
        print(f"\n## {name}\n", flush=True)
        started = time.monotonic()
        ending = run(name, words, limit)
        minutes, so_far = (time.monotonic() - started) / 60, (time.monotonic() - began) / 60
        print(f"\n{name}: {ending}, after {minutes:.1f} minutes. {so_far:.1f} so far.", flush=True)
        rows.append([name, ending, f"{minutes:.1f}"])
        if ending in ("failed", "timed out"):
            failed.append(name)
    print("\n## Wall time\n")
    report(["Script", "Ending", "Minutes"], [*rows, ["In all", "", f"{(time.monotonic() - began) / 60:.1f}"]])
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)
