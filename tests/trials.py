"""A sweep whose trials run in this process, since an actor of Ray Tune takes seconds to import torch."""

from itertools import count
from types import SimpleNamespace

from ray import cloudpickle

from scarabs.cluster import own_code
from scarabs.commands.sweep.trainable import TrialRun
from scarabs.commands.sweep.watching import Watch


class HereTrial(TrialRun):
    def __init__(self, *arguments):
        self.setup(*arguments)


def search_here(sweep, proposer, switch):
    """What Tune does for one trial at a time and no scheduler. The job is pickled, as on its way to an actor."""
    watch = Watch(proposer, sweep.stop, sweep.options.minutes, switch)
    for name in map(str, count()):
        config = proposer.suggest(name)
        if config == proposer.FINISHED:
            return
        if config is None:
            continue
        job = cloudpickle.loads(cloudpickle.dumps(sweep.job))
        run, trial = (
            HereTrial(config, job, own_code.bundle(job), switch),
            SimpleNamespace(trial_id=name, last_result={}),
        )
        while not trial.last_result.get("done"):
            trial.last_result = run.step() | {"training_iteration": len(run.lines)}
            proposer.on_trial_result(name, trial.last_result)
            watch.on_trial_result(0, [], trial, trial.last_result)
        run.cleanup()
        proposer.on_trial_complete(name, trial.last_result)
        watch.on_trial_complete(0, [], trial)
        watch.on_step_end(0, [])
