"""DistilBERT adapted by masked_lm to the questions of a bank's customers, without their labels."""

import time

from common import arguments, report, train

if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--steps", type=int, default=40)
    options, started = parser.parse_args(), time.process_time()
    data = {split: options.data / f"banking77/{split}.jsonl.gz" for split in ("train", "valid")}
    job = {"task": "masked_lm", "data": data, "train": {"max_steps": options.steps}, "cluster": {"workers": 0}}
    result = train(job)
    scores = {"Token frequencies": result.baseline, "At the start": result.start, "Adapted": result.metrics["valid"]}
    rows = ([name, f"{own['loss']:.3f}", f"{own['accuracy']:.3f}"] for name, own in scores.items() if own)
    report(["Model", "Validation loss", "Accuracy"], rows)
    print(f"\n{time.process_time() - started:.0f} CPU seconds")
