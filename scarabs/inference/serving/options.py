"""What the command line says of a server, beside its model."""

from dataclasses import dataclass

from scarabs.inference.serving.access import ApiKey

KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    replicas: int = 1
    timeout: float = 60
    candidates: int | None = None  # of a retrieval model, for its ranker to order
    max_length: int | None = None  # of a prompt with its answer, in tokens
    key: ApiKey | None = None
    model_name: str = "model"  # as the user wrote it, but for any secrets
    ranker_name: str = "ranker"  # likewise

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
