"""`scarabs serve`: starting one replica in this process, or any number on Ray Serve."""

import math
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from scarabs.cluster.backends import Shared
from scarabs.cluster.on_ray import OnRay, has_ray_address
from scarabs.core.console import say, warn
from scarabs.core.errors import InputError, TrainingError, counted, optional, quoted
from scarabs.core.machine import importing, machine_cores, threads_for
from scarabs.inference.by_id.recommender import can_recommend, check_chain
from scarabs.inference.opening import ModelRequest
from scarabs.inference.serving.access import is_loopback
from scarabs.inference.serving.options import KEEP_ALIVE_SECONDS, ServerOptions
from scarabs.pretrained.causal.encoder import prompter_of
from scarabs.training.tasks.task import Task

_NAME = "scarabs"
_Ranker = tuple[ModelRequest, Task] | None
# Requests wait inside a replica, where their time runs and /health can pass them, and not in Serve's queue before it.
_MOST_OPEN_REQUESTS = 4096
_MOST_SECONDS_TO_FINISH = 50  # Serve gives up on deleting an application after a minute


def serve_until_stopped(opening: ModelRequest, options: ServerOptions, ranker: ModelRequest | None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving(opening, options, ranker):
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            say("Finishing the open requests.")


def _check(opening: ModelRequest, options: ServerOptions) -> Task:
    """Refuses what it can before the model is loaded."""
    left = dict(opening.options)
    task = opening.bare_task().with_options(left)
    if odd := [*opening.paths, *left]:
        raise InputError(f"A server for {task.name} has no setting {quoted(odd[0])}. Remove it.")
    if options.max_length and not prompter_of(task):
        raise InputError(f"--max-length is for a model that writes text, and this one is for {task.name}. Remove it.")
    optional("fastapi")
    _listener(options).close()
    return task


def _listener(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.address}: {error.strerror}. Choose another --port or --host."
        ) from None


def _check_ranker(task: Task, ranker: ModelRequest | None, candidates: int | None) -> Task | None:
    if not ranker:
        if candidates:
            raise InputError("--candidates says how many items a ranker gets. Add --ranker, or set top_k.")
        return None
    check_chain(task, ranking := ranker.task())
    return ranking


def gpu_share(gpus: float, replicas: int) -> float:
    """Of one GPU, for each replica. A replica cannot span two, so three on two GPUs get a half each."""
    on_each = math.ceil(replicas / gpus) if gpus else 1
    return (10_000 // on_each) / 10_000  # Ray counts in these steps


@contextmanager
def serving(opening: ModelRequest, options: ServerOptions, ranker: ModelRequest | None = None) -> Iterator[None]:
    """A `ranker` orders the candidates of a retrieval model."""
    task = _check(opening, options)
    ranking = _check_ranker(task, ranker, options.candidates)
    start = _on_ray_serve if has_ray_address() or options.replicas != 1 else _in_this_process
    with start(opening, task, (ranker, ranking) if ranker and ranking else None, options):
        if not (options.key or is_loopback(options.host)):
            warn("The server has no API key. Anyone who can reach this address can use the model.")
        served = f"{options.model_name} and {options.ranker_name}" if ranker else options.model_name
        route = "recommend" if can_recommend(task) else "v1" if prompter_of(task) else "predict"
        say(f"Serving {served} at http://{options.address}/{route}, with {counted(options.replicas, 'replica')}.")
        yield


def _check_cores(cpus: float) -> None:
    if cpus > machine_cores():
        raise InputError(f"This machine has {machine_cores()} cores. Lower --replicas or cluster.cpus_per_worker.")


@contextmanager
def _in_this_process(opening: ModelRequest, task: Task, ranker: _Ranker, options: ServerOptions) -> Iterator[None]:
    _check_cores(cpus := opening.cluster.cpus_per_worker or machine_cores())
    with importing():
        import torch

        from scarabs.inference.serving.in_process import answering
        from scarabs.inference.serving.routes import loaded_routes
        from scarabs.inference.snapshot import snapshot_of

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads_for(cpus))
        snapshot = stack.enter_context(snapshot_of(opening, task, for_ray=False))
        second = stack.enter_context(snapshot_of(*ranker, for_ray=False)) if ranker else None
        routes = loaded_routes(snapshot, second, options, opening.cluster.device)
        with _listener(options) as listener, answering(routes, listener):
            yield


@contextmanager
def _on_ray_serve(opening: ModelRequest, task: Task, ranker: _Ranker, options: ServerOptions) -> Iterator[None]:
    """On an embedded Ray, or on the cluster at RAY_ADDRESS."""
    import ray
    from ray import serve

    from scarabs.cluster.own_code import bundle_for_model
    from scarabs.cluster.workarounds import hiding_arguments
    from scarabs.inference.serving.replica import Replica
    from scarabs.inference.snapshot import snapshot_of

    replicas = options.replicas
    with closing(OnRay.without_training(opening.cluster)) as cluster, ExitStack() as stack:
        with hiding_arguments("scarabs serve"):
            cluster.start(Shared({}))
        # Serve has one address for a whole cluster, so joining it could publish the model somewhere unasked.
        if serve.status().proxies:
            raise InputError("Ray Serve is already running on this cluster. Stop it, or unset RAY_ADDRESS.")
        cpus = opening.cluster.cpus_per_worker or (machine_cores() / replicas if cluster.is_embedded else 1)
        gpus = gpu_share(ray.cluster_resources().get("GPU", 0), replicas) if cluster.workers.use_gpu else 0
        resources = {"num_cpus": int(cpus) or int(cpus * 100) / 100, "num_gpus": gpus}
        if cluster.is_embedded:
            _check_cores(resources["num_cpus"] * replicas)
        snapshot, device = stack.enter_context(snapshot_of(opening, task)), opening.cluster.device if gpus else "cpu"
        second = stack.enter_context(snapshot_of(*ranker)) if ranker else None
        code = bundle_for_model([*task.model_source.needs_code, *(ranker[1].model_source.needs_code if ranker else ())])
        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options=resources,
            max_ongoing_requests=_MOST_OPEN_REQUESTS,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=min(options.timeout, _MOST_SECONDS_TO_FINISH),
        )
        try:
            http = {"host": options.host, "port": options.port, "keep_alive_timeout_s": KEEP_ALIVE_SECONDS}
            serve.start("HeadOnly", http, logging_config=quiet)
            model = deployment.bind(snapshot, second, options, code, cpus, device)
            try:
                handle = serve.run(model, name=_NAME, logging_config=quiet)
            except RuntimeError as error:
                raise TrainingError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from None
            if problem := handle.loading_problem.remote().result():
                raise problem
            yield
            serve.delete(_NAME)  # which waits for the open requests. `shutdown` would cut them off
        finally:
            serve.shutdown()
