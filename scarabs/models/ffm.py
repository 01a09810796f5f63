"""Field-aware factorisation machine (Juan et al. 2016): a value has a vector for each other field."""

from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, pair_numbers, pick


class FFMSettings(Embedded):
    embedding_size: Count = key(4, "The width of a field's vector for each other field")


ENTRY = Entry(
    "FFM", "Juan et al. 2016, Field-aware Factorization Machines", FFMSettings, check=two_fields, pace=SHALLOW
)


class FFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, width=(len(config.fields or ()) - 1) * config.embedding_size, first_order=True)
        self.total, self.intercept = Total(config.embedding_size, self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        (i, j), others = pair_numbers(embeddings), self.fields - 1
        # A field keeps no vector for itself, so its vector for a later field j stands at j - 1.
        aware = embeddings.view(len(vectors), self.fields * others, -1)
        products = pick(aware, i * others + j - 1) * pick(aware, j * others + i)  # equation 4
        return self.intercept(first_order + self.total(products.sum(1)))
