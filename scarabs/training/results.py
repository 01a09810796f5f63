"""A run's result: its scores, what they are to be compared with, and what became of its input."""

from typing import Any

from scarabs.core import plugins
from scarabs.training.plan import Outcome, Plan


def full_report(plan: Plan, outcome: Outcome, refit: Plan | None, refitted: Outcome | None) -> dict[str, Any]:
    report, account = dict(outcome.report), plan.prepared.account
    if refit and refitted:
        second = refitted.report
        rows = refit.prepared.account.rows["trained_on"]
        report["refit"] = {"steps": second["steps"], "rows": rows, "train_seconds": second["train_seconds"]}
        report |= {name: second[name] for name in ("test", "index") if name in second}
    if plan.prepared.findings.skipped_rows:
        report["skipped_rows"] = plan.prepared.findings.skipped_rows
    return report | {"rows": account.rows, "columns": account.columns, "remarks": _remarks(plan, report)}


def _remarks(plan: Plan, report: dict[str, Any]) -> list[str]:
    train, valid, remarks = plan.job.train, report.get("valid", {}), []
    signs = {**plan.prepared.task().objective.metric_signs, **plugins.signs_of(train.metrics)}
    for key, rival in ("baseline", "its baseline"), ("start", "the model that it started from"):
        other = report.get(key, {})
        comparable = (name for name in (train.metric, *signs) if None not in (valid.get(name), other.get(name)))
        name = next(comparable, None)
        if not (name and report["steps"]) or signs[name] * (valid[name] - other[name]) > 0:
            continue
        remark = f"The model does not beat {rival}: {name} is {valid[name]:.4g} against {other[name]:.4g}."
        if key == "start" and report["best_step"] == 0:
            remark = (
                f"Training did not beat {rival} in {name} ({other[name]:.4g}), so that one is kept. Check the "
                "training rows, or lower train.learning_rate."
            )
        elif key == "start" and valid[name] != other[name]:
            remark += (
                " So few held-out rows cannot tell the two apart, and the one that has learnt the new rows is kept."
            )
        remarks.append(remark)
    sampled = [line for line in plan.folder.read_metrics() if "no_signal" in line] if train.rewards else []
    if sampled and all(line["no_signal"] == 1 for line in sampled):
        unfinished = sum(line["unfinished"] for line in sampled) / len(sampled)
        remarks.append(
            f"The answers to each prompt all got the same reward, so nothing was learnt. {unfinished:.0%} were cut off "
            "by train.max_new_tokens. Check the rewards, add one that is easier to earn, or train with sft first."
        )
    goals = train.threshold if isinstance(train.threshold, dict) else {}
    for goal, least in goals.items():
        for name, reached in valid.items():
            if f"_{name}".endswith(f"_{goal}") and reached is not None and reached < least - 1e-9:
                remarks.append(f"No threshold gives a {name} of {least:g}. The one chosen gives {reached:.4g}.")
    if (index := report.get("index")) and index["recall"] is not None and index["recall"] < index["target"] - 0.03:
        remarks.append(
            f"The index finds {index['recall']:.1%} of the exact search's items, and was tuned for "
            f"{index['target']:.1%}. Raise data.index_recall, here or in predict. 1 searches exactly."
        )
    return remarks
