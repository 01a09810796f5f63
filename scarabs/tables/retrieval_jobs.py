"""What every model of `retrieval` asks of a job and its rows. With a label, only its positive rows are choices."""

from collections.abc import Mapping, Sequence

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.data.inputs import require_columns
from scarabs.data.labels.sampling import NegativeSampler
from scarabs.data.source import Source, every_source
from scarabs.data.splits import Sampler
from scarabs.tables.encoder import EventRoles, FeatureEncoder
from scarabs.tables.features.fitting import require_ignored
from scarabs.tables.features.interactions import Interactions, side_columns
from scarabs.tables.offer import Offer
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import check_one_role_each
from scarabs.training.tasks.encoder import Tallies

ROLES = EventRoles(optional=("user", "item", "time"))
KEY_GROUPS = ("features", "ignore", "labels", "events")
Sources = Mapping[str, Sequence[Source]]


def check_job(job: Job) -> None:
    data = job.data
    if len(data.labels) > 1:
        raise InputError(f"data.labels names {listed(data.labels)}. Name one that marks the rows to learn, or none.")
    sides = {f"data.{side}_features": getattr(data, f"{side}_features") for side in ("user", "item")}
    for side in data.columns.keys() & {"user", "item"}:
        sides[f"data.{side}_features"] = list(dict.fromkeys([data.columns[side], *sides[f"data.{side}_features"]]))
    check_one_role_each({**sides, "data.labels": data.labels, "data.ignore": data.ignore})


def check_new_input(job: Job, sources: Sources) -> None:
    data = job.data
    require_ignored(data, sources)
    users, items = side_columns(data, sources["train"][0])
    require_columns(every_source(sources), users + items, "which describes the user or the item")
    if (kind := getattr(data.features.get(items[0]), "kind", "category")) != "category":
        raise InputError(f"data.features.{items[0]}.kind is {kind}, but an item's id is a category. Remove it.")


def check_inherited_input(
    earlier: FeatureEncoder, rows: Interactions, job: Job, sources: Sources, origin: Origin
) -> None:
    data, time = job.data, _form_of_the_time(job, rows)
    features = {name: own for name, own in data.features.items() if name not in time}
    earlier.check_inheritance(job.updated(data={"features": features}), sources, origin)
    for side, fields in rows.sides.items():
        own = getattr(rows, side)
        if data.columns.get(side, own) != own:
            raise InputError(f"data.columns.{side} was {quoted(own)} for {origin.folder}. Leave it out.")
        if new := [name for name in getattr(data, f"{side}_features") if name not in rows.encoder.names[fields]]:
            raise InputError(f"{origin.folder} has no {side} column {quoted(new[0])}, and cannot gain one.")
    for name in earlier.label_columns():
        if not data.labels and name in sources["train"][0].columns and name not in data.ignore:
            raise InputError(
                f"{origin.folder} learnt only the rows where {quoted(name)} is positive. Put that column in "
                "data.labels again or, to learn every row, in data.ignore."
            )


def require_choices(tallies: Tallies) -> None:
    labelled = {split: tally for split, tally in tallies.items() if split != "given" or "weight" in tally}
    if empty := [split for split, tally in labelled.items() if not tally["weight"]]:
        raise InputError(f"None of the {empty[0]} rows is a choice with a weight above 0. Check their labels.")


def only_choices(job: Job) -> Sampler | None:
    """Other rows would add users and items whose vectors nothing trains."""
    return NegativeSampler(job.data.labels[0], 0.0, 0) if job.data.labels else None


def with_defaults(job: Job, offer: Offer) -> Job:
    features = {column.name: column.feature for column in offer.rows.encoder.columns}
    return job.updated(data=offer.ranking.model_dump() | {"features": features | _form_of_the_time(job, offer.rows)})


def _form_of_the_time(job: Job, rows: Interactions) -> dict[str, settings.Feature]:
    """An entry of `data.features` may say how the time is written, though the time is no feature."""
    time, stated = job.data.columns.get("time"), job.data.features
    return {time: stated[time]} if time in stated and time not in rows.encoder.names else {}
