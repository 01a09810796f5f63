"""The models that a run only reads: a teacher, reward models, and a reference."""

from typing import Any

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.named import KEPT_FOLDER, Named, longest_sequence


def is_reward_model(name: str) -> bool:
    """A folder or a hub id, and not a function's name."""
    return "/" in name


def other_models(job: Job) -> dict[str, list[Named]]:
    """By the key that names them."""
    trusted = job.model.trust_remote_code
    found = {
        "model.teacher": [Named(job.model.teacher, trusted)] if job.model.teacher else [],
        "train.rewards": [Named(name, trusted, TEXTS) for name in job.train.rewards if is_reward_model(name)],
    }
    return {key: models for key, models in found.items() if models}


def check_frozen(named: Named) -> None:
    """Before anything is prepared."""
    named.refuse_pickled_on_hub()
    named.require_weights()
    named.verify(with_weights=False)
    if named.head == TEXTS:
        check_reward_model(named)
    else:
        named.config({})


def check_reward_model(named: Named) -> None:
    own_way = "To use it all the same, call it from a function of your own, with @scarabs.register_reward."
    if record := named.record():
        if record["task"] != "reward":
            raise InputError(f"{named.name} is a model for {record['task']}, and not of the task reward. {own_way}")
    elif not TEXTS.was_saved_with(config := named.config({})) or config.num_labels != 1:
        raise InputError(f"{named.name} is no reward model, which classifies a sequence with one output. {own_way}")
    elif not named.tokenizer().chat_template:
        raise InputError(f"{named.name} has no chat template to put a prompt and its answer together. {own_way}")


def check_teacher(job: Job, tokenizer: Any, max_length: int) -> None:
    (teacher,) = other_models(job)["model.teacher"]
    theirs = teacher.tokenizer().get_vocab()
    for text, number in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if theirs.get(text) != number:
            raise InputError(
                f"model.teacher must number its tokens as the model does, and {teacher.name} does not have "
                f"{quoted(text)} as token {number:,}. Choose a teacher of the same family, and add no tokens."
            )
    if (limit := longest_sequence(teacher.config({}))) and limit < max_length:
        raise InputError(f"model.teacher takes {limit:,} tokens at most. Set data.max_length={limit}.")


def frozen_model(named: Named, beside: Any, precision: str, as_started_by: Transformers | None = None) -> Any:
    """On the device of the model that it stands `beside`, whole on every worker.

    A reference is loaded `as_started_by` the run's model source, with all that the job changed before its first step.
    """
    import torch

    from scarabs.pretrained import building
    from scarabs.pretrained.frozen import Frozen, compact

    start = as_started_by
    frozen = Frozen.for_passes_in(precision, quantize=bool(start and start.quantize))
    named.verify()
    with torch.random.fork_rng([]):  # loading must not change what the run draws
        model = building.drafted(named, dict(start.overrides) if start else {}, False, frozen)
        if start and start.encoder.new_tokens():
            building.add_rows(model, start.encoder.new_tokens())
    return compact(model, frozen.dtype).requires_grad_(False).to(beside.device).eval()


def stored_reference(source: Transformers, name: str, beside: Any) -> Any:
    """The model that a finished one started from. Only `evaluate` needs it, on rows that training has not scored."""
    from scarabs.pretrained.causal.head import Scoring

    folder = source.stored_in
    assert folder
    own = Named(str(folder), source.is_trusted, revisions=source.commits)
    if (reference := own.adapted() or own.find_base(source.base, [folder.beside(name)])) is None:
        raise InputError(
            f"Rewards are measured against {name}, which has changed or is gone. Restore it, or put the folder "
            f"{KEPT_FOLDER} of this model's run beside {folder}."
        )
    Scoring(model := frozen_model(reference, beside, "fp32", source))
    return model
