"""Seconds from Frappe's raw files to a test AUC of 0.98, as a whole process, beside FuxiCTR.

Each stops at the first epoch whose validation AUC is 0.981, and then scores the test rows.
"""

import json
import sys
import tempfile
from pathlib import Path

ENOUGH = 0.981


def with_scarabs(job: dict) -> None:
    import scarabs
    from scarabs.core.plugins import Run

    @scarabs.register_callback("good_enough")
    class GoodEnough(scarabs.Callback):
        def on_validation(self, run: Run, metrics: dict) -> None:
            if metrics["roc_auc"] >= ENOUGH:
                run.stop()

    with tempfile.TemporaryDirectory() as folder:
        train = job.get("train", {}) | {"callbacks": ["good_enough"], "report": False}
        result = scarabs.train(job | {"task": "ctr", "output_dir": folder, "train": train})
        epochs = Path(folder, "metrics.jsonl").read_text().count("roc_auc")
    print(json.dumps([epochs, result.metrics["test"]["roc_auc"]]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:  # before the imports below, which a user's process would not make
        sys.exit(with_scarabs(json.loads(sys.argv[2])))
    from common import BARS, BARS_REGULARISERS, CLUSTERS, arguments, data_section, report, run_peer, run_timed

    options = arguments(__doc__, data=True, peers=True).parse_args()
    data = data_section(options.data / "frappe")
    rates = {key: getattr(BARS.train, key) for key in ("batch_size", "learning_rate", "embedding_l2", "id_dropout")}
    published = {"model": {"config": BARS.model.config}, "train": rates}
    peer = data | BARS_REGULARISERS | {"learning_rate": rates["learning_rate"], "enough": ENOUGH}
    runs = {"FuxiCTR, BARS's settings": run_peer(options.peers, "fuxictr_whole.py", peer)}
    for title, keys in {"BARS's settings": published, "no settings": {}}.items():
        for name, cluster in CLUSTERS.items():
            job = json.dumps(keys | {"data": data, "cluster": cluster}, default=str)
            runs[f"{name}, {title}"] = run_timed(sys.executable, __file__, "--one", job)
    timed = {name: run for name, run in runs.items() if run}
    first = next(iter(timed.values()))[0]
    rows = (
        [name, f"{seconds:.0f}", f"{seconds / first:.2f}", epochs, f"{auc:.4f}"]
        for name, (seconds, (epochs, auc)) in timed.items()
    )
    report(["Trainer", "Seconds", "Share of the first", "Epochs", "Test AUC"], rows)
