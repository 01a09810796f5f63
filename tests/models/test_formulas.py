"""Each model against its paper, written for one row with plain loops."""

import math
from itertools import combinations, product

import pytest
import torch
from torch import cat, outer, sigmoid, stack

from tests.toy import BINARY, IDS, ROW_MODELS, VALUES, build, field_vectors

D, FIELDS = 4, range(5)
PAIRS = list(combinations(FIELDS, 2))
FORMULAS = {}


def formula(name, *configs):
    def register(function):
        FORMULAS[name] = function, configs or [{}]
        return function

    return register


def dense(layer, x):
    return layer.weight @ x + (0 if layer.bias is None else layer.bias)


def relu(x):
    return x.clamp(min=0)


def mlp(network, x, activation=relu):
    for name, layer in network.named_children():
        x = activation(dense(layer, x)) if name.startswith("linear") else x
    return x


def tower(network, x):
    return dense(network.out, mlp(network.hidden, x))


def layer_norm(x, weight=1, bias=0):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * weight + bias


def batch_norm(norm, x):
    """Fresh statistics are 0 and 1."""
    scaled = x / math.sqrt(1 + norm.eps)
    return scaled if norm.weight is None else scaled * norm.weight + norm.bias


def softmax(scores):
    powers = stack([score.exp() for score in scores])
    return powers / powers.sum(0)


def parts(vectors):
    """The embeddings, and the sum of the first-order weights."""
    return [vector[:-1] for vector in vectors], sum(vector[-1] for vector in vectors)


def products_of(e, order):
    return sum(math.prod(chosen) for chosen in combinations(e, order))


@formula("lr")
def lr(m, v, row):
    return m.intercept.bias + sum(v)


@formula("fm")
def fm(m, v, row):
    e, linear = parts(v)
    return m.intercept.bias + linear + sum(e[i] @ e[j] for i, j in PAIRS)


@formula("ffm")
def ffm(m, v, row):
    e, linear = parts(v)
    aware = [dict(zip([j for j in FIELDS if j != i], e[i].split(D), strict=True)) for i in FIELDS]
    return m.intercept.bias + linear + sum(aware[i][j] @ aware[j][i] for i, j in PAIRS)


@formula("fwfm", *({"first_order": kind} for kind in ("field", "feature", "weight")))
def fwfm(m, v, row):
    if m.config.first_order == "field":
        linear = sum(weights @ v[i] for i, weights in enumerate(m.field_vectors.weight[0].split(D)))
    else:
        linear = sum(x[:D] @ x[D:] if m.config.first_order == "feature" else x[D] for x in v)
    return m.pairs.bias + linear + sum(m.pairs.weight[0, p] * v[i][:D] @ v[j][:D] for p, (i, j) in enumerate(PAIRS))


@formula("fmfm", {}, {"pair_weights": "vector"})
def fmfm(m, v, row):
    e, linear = parts(v)
    matrices = [weight if weight.ndim == 2 else weight.diag() for weight in m.pairs.weight]
    return m.intercept.bias + linear + sum(e[i] @ matrices[p] @ e[j] for p, (i, j) in enumerate(PAIRS))


@formula("hofm", {"order": 4}, {"order": 4, "shared": True})
def hofm(m, v, row):
    e, linear = parts(v)
    own = {k: e if m.config.shared else [x.split(D)[k - 2] for x in e] for k in (2, 3, 4)}
    return m.intercept.bias + linear + sum(products_of(own[k], k).sum() for k in own)


@formula("afm")
def afm(m, v, row):
    e, linear = parts(v)
    shares = softmax(dense(m.attention_score, mlp(m.attention, e[i] * e[j])) for i, j in PAIRS)
    return linear + dense(m.logit, sum(shares[p] * e[i] * e[j] for p, (i, j) in enumerate(PAIRS)))


@formula(
    "sam",
    *({"variant": variant} for variant in ("2a", "2e")),
    {"variant": "3a", "layers": 2, "aggregation": "weighted"},
    {"variant": "3e", "residual": False},
    *({"variant": "3e", "aggregation": how} for how in ("mean", "sum")),
)
def sam(m, e, row):
    for layer in m.layers:
        utility = {
            (i, j): e[i] * e[j] if layer.utilities is None else layer.utilities[i, j] for i in FIELDS for j in FIELDS
        }
        if layer.key is None:
            return dense(m.logit, cat([(e[i] @ e[j]) * utility[i, j] for i, j in utility]))
        kept = [dense(layer.residual, x) if m.config.residual else 0 for x in e]
        e = [kept[i] + sum((e[i] @ dense(layer.key, e[j])) * utility[i, j] for j in FIELDS) for i in FIELDS]
    if m.config.aggregation == "weighted":
        return dense(m.logit, sum(m.field_weights.weight[0, i] * e[i] for i in FIELDS))
    return dense(m.logit, {"concatenation": cat(e), "sum": sum(e), "mean": sum(e) / 5}[m.config.aggregation])


@formula("nfm")
def nfm(m, v, row):
    e, linear = parts(v)
    return linear + dense(m.logit, mlp(m.deep, products_of(e, 2)))


@formula("dnn")
def dnn(m, e, row):
    return dense(m.logit, mlp(m.deep, cat(e)))


@formula("wide_deep", {"crosses": []})
def wide_deep(m, v, row):
    e, linear = parts(v)
    return linear + dnn(m, e, row)


@formula("deepfm", {}, {"input_norm": True})
def deepfm(m, v, row):
    e, linear = parts(v)
    x = layer_norm(cat([*e]), m.input_norm.weight, m.input_norm.bias) if m.config.input_norm else cat([*e])
    return linear + products_of(e, 2).sum() + dense(m.logit, mlp(m.deep, x))


@formula("pnn", *({"product": kind} for kind in ("inner", "outer", "both")))
def pnn(m, e, row):
    inner = [stack([e[i] @ e[j] for i, j in PAIRS])] * (m.config.product != "outer")
    superposed = [sum(outer(a, b) for a, b in product(e, e)).flatten()] * (m.config.product != "inner")
    return dense(m.logit, mlp(m.deep, cat([*e, *inner, *superposed])))


@formula("xdeepfm", {"cin_units": [3, 2]})
def xdeepfm(m, v, row):
    (e, linear), pooled = parts(v), []
    maps = e
    for layer in m.cin.layers:
        filters = layer.weight.view(-1, 5, len(maps))
        maps = [sum(w[i, j] * e[i] * x for i in FIELDS for j, x in enumerate(maps)) for w in filters]
        pooled += [x.sum() for x in maps]
    return linear + dense(m.logit, cat([stack(pooled), mlp(m.deep, cat(e))]))


def vector_cross(layer, first, x):
    return outer(first, x) @ layer.weight[0] + layer.bias + x


@formula("dcn")
def dcn(m, e, row):
    x = first = cat(e)
    for layer in m.cross:
        x = vector_cross(layer, first, x)
    return dense(m.logit, cat([x, mlp(m.deep, first)]))


@formula(
    "dcnv2",
    *({"structure": kind} for kind in ("parallel", "stacked", "stacked_parallel", "cross_only")),
    {"low_rank": 2, "experts": 3},
)
def dcnv2(m, e, row):
    x = first = cat(e)
    for layer in m.cross.layers:
        if m.config.low_rank:
            experts = zip(softmax(dense(layer.gate, x)), layer.up, layer.within, layer.down, layer.bias, strict=True)
            x = x + sum(gate * first * (u @ (c @ (v.T @ x).tanh()).tanh() + b) for gate, u, c, v, b in experts)
        else:
            x = first * dense(layer, x) + x
    if m.config.structure in ("stacked", "cross_only"):
        return dense(m.logit, mlp(m.deep, x) if m.config.structure == "stacked" else x)
    return dense(m.logit, cat([x if m.config.structure == "parallel" else mlp(m.stacked, x), mlp(m.deep, first)]))


@formula(
    "edcn",
    *({"bridge": kind, "batch_norm": False, "tau": 2} for kind in ("product", "sum", "concatenation", "attention")),
)
def edcn(m, e, row):
    first = joined = cat(e)
    for gate, cross, deep, bridge in zip(m.gates, m.cross, m.deep, m.bridges, strict=True):
        x, h = (cat([s * part for s, part in zip(softmax(g / 2), joined.split(D), strict=True)]) for g in gate.gates)
        x, h = vector_cross(cross, first, x), mlp(deep, h)
        if bridge.kind == "attention":
            sides = (bridge.cross_attention, x), (bridge.deep_attention, h)
            joined = sum(softmax(dense(network[1], mlp(network[0], y))) * y for network, y in sides)
        else:
            joined = mlp(bridge.dense, cat([x, h])) if bridge.kind == "concatenation" else x + h
            joined = x * h if bridge.kind == "product" else joined
    return dense(m.logit, cat([x, h, joined]))


@formula("afn", {"log_neurons": 3, "afn_units": [5]})
def afn(m, v, row):
    layer = m.logarithmic
    logs = stack([batch_norm(layer.log_norm, stack([x[d].abs().clamp(min=1e-5).log() for x in v])) for d in range(D)])
    neurons = stack([batch_norm(layer.exp_norm, dense(layer.powers, column).exp()) for column in logs])
    own = dense(m.logit, mlp(m.hidden, neurons.T.flatten()))
    return m.ensemble.weight[0] * own + m.ensemble.weight[1] * dense(m.deep_logit, mlp(m.deep, cat([x[D:] for x in v])))


@formula("aoanet")
def aoanet(m, e, row):
    subspaces = e
    for layer in m.layers:
        subspaces = [
            sum(
                layer.alpha[s, f, o] * outer(e[f], b) * layer.weight[o] for s, b in enumerate(subspaces) for f in FIELDS
            )
            @ layer.h[o]
            for o in range(4)
        ]
    return dense(m.logit, cat([mlp(m.deep, cat(e)), *subspaces]))


def attend(attention, items, weights):
    """`weights(q, k, i, head)` gives item i's weight of each item, within one head."""
    heads = [
        [[dense(side, x).chunk(2)[head] for x in items] for side in (attention.query, attention.key, attention.value)]
        for head in range(2)
    ]
    return [
        cat(
            [sum(w * x for w, x in zip(weights(q, k, i, head), v, strict=True)) for head, (q, k, v) in enumerate(heads)]
        )
        for i in range(len(items))
    ]


def scaled_softmax(q, k, i, head):
    return softmax(q[i] @ key / math.sqrt(len(key)) for key in k)


@formula("autoint", {"attention_size": 6, "scale": True, "layer_norm": True})
def autoint(m, e, row):
    x = e
    for layer in m.layers:
        attended = zip(attend(layer.attention, x, scaled_softmax), x, strict=True)
        x = [
            relu(layer_norm(a + dense(layer.residual, own), layer.norm.weight, layer.norm.bias)) for a, own in attended
        ]
    return dense(m.logit, cat([*x, mlp(m.deep, cat(e))]))


@formula("destine", {"attention_size": 6, "attention_layers": 1, "hidden_units": []})
def destine(m, e, row):
    (layer,) = m.layers

    def weights(q, k, i, head):
        general = sum(dense(layer.attention.unary_query, x).chunk(2)[head] for x in e) / 5
        return softmax((q[i] - sum(q) / 5) @ (key - sum(k) / 5) for key in k) + softmax(general @ key for key in k)

    attended = zip(attend(layer.attention, e, weights), e, strict=True)
    return dense(m.logit, cat([relu(a + dense(layer.residual, own)) for a, own in attended]))


@formula("deepim", {"order": 5})
def deepim(m, e, row):
    return dense(m.machine, cat([products_of(e, order) for order in range(1, 6)])) + dnn(m, e, row)


@formula("fibinet", *({"bilinear": kind} for kind in ("all", "each", "pair")))
def fibinet(m, v, row):
    e, linear = parts(v)
    scales = relu(dense(m.senet.expand, relu(dense(m.senet.reduce, stack([x.mean() for x in e])))))
    products = [
        x[i] @ layer.weight[{"all": 0, "each": i, "pair": p}[m.config.bilinear]] * x[j]
        for layer, x in ((m.plain, e), (m.reweighted, [scales[i] * e[i] for i in FIELDS]))
        for p, (i, j) in enumerate(PAIRS)
    ]
    return linear + dense(m.logit, mlp(m.deep, cat(products)))


@formula("finalmlp", {"first_context": ["count", "item"], "gate_units": [6]})
def finalmlp(m, e, row):
    a = mlp(m.first, 2 * sigmoid(tower(m.gates[0].network, cat([e[2], e[0]]))) * cat(e))
    b = mlp(m.second, 2 * sigmoid(tower(m.gates[1].network, m.gates[1].learnt[0])) * cat(e))
    bilinear = sum(x @ w[..., 0] @ y for x, w, y in zip(a.chunk(2), m.fusion.weight, b.chunk(2), strict=True))
    return dense(m.fusion.first, a) + dense(m.fusion.second, b) + bilinear


@formula("finalnet", {}, {"residual": "sum"})
def finalnet(m, e, row):
    def block(layers, x):
        for at in range(0, len(layers) - 1, 4):
            a, b = dense(layers[at].linear, x).chunk(2)
            x = relu(batch_norm(layers[at + 1], a + a * b if m.config.residual == "sum" else cat([a, a * b])))
        return dense(layers[-1], x)

    gate = m.field_gate
    gated = [e[i] * (gate.bias[i] + sum(gate.weight[i, j] * e[j] for j in FIELDS)) for i in FIELDS]
    return (block(m.first, cat([*e, *gated])) + block(m.second, cat(e))) / 2


@formula("masknet", {"block_size": 4}, {"structure": "serial"})
def masknet(m, e, row):
    def masked(block, x):
        return relu(layer_norm(dense(block.linear, tower(block.mask, cat(e)) * x), block.norm.weight, block.norm.bias))

    x = cat([layer_norm(e[i], m.norm.weight[i], m.norm.bias[i]) for i in FIELDS])
    if m.config.structure == "parallel":
        return dense(m.logit, mlp(m.deep, cat([masked(block, x) for block in m.blocks])))
    return dense(m.logit, masked(m.blocks[1], masked(m.blocks[0], x)))


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


@formula("dssm")
def dssm(m, e, row):
    return cosine(tower(m.user, cat([e[1], e[3]])), tower(m.item, cat([e[0], e[2], e[4]]))) / 0.1 + m.intercept.bias


@formula("dlrm")
def dlrm(m, e, row):
    bottom = mlp(m.bottom, VALUES[row].double())
    return dense(m.logit, mlp(m.top, cat([bottom, stack([a @ b for a, b in combinations([bottom, *e], 2)])])))


@formula("tabm", {}, {"members": 1, "hidden_units": []})
def tabm(m, e, row):
    values, members, outputs = VALUES[row].double(), m.config.members, []
    linear = m.intercept + 0.3 * (m.slopes @ values + e[0][-1] + e[1][-1] + e[3][-1])
    gates = (3 * (10 / 3 * m.gate_logits).tanh()).exp()
    for k in range(members):
        own = [x[k * D : (k + 1) * D] for x in e]
        frequencies, phases = m.periodic.frequencies.view(members, -1)[k], m.periodic.phases.view(members, -1)[k]
        damping = torch.tensor([min(0.5 / (0.1 * 60 ** ((wave + 0.5) / 16)), 1) for wave in range(16)])
        waves = damping * (2 * math.pi * frequencies * values[2] + phases).cos()
        own[4] = 0.12 * own[4] + m.periodic.weight[k, 0] @ waves
        x = cat([*(gate * x for gate, x in zip(gates, own, strict=True)), values * gates[[2, 4, 4]]])
        for layer in m.hidden:
            x = relu(x @ layer.weight[k] + layer.bias.view(members, -1)[k])
        outputs.append(x @ m.head.weight[k] + m.head.bias[k] + linear)
    return (sum(x.sigmoid() for x in outputs) / members).log() - (sum((-x).sigmoid() for x in outputs) / members).log()


@formula("gdcn", {}, {"structure": "stacked"})
def gdcn(m, e, row):
    x = first = cat(e)
    for layer in m.layers:
        x = first * dense(layer.cross, x) * sigmoid(layer.gate.weight @ x) + x
    return dense(m.logit, cat([x, mlp(m.deep, first)]) if m.config.structure == "parallel" else mlp(m.deep, x))


def fcn_networks(m, e):
    def crosses(layer, x):
        c = batch_norm(layer.norm, dense(layer.linear, x)) if m.config.batch_norm else dense(layer.linear, x)
        return cat([c, c * relu(layer_norm(c, layer.mask_norm.weight, layer.mask_norm.bias))])

    shallow = deep = first = cat([x[: D // 2] for x in e] + [x[D // 2 :] for x in e])
    for layer in m.linear:
        shallow = first * crosses(layer, shallow) + shallow
    for layer in m.exponential:
        deep = deep * crosses(layer, deep) + deep
    return dense(m.linear_logit, shallow), dense(m.exponential_logit, deep)


@formula("fcn", {}, {"batch_norm": False, "exponential_layers": 2})
def fcn(m, e, row):
    return sum(fcn_networks(m, e)) / 2


@formula("wukong")
def wukong(m, x, row):
    def mixes(compression, vectors):
        return [sum(w * vector for w, vector in zip(weights, vectors, strict=True)) for weights in compression.weight]

    for layer in m.layers:
        block, y = layer.factorization, layer.factorization.compression.weight.T
        products = (stack([stack([a @ b for b in x]) for a in x]) @ y).flatten()
        crossed = tower(block.network, layer_norm(products, block.norm.weight, block.norm.bias)).split(D)
        new = [*crossed, *mixes(layer.linear, x)]
        kept = x if len(x) == len(new) else mixes(layer.residual, x)
        x = [layer_norm(a + b, layer.norm.weight, layer.norm.bias) for a, b in zip(new, kept, strict=True)]
    return dense(m.logit, mlp(m.deep, cat(x)))


def history(m, row):
    return [m.embedding.table.weight[1 + index] for index in IDS[row, 1:4] if index >= 0]


def above_interest(m, e, interest):
    x = cat([e[0], *e[2:], interest])
    for linear, dice in (m.deep.linear0, m.deep.dice0), (m.deep.linear1, m.deep.dice1):
        x = dense(linear, x)
        chance = sigmoid(batch_norm(dice.norm, x))
        x = chance * x + (1 - chance) * dice.slope * x
    return dense(m.logit, x)


@formula("din")
def din(m, e, row):
    (reader,) = m.readers

    def activation(item):
        hidden = dense(reader.unit.linear0, cat([item, e[0], item * e[0]]))
        return dense(reader.weight, torch.where(hidden > 0, hidden, reader.unit.prelu0.slope * hidden))

    return above_interest(m, e, sum((activation(item) * item for item in history(m, row)), 0 * e[0]))


def gru_states(gru, items, shares):
    state, states = torch.zeros(D).double(), []
    for item, share in zip(items, shares, strict=True):
        (wu, wr, wh), (uu, ur, uh) = dense(gru.input, item).chunk(3), dense(gru.state, state).chunk(3)
        update = share * sigmoid(wu + uu)
        state = (1 - update) * state + update * (wh + sigmoid(wr + ur) * uh).tanh()
        states.append(state)
    return states


@formula("dien")
def dien(m, e, row):
    (reader,), items = m.readers, history(m, row)
    if not items:
        return above_interest(m, e, 0 * e[0])
    interests = gru_states(reader.extractor, items, [1] * len(items))
    shares = softmax(h @ reader.relevance.weight @ e[0] for h in interests)
    return above_interest(m, e, gru_states(reader.evolver, interests, shares)[-1])


@formula("bst")
def bst(m, e, row):
    def leaky(x):
        return torch.where(x > 0, x, 0.01 * x)

    (reader,), (block,) = m.readers, m.readers[0].blocks
    items = [item + reader.positions[back] for back, item in enumerate([e[0], *history(m, row)[::-1]])]
    encoded = []
    for x, attended in zip(items, attend(block.attention, items, scaled_softmax), strict=True):
        x = layer_norm(x + dense(block.mix, attended), block.first_norm.weight, block.first_norm.bias)
        x = x + dense(block.out, mlp(block.hidden, x, leaky))
        encoded.append(layer_norm(x, block.second_norm.weight, block.second_norm.bias))
    return dense(m.logit, mlp(m.deep, cat([e[0], *e[2:], *encoded, *[0 * e[0]] * (4 - len(items))]), leaky))


@formula("twin", {}, {"finalists": 1, "recent": 1}, {"finalists": 9, "recent": 9})
def twin(m, e, row):
    (reader,), items, zero = m.readers, history(m, row), 0 * e[0]
    crosses = [
        torch.tensor([math.log10(len(items) - at), float(IDS[row, 1 + at] == IDS[row, 0] != 0)]).double()
        for at in range(len(items))
    ]
    interests = []
    for query, bias in zip(reader.query, reader.cross_bias, strict=True):
        scores = [item @ query @ e[0] / math.sqrt(D) + bias @ own for item, own in zip(items, crosses, strict=True)]
        found = sorted(range(len(items)), key=scores.__getitem__)[-m.config.finalists :]
        shares = zip(softmax(scores[at] for at in found) if found else [], found, strict=True)
        interests.append(sum((share * (items[at] + crosses[at] @ reader.cross_vectors) for share, at in shares), zero))
    latest = items[-m.config.recent :]
    return dense(m.logit, mlp(m.deep, cat([e[0], *e[2:], *interests, sum(latest, zero) / max(len(latest), 1)])))


TWO = {"targets": [BINARY, BINARY]}


def towers(m, inputs):
    each = zip(m.towers.networks, m.towers.logits, inputs, strict=True)
    return cat([dense(logit, mlp(network, x)) for network, logit, x in each])


def gated(gate, x, outputs):
    return sum(share * output for share, output in zip(softmax(dense(gate.linear, x)), outputs, strict=True))


@formula("shared_bottom", TWO)
def shared_bottom(m, e, row):
    return towers(m, [mlp(m.bottom, cat(e))] * 2)


@formula("mmoe", TWO)
def mmoe(m, e, row):
    return towers(m, [gated(gate, cat(e), [mlp(expert, cat(e)) for expert in m.experts]) for gate in m.gates])


@formula("ple", TWO)
def ple(m, e, row):
    inputs = [cat(e)] * 3
    for level in m.levels:
        first, second, shared = ([mlp(expert, inputs[at]) for expert in level.experts[at]] for at in range(3))
        inputs = [
            gated(level.gates[0], inputs[0], first + shared),
            gated(level.gates[1], inputs[1], second + shared),
            level.shared_gate and gated(level.shared_gate, inputs[2], first + second + shared),
        ]
    return towers(m, inputs[:2])


@formula("pepnet", TWO | {"domain_features": ["count"], "prior_features": ["tags", "item"]})
def pepnet(m, e, row):
    personal = 2 * sigmoid(tower(m.embedding_gate, cat([e[2], cat(e).detach()]))) * cat(e)
    logits = []
    for label, logit in enumerate(m.logits):
        x = personal
        for layer in m.layers:
            gates = 2 * sigmoid(tower(layer.gate, cat([e[3], e[0], personal.detach()])))
            x = gates.chunk(2)[label] * mlp(layer.layers[label], x)
        logits.append(dense(logit, x))
    return cat(logits)


@formula("esmm")
def esmm(m, e, row):
    click, conversion = sigmoid(towers(m, [cat(e)] * 2))
    return stack([click, click * conversion]).logit()


@formula("two_tower")
def two_tower(m, e, row):
    return cosine(tower(m.towers["user"], cat(e[:3])), tower(m.towers["item"], cat(e[3:])))


@formula("recdcl", {"hidden_units": []})
@formula("bpr", {"hidden_units": []})
def bpr(m, e, row):
    return sum(e[:3]) @ sum(e[3:])


def test_every_model_has_a_formula():
    assert FORMULAS.keys() == set(ROW_MODELS)


@pytest.mark.parametrize(
    ("name", "config"), [(name, c) for name, (_, configs) in FORMULAS.items() for c in configs], ids=str
)
@torch.no_grad()
def test_a_model_follows_its_paper(name, config):
    model = build(name, **config).double()
    rows = [FORMULAS[name][0](model, field_vectors(model, IDS[row], VALUES[row]), row).reshape(-1) for row in range(3)]
    assert stack(rows).std(0).min() > 1e-3
    torch.testing.assert_close(model(IDS, VALUES.double()).logits, stack(rows).float(), rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_cross_has_a_weight_for_each_combination():
    model = build("wide_deep", crosses=[["item", "count"], ["item", "count", "vector"]])
    ids = IDS[:1].repeat(40, 1)
    ids[:, [0, 4, 8]] = torch.tensor(list(product(range(5), range(4), range(2))))
    weights = model.crosses(ids + model.embedding.offsets)
    assert len(weights.unique()) == 40
    ids[:, 1:4] = 2
    assert torch.equal(model.crosses(ids + model.embedding.offsets), weights)
    values = VALUES[:1].repeat(40, 1)
    torch.testing.assert_close(model(ids, values).logits, model.score(model.embedding(ids, values)) + weights)


def softplus(x):
    return (1 + x.exp()).log()


def test_dien_adds_a_loss_for_each_next_item():
    model, labels = build("dien", auxiliary_weight=0.5).double(), torch.ones(3)
    total, negatives = softplus(-model(IDS, VALUES.double()).logits).sum(), model.negatives(IDS, [1])
    for row in (0, 2):
        items = history(model, row)
        states = gru_states(model.readers[0].extractor, items, [1] * len(items))[:-1]
        terms = [softplus(-h @ items[t + 1]) + softplus(h @ negatives[row, t]) for t, h in enumerate(states)]
        total = total + 0.5 * sum(terms) / len(terms)
    assert model(IDS, VALUES.double(), labels).loss.item() == pytest.approx(total.item() / 3, rel=1e-5)


def test_the_blocks_of_finalnet_learn_from_their_mean():
    model, outputs = build("finalnet"), []
    for block in (model.first, model.second):
        block.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    result = model(IDS, VALUES, torch.ones(3))
    mean = sigmoid(result.logits)
    taught = sum(mean * softplus(-own) + (1 - mean) * softplus(own) for own in outputs)
    assert result.loss.item() == pytest.approx((softplus(-result.logits) + taught).mean().item(), rel=1e-5)


def test_each_network_of_fcn_has_a_loss_weighted_by_how_far_it_is_expected_to_be_behind():
    model, total = build("fcn", deviation=0.3).double(), 0
    for row, sign in enumerate([-1, 1, -1]):
        logits = fcn_networks(model, field_vectors(model, IDS[row], VALUES[row]))
        joint = sum(logits) / 2
        total += softplus(sign * (joint + 0.7))
        for own in logits:
            behind = sum(sigmoid(-s * joint) * (softplus(s * own) - softplus(s * joint)) for s in (-1, 1))
            total += behind * softplus(sign * (own + 0.7))
    loss = model(IDS, VALUES.double(), torch.tensor([1, 0, 1]), offset=torch.tensor(0.7)).loss
    assert loss.item() == pytest.approx(total.item() / 3, rel=1e-5)


def test_the_gates_of_pepnet_train_only_the_columns_that_steer_them():
    model = build("pepnet", **FORMULAS["pepnet"][1][0]).double()
    vectors = model.embedding(IDS, VALUES.double())
    expected = sum(pepnet(model, list(vectors[row]), row).sum() for row in range(3))
    torch.testing.assert_close(*(torch.autograd.grad(y, vectors) for y in (model.score(vectors).sum(), expected)))


def sides(model):
    vectors = [field_vectors(model, IDS[row], VALUES[row]) for row in range(3)]
    return [sum(e[:3]) for e in vectors], [sum(e[3:]) for e in vectors]


@pytest.mark.parametrize("corrects", [True, False])
def test_two_towers_take_a_corrected_softmax_over_the_other_items(corrects):
    model, shares = build("two_tower", hidden_units=[], popularity_correction=corrects), torch.tensor([0.5, 0.1, 0.5])
    users, items = sides(model)
    scores = [[cosine(u, i) / 0.2 - corrects * q.log() for i, q in zip(items, shares, strict=True)] for u in users]
    expected = -(softmax(scores[1])[1].log() + softmax(scores[2][1:])[1].log()) / 2  # rows 0 and 2 hold one item
    loss = model(IDS, VALUES, torch.tensor([1, 2]), numbers=torch.tensor([7, 3, 7]), log_shares=shares.log()).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_bpr_prefers_the_chosen_item_to_each_drawn_one():
    model, drawn = build("bpr", hidden_units=[]), [1, 2, 0, 2, 0, 1]
    users, items = sides(model)
    expected = sum(-sigmoid(users[at // 2] @ (items[at // 2] - items[other])).log() for at, other in enumerate(drawn))
    loss = model(IDS, VALUES, torch.arange(3), negative_ids=IDS[drawn, 6:], negative_values=VALUES[drawn, 1:]).loss
    assert loss.item() == pytest.approx(expected.item() / 6, rel=1e-4)


def test_recdcl_adds_its_three_losses_and_remembers_the_vectors():
    model = build("recdcl", hidden_units=[], momentum=0.25).train()
    earlier, (users, items) = model.earlier.normal_().clone(), sides(model)
    units = (stack([x / x.norm() for x in side]) for side in (users, items))
    u, i = ([(f - f.mean()) / (f.var(correction=0) + 1e-5).sqrt() for f in side.T] for side in units)
    pairs = list(product(range(D), repeat=2))
    uibt = sum((1 - u[a] @ i[a] / 3) ** 2 if a == b else 0.01 * (u[a] @ i[b] / 3) ** 2 for a, b in pairs) / D
    uuii = sum((sum((f[a] @ f[b] / 3 + 1e-7) ** 4 for a, b in pairs) / D**2).log() / 2 for f in (u, i))
    user_rows, item_rows = 1 + IDS[:, 0], 6 + IDS[:, 6].clamp(min=0)
    bcl = sum(
        1 - cosine(dense(model.predictor, own[row]), 0.25 * earlier[rows[row]] + 0.75 * other[row])
        for own, other, rows in ((users, items, item_rows), (items, users, user_rows))
        for row in range(3)
    )
    loss = model(IDS, VALUES, torch.arange(3)).loss
    assert loss.item() == pytest.approx((uibt + 0.2 * uuii + 5 * bcl / 6).item(), rel=1e-4)
    torch.testing.assert_close(model.earlier[user_rows], stack(users))
