"""From a job and a space to the best model. Nothing in the sweep's folder changes until every check has passed."""

import os
import sys
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, replace
from itertools import islice
from typing import Any
from unittest.mock import patch

import ray
from ray import tune as ray_tune

from scarabs.cluster import own_code
from scarabs.cluster.backends import InProcess
from scarabs.cluster.mailbox import mailbox_here
from scarabs.cluster.on_ray import OnRay
from scarabs.commands import planning
from scarabs.commands.display import Display, show_data, show_summary
from scarabs.commands.driver import run_in, write_report
from scarabs.commands.sweep import space as spaces
from scarabs.commands.sweep.idle import refuse_idle_search
from scarabs.commands.sweep.ledger import Ledger, Trial
from scarabs.commands.sweep.search import (
    Proposer,
    check_searcher,
    chosen_scheduler,
    configured_scheduler,
    configured_searcher,
    plan_trial_resources,
)
from scarabs.commands.sweep.trainable import TrialRun, is_small
from scarabs.commands.sweep.tune_storage import storage_in
from scarabs.commands.sweep.watching import SweepStopper, Watch, table_of
from scarabs.core.checksums import damaged_file
from scarabs.core.console import console, say
from scarabs.core.errors import InputError, RecoverableError, TrainingError, counted, disk_errors
from scarabs.core.hashing import fingerprint
from scarabs.core.job import SPLITS, Job
from scarabs.core.job_file import load_job
from scarabs.core.job_paths import HUB
from scarabs.core.plugins import METRICS
from scarabs.core.result import SweepResult
from scarabs.core.signals import Interrupted, StopRequest
from scarabs.core.storage import Place, partial_name
from scarabs.core.zoo import ZOO, ineffective_settings
from scarabs.data.splits import map_in_threads
from scarabs.training.plan import Plan
from scarabs.training.run_record import stated_keys, with_first_default_model, with_stored_optimizer, with_stored_split

DEFAULT_TRIALS = 16
_PREPARED_AHEAD = 32  # the first trials, whose data is prepared before any holds a core
_QUIET_TUNE = dict.fromkeys(
    ("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "TUNE_DISABLE_SIGINT_HANDLER", "TUNE_DISABLE_STRICT_METRIC_CHECKING"), "1"
) | {"TUNE_GLOBAL_CHECKPOINT_S": "1000000", "RAY_AIR_NEW_OUTPUT": "0"}


def tune(
    job: Job | Mapping[str, Any] | str | os.PathLike[str], space: Mapping[str, Any] | None = None, **options: Any
) -> SweepResult:
    """Search over a job's settings, or continue the search in its `output_dir`.

    `space` has Ray Tune's distributions under the job's dotted keys. `options` are the keys of the job's section
    `tune`, such as `trials`; `searcher` and `scheduler` may also be Ray Tune's own objects.
    """
    objects = {
        key: options.pop(key) for key in ("searcher", "scheduler") if not isinstance(options.get(key), str | None)
    }
    job = load_job(load_job(job).updated(tune=options | ({} if space is None else {"space": space})))
    job = job.updated(train={"metric": job.tune.metric or job.train.metric})
    if job.data.valid is None and not job.data.holds_out:
        raise InputError("A search compares trials on validation rows. Give data.valid, or raise data.valid_fraction.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("A search starts its own workers on Ray. Run it without torchrun.")
    stop = StopRequest()
    with stop.listening(), closing(OnRay.without_training(job.cluster)) as cluster:
        sweep = _Sweep(job, objects, cluster, stop)
        with disk_errors(sweep.ledger.place), sweep.ledger.run.claimed(sweep.ledger.refuse_foreign_files):
            return sweep.run()


class _Sweep:
    def __init__(self, job: Job, objects: dict[str, Any], cluster: OnRay, stop: StopRequest) -> None:
        self.cluster, self.stop, self.options = cluster, stop, job.tune
        self.searcher, self.scheduler = (objects.get(key, getattr(job.tune, key)) for key in ("searcher", "scheduler"))
        self.space = spaces.anchored(spaces.read_space(job.tune.space or {}), job.task)
        self.space = spaces.as_grid(self.space) if self.searcher == "grid" else self.space
        spaces.check_space(job, self.space)
        chosen_scheduler(self.scheduler, 1)
        check_searcher(self.searcher, self.space)
        # A Ray Dataset runs once, here.
        held = {
            split: rows.materialize() for split in SPLITS if hasattr(rows := getattr(job.data, split), "materialize")
        }
        self.inputs = planning.open_inputs(job.updated(data=held), "sweep", spaces.described(self.space))
        settled = self.inputs.job
        self.ledger, self.overwrite = Ledger(Place.of(str(settled.output_dir))), job.overwrite
        cache = settled.data.cache_dir or str(self.ledger.run.cache)
        self.given = job
        # With its commit, so that every trial reads the same rows.
        on_hub = {split: paths for split in SPLITS if HUB in str(paths := getattr(settled.data, split))}
        self.job = job.updated(
            overwrite=False,
            output_dir=settled.output_dir,
            data={**held, **on_hub, "cache_dir": cache},
            tune={"space": spaces.locations_in(self.space)},
        )
        self.stated = stated_keys(self.job)
        self.is_of_first_format = not self.overwrite and planning.is_first_format_sweep(self.ledger.place)
        if self.is_of_first_format:
            self.job = _as_first_format_trained(self.job)

    def _inputs(self, settings: spaces.Settings) -> planning.Inputs:
        return planning.open_inputs(spaces.with_settings(self.job, settings))

    def _plan(self, settings: spaces.Settings) -> Plan:
        inputs = self._inputs(settings)
        shared = planning.shared_places(inputs, self.ledger.run)
        self.cluster.start(shared)
        # Even on a cluster: there may be dozens of preparations, and Ray Data adds seconds to each.
        prepared = planning.prepared_once(inputs, map_in_threads if inputs.are_small() else self.cluster.mapper(shared))
        return planning.make_plan(inputs, prepared, self.ledger.run, None)

    def _prepare_ahead(self, total: int) -> dict[str, Plan]:
        """The plans of the first sound trials, by a digest of their settings. With none, the space is at fault."""
        is_drawn, plans, errors = self.searcher in ("random", "grid"), dict[str, Plan](), list[InputError]()
        varies_data = any(not key.startswith("train.") for key in self.space)
        for settings in islice(spaces.draws(self.space, self.job.seed), min(total, _PREPARED_AHEAD)):
            try:
                plans[fingerprint(settings)[:8]] = self._plan(settings)
            except InputError as error:
                errors.append(error)
            if plans and not (is_drawn and varies_data):
                break
        if not plans:
            raise errors[0]
        return plans

    def run(self) -> SweepResult:
        ledger, options = self.ledger, self.options
        if options.space is None:
            settled = self._plan({}).job
            self.space = spaces.default_space(self.given, settled)
            if settled.model.name in ZOO and not self.is_of_first_format:
                for key in ineffective_settings(str(settled.model.name), settled.model.config):
                    self.space.pop(f"model.config.{key}", None)
            self.space = spaces.as_grid(self.space) if self.searcher == "grid" else self.space
        grid = spaces.grid_size(self.space)
        if options.trials or grid > 1:
            total = grid * (options.trials or 1)
        else:
            total = sys.maxsize if options.minutes else DEFAULT_TRIALS
        plans = self._prepare_ahead(total)
        plan = next(iter(plans.values()))
        if options.space is not None and (self.overwrite or not ledger.file.exists()):
            refuse_idle_search(self.job, self.space, self.inputs, plan)
        spaces.refuse_incomparable(self.space, plan.job)
        metric = str(plan.job.train.metric)
        is_registered = metric in plan.job.train.metrics
        sign = METRICS[metric].sign if is_registered else plan.prepared.task().objective.metric_signs[metric]
        lengths = {f"train.{key}": getattr(self.job.train, key) for key in ("epochs", "max_steps")}
        lengths["train.eval_every"] = self.job.train.eval_every or "epoch"
        search = {
            "job": self.stated | lengths,
            "the space": [spaces.described(self.space)],
            "the data": {key: fingerprint(one.identity) for key, one in plans.items()},
        }
        mode = "max" if sign > 0 else "min"
        searcher = configured_searcher(self.searcher, self.space, self.job.seed, metric, mode)
        self.job, concurrent = plan_trial_resources(self.job, total, self.cluster.is_embedded)
        ledger.open(spaces.plain(search), metric, sign, self.overwrite, self._refuse_other_rows)
        self.cluster.log.keep_at(ledger.run.ray_log)
        show_data(plan, None)

        is_late = ledger.is_late(options.minutes)
        if any(trial.status == "running" for trial in ledger.trials) or (len(ledger.trials) < total and not is_late):
            amount = f"{options.minutes:g} minutes of trials" if total == sys.maxsize else counted(total, "trial")
            say(f"Searching for the {'highest' if sign > 0 else 'lowest'} {metric}: {amount}, {concurrent} at a time.")
            every = plan.job.train.eval_every
            evaluations = plan.total_steps / (every if isinstance(every, int) else plan.order.steps_per_epoch)
            scheduler = configured_scheduler(chosen_scheduler(self.scheduler, evaluations), metric, mode)
            self._search(Proposer(ledger, self.job, self.space, total, searcher), scheduler, concurrent)
        return self._publish_winner()

    def _refuse_other_rows(self, trial: Trial) -> None:
        """By the trial's own preprocessing, since this release may encode the same rows otherwise."""
        folder = self.ledger.folder_of(trial)
        job = spaces.with_settings(self.job, trial.settings).updated(output_dir=str(folder))
        planning.plan_run(planning.open_inputs(job), folder, InProcess(job.cluster))

    def _search(self, proposer: Proposer, scheduler: Any, concurrent: int) -> None:
        switch = mailbox_here()
        watch = Watch(proposer, self.stop, self.options.minutes, switch)
        scratch = self.ledger.place / partial_name("tune")
        trainable = ray_tune.with_parameters(TrialRun, job=self.job, code=own_code.bundle(self.job), switch=switch)
        settings = ray_tune.TuneConfig(
            search_alg=proposer,
            scheduler=scheduler,
            num_samples=-1,
            max_concurrent_trials=concurrent,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run = ray_tune.RunConfig(
            **storage_in(scratch),
            callbacks=[watch],
            stop=SweepStopper(watch),
            verbose=0,
            failure_config=ray_tune.FailureConfig(max_failures=min(self.job.cluster.max_restarts, 2)),
            checkpoint_config=ray_tune.CheckpointConfig(checkpoint_at_end=False),
        )
        environment = _QUIET_TUNE | {"TUNE_MAX_PENDING_TRIALS_PG": str(concurrent)}
        self.stop.can_wait = True
        try:
            with (
                self.cluster.log.capturing(),
                patch.dict(os.environ, environment),
                watch.live if console.is_terminal else nullcontext(),
            ):
                ray_tune.Tuner(trainable, tune_config=settings, run_config=run).fit()
        finally:
            self.stop.can_wait = False
            ray.kill(switch)
            self.cluster.log.flush()
            with suppress(OSError):
                scratch.remove()
        if self.stop.signal_number is not None:
            self.ledger.write_table()
            command = "The same command, without overwrite=true," if self.overwrite else "The same command"
            say(f"{command} continues the sweep.")
            raise Interrupted(self.stop.signal_number)
        for trial in self.ledger.trials:
            trial.status = "stopped" if trial.status == "running" else trial.status

    def _publish_winner(self) -> SweepResult:
        ledger = self.ledger
        ledger.clean_up(ledger.trials)
        ledger.save()
        ledger.write_table()
        console.print(table_of(ledger))
        for winner in ledger.ranked():
            try:
                report = self._complete(winner)
            except TrainingError as error:
                if isinstance(error, RecoverableError):
                    raise
                winner.status, winner.error = "failed", str(error)
                say(f"Trial {winner.number} failed: {error}")
                ledger.save()
                ledger.clean_up([winner])
                ledger.write_table()
                continue
            winner.finish(report)
            ledger.save()
            ledger.publish(winner, report)
            if self.job.train.report:
                plan = replace(self._plan(winner.settings), folder=ledger.run)
                write_report(plan, self._inputs(winner.settings), ledger.run, ledger.rows())
            say(f"Trial {winner.number} won. {ledger.run.job} trains it again.")
            show_summary(report, ledger.run)
            return SweepResult(**asdict(ledger.run.to_result(report)), settings=winner.settings, trials=ledger.rows())
        first = next((trial for trial in ledger.trials if trial.error), None)
        if first is None:
            raise InputError(f"The validation rows leave {ledger.metric} undefined. Choose another tune.metric.")
        raise (InputError if first.is_bad_input else TrainingError)(f"Every trial failed. The first: {first.error}")

    def _complete(self, winner: Trial) -> dict[str, Any]:
        """Its run is continued: to its end if time ran out, to be refitted, and to score the test rows."""
        folder = self.ledger.folder_of(winner)
        job = spaces.with_settings(self.job, winner.settings).updated(output_dir=str(folder))
        report = folder.finished_result()
        record = folder.read_record()
        is_refitted = not (record and record.job.get("train.refit")) or "refit" in (report or {})
        is_whole = folder.has_model() and not damaged_file(folder.model)
        if report and is_refitted and is_whole and (self.inputs.job.data.test is None or "test" in report):
            return report
        is_here = is_small(job) and job.cluster.device == "cpu"
        on_ray = job.updated(cluster={"workers": job.cluster.workers or 1}).cluster
        with (
            closing(InProcess(job.cluster) if is_here else OnRay(on_ray)) as backend,
            folder.claimed(),
            patch.object(console, "quiet", console.quiet or bool(report)),
        ):
            ended = run_in(folder, planning.open_inputs(job), backend, self.stop, Display(self.stop), in_sweep=True)
        ended |= {"resumed_from_step": report["resumed_from_step"]} if report else {}
        folder.write_result(ended)
        return ended


def _as_first_format_trained(job: Job) -> Job:
    """Later trials of such a sweep must be scored as its first ones were: on seeded rows, and uncalibrated."""
    split = {"split_by": False} if job.data.holds_out and not job.data.split_by else {}
    job = with_stored_optimizer(with_first_default_model(with_stored_split(job, {})), {})
    return job.updated(data=split, train=job.train.unset_among({"refit": False, "calibrate": False}))
