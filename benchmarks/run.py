"""Runs the benchmarks of speed and scale, or with --all those of quality too, and prints each one's table."""

import subprocess
import sys

from common import HAS_RAY, HERE, arguments

# Each with what it must be told.
SPEED = {
    "training_speed": ["data", "peers"],
    "end_to_end": ["data", "peers"],
    "preparation": ["peers"],
    "tokenizing": ["data"],
    "awkward_inputs": ["data"],
    "language_speed": ["data"],
    "grpo": [],
    "scale": ["data"],
    "vocabularies": [],
    "past_scale": [],
    "large_tables": [],
    "sharding": [],
    "start_up": [],
    "busy_core": ["data"],
    "saving": ["data"],
    "text_speed": ["data"],
    "zero_memory": [],
    "frozen_bases": ["data"],
    "batch_memory": [],
    "by_id": [],
    "chat_server": [],
    "large_catalogue": [],
    "comparing": [],
    "exporting": [],
}
OTHERS = (
    "added_column domain_adaptation explanations "
    "quality leaderboard movielens next_period old_program language_quality task_quality tuning in_service kills "
    "faults incremental long_histories event_features next_items tables llama_cpp"
)
NEED_RAY = {"batch_memory", "scale", "vocabularies", "past_scale", "tuning", "in_service", "chat_server"}
TOLD = {"faults": [], "long_histories": [], "tables": ["data", "peers"]}  # the rest of the others take the data

if __name__ == "__main__":
    parser = arguments(__doc__, data=True, peers=True)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", nargs="+", choices=[*SPEED, *OTHERS.split()])
    options, failed = parser.parse_args(), []
    given = {"data": [options.data], "peers": ["--peers", options.peers]}
    for name in options.only or [*SPEED, *OTHERS.split() * options.all]:
        print(f"\n## {name}\n", flush=True)
        if name in NEED_RAY and not HAS_RAY:
            print("Left out, since Ray is not installed.")
            continue
        told = [part for key in SPEED.get(name, TOLD.get(name, ["data"])) for part in given[key]]
        if subprocess.run([sys.executable, HERE / f"{name}.py", *told]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)
