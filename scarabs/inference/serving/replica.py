"""One replica on Ray Serve."""

from starlette.requests import Request
from starlette.responses import Response

from scarabs.cluster.own_code import install
from scarabs.cluster.workarounds import keep_replica_on_loopback
from scarabs.core.errors import InputError, TrainingError
from scarabs.core.machine import threads_for
from scarabs.inference.serving.options import ServerOptions
from scarabs.inference.serving.parsing import Refusal
from scarabs.inference.serving.routes import json_response, loaded_routes
from scarabs.inference.snapshot import Snapshot


class Replica:
    def __init__(
        self, snapshot: Snapshot, ranker: Snapshot | None, options: ServerOptions, code: bytes, cpus: float, device: str
    ) -> None:
        import torch

        keep_replica_on_loopback()
        install(code)
        torch.set_num_threads(threads_for(cpus))
        self.problem: Exception | None = None
        try:
            self.routes = loaded_routes(snapshot, ranker, options, device)
        except (InputError, TrainingError) as error:  # for the command to report, without Serve's retries and traceback
            self.problem = error.with_traceback(None)

    async def loading_problem(self) -> Exception | None:
        return self.problem

    async def __call__(self, request: Request) -> Response:
        if self.problem:
            return json_response(*Refusal(503, "The model could not be loaded.").answer)
        return await self.routes.respond(request)
