"""Simulated clicks, text and images, for demos and tests."""

import io
from typing import Any

import numpy as np
import pyarrow as pa

_START = 1_735_689_600  # 2025-01-01


def click_log(rows: int, seed: int = 0, users: int = 2000, items: int = 500) -> pa.Table:
    """Clicks follow an item's appeal, a user's favourite topic, the history, the price, the position and the hour."""
    random = np.random.default_rng(seed)

    def popular(count: int, size: int) -> np.ndarray:
        weights = 1 / (np.arange(count) + 10)
        return random.choice(count, size, p=weights / weights.sum())

    appeal, topic_of, favourite = (
        random.normal(0, 0.8, items),
        random.integers(6, size=items),
        random.integers(6, size=users),
    )
    prices = random.lognormal(3, 1, items).round(2)
    user, item, position = popular(users, rows), popular(items, rows), random.integers(1, 31, rows)
    seconds = np.sort(random.integers(_START, _START + 28 * 86400, rows))
    device = random.choice(3, rows, p=[0.6, 0.3, 0.1])

    # A history holds items of the user's favourite topic.
    lengths = random.integers(0, 9, rows)
    topic, by_topic = np.repeat(favourite[user], lengths), np.argsort(topic_of, kind="stable")
    starts = np.searchsorted(topic_of[by_topic], np.arange(7))
    seen = by_topic[
        np.minimum(starts[topic] + random.random(len(topic)) * np.diff(starts)[topic], items - 1).astype(int)
    ]

    logit = -1.0 + appeal[item] + 2.0 * (topic_of[item] == favourite[user]) - 0.5 * (np.log(prices[item]) - 3)
    logit += 0.5 * (seconds // 3600 % 24 >= 18) - 0.05 * position - 0.4 * (device == 1)
    item_names = pa.array([f"item-{number}" for number in range(items)])
    return pa.table(
        {
            "time": pa.array(seconds, pa.timestamp("s")),
            "user_id": user,
            "item": item_names.take(item),
            "topic": pa.array(["books", "games", "garden", "music", "sport", "tools"]).take(topic_of[item]),
            "device": pa.array(["phone", "desktop", "tablet"]).take(device),
            "position": position,
            "price": pa.array(prices[item], mask=random.random(rows) < 0.05),
            "item_history": pa.ListArray.from_arrays(np.cumsum([0, *lengths]), item_names.take(seen)),
            "click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
        }
    )


def shop(events: int, seed: int = 0, users: int = 1000, items: int = 600) -> dict[str, pa.Table]:
    """The raw tables of a shop: `events`, in which users were shown items and clicked some, `users` and `items`.

    Users mostly see their favourite topic, which goes with their age, and often the sequel of the item that they saw
    last. Clicks follow those two, the item's appeal and price, and the device.
    """
    random, topics = np.random.default_rng(seed), max(6, items // 1000)
    age, appeal = random.integers(18, 78, users), random.normal(0, 0.8, items)
    favourite = np.where(random.random(users) < 0.6, (age - 18) * topics // 60, random.integers(topics, size=users))
    prices = random.lognormal(3, 0.7, items).round(2)

    # Item i has the topic i % topics, and the next item of that topic is its sequel.
    user = np.sort(random.integers(users, size=events))
    seconds = random.integers(_START, _START + 28 * 86400, events)
    seconds = seconds[np.lexsort((seconds, user))]
    topic = np.where(random.random(events) < 0.7, favourite[user], random.integers(topics, size=events))
    drawn = topic + topics * (random.random(events) ** 2 * (items // topics)).astype(int)
    is_sequel = (random.random(events) < 0.4) & (np.diff(user, prepend=-1) == 0)
    first = np.maximum.accumulate(np.where(is_sequel, 0, np.arange(events)))
    item = (drawn[first] + topics * (np.arange(events) - first)) % items
    device = random.choice(3, events, p=[0.6, 0.3, 0.1])

    logit = -1.0 + appeal[item] + 1.5 * (item % topics == favourite[user]) + 0.7 * is_sequel
    logit -= 0.5 * (np.log(prices[item]) - 3) + 0.4 * (device == 1)
    names = ["books", "games", "garden", "music", "sport", "tools", *(f"topic-{at}" for at in range(6, topics))]
    log = {
        "time": pa.array(seconds, pa.timestamp("s")),
        "user_id": user,
        "item_id": item,
        "device": pa.array(["phone", "desktop", "tablet"]).take(device),
        "click": (random.random(events) < 1 / (1 + np.exp(-logit))).astype(np.int8),
    }
    countries, numbers = pa.array(["DE", "FR", "JP", "US"]).take(random.integers(4, size=users)), np.arange(items)
    return {
        "events": pa.table(log).sort_by("time"),
        "users": pa.table({"user_id": np.arange(users), "age": age, "country": countries}),
        "items": pa.table({"item_id": numbers, "topic": pa.array(names).take(numbers % topics), "price": prices}),
    }


_ANIMALS = ["fox", "owl", "hare", "goat", "mouse", "crow", "frog", "bear", "swan", "wolf", "mole", "deer"]
_PLACES = ["forest", "meadow", "river", "mountain", "village", "garden", "castle", "harbour"]
_THINGS = ["a silver key", "an old map", "a red apple", "a small boat", "a warm coat", "a golden bell"]
_MOODS = ["clever", "hungry", "gentle", "proud", "tired", "curious"]


def stories(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Each keeps to its two animals, its place and its thing, so a model gains by looking back."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        first, second = random.choice(_ANIMALS, 2, replace=False)
        place, thing, mood = (random.choice(words) for words in (_PLACES, _THINGS, _MOODS))
        middle = [
            f"The {second} asked the {first} for {thing}.",
            f"All day the {first} and the {second} searched the {place}.",
            f"Rain fell on the {place}, and the {mood} {first} hid.",
            f"At night the {second} dreamt of {thing}.",
        ]
        opening = f"Once upon a time, a {mood} {first} met a {second} in the {place}."
        ending = f"In the end the {first} found {thing}, and gave it to the {second}."
        found.append({"text": " ".join([opening, *random.permutation(middle)[: random.integers(1, 5)], ending])})
    return found


def findings(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Who found what and where, with the columns of every task on labelled text."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        animal, thing, place, mood = (str(random.choice(words)) for words in (_ANIMALS, _THINGS, _PLACES, _MOODS))
        other, is_told = str(random.choice([place, random.choice(_PLACES)])), random.random() < 0.8
        parts = [("The", ""), *[(mood, "")] * random.integers(3), (animal, "animal"), ("found", ""), (thing, "thing")]
        triples = [(animal, "found", thing)]
        if is_told:
            parts += [("in the", ""), (place, "place")]
            triples.append((thing, "lay in", place))
        parts.append((".", ""))
        text = " ".join(words for words, _ in parts)
        entities = [
            {"text": words, "type": kind, "start": text.index(f" {words} ") + 1} for words, kind in parts if kind
        ]
        words = [
            (word, kind and f"{'BI'[at > 0]}-{kind}") for part, kind in parts for at, word in enumerate(part.split())
        ]
        found.append(
            {
                **dict.fromkeys(("text", "sentence1", "context", "source"), text),
                "label": "bird" if animal in ("owl", "crow", "swan") else "other",
                "sentence2": f"Something lay in the {other}.",
                "score": 0.5 + 4 * (is_told and other == place),
                "tokens": [word for word, _ in words],
                "tags": [tag or "O" for _, tag in words],
                "entities": entities,
                "triples": [dict(zip(("subject", "predicate", "object"), triple, strict=True)) for triple in triples],
                "question": f"Where did the {animal} find it?",
                "answers": [{"text": place, "answer_start": entities[-1]["start"]}] if is_told else [],
                "target": f"The {animal} has {thing}.",
            }
        )
    return found


def shapes(count: int, seed: int = 0, side: int = 32) -> list[dict[str, Any]]:
    """A ring, a square or a cross on noise, as the bytes of a PNG file."""
    from PIL import Image

    random, found = np.random.default_rng(seed), []
    for row in range(count):
        across, down = np.abs(np.mgrid[:side, :side] / side - random.uniform(0.35, 0.65, (2, 1, 1)))
        drawn = {
            "ring": np.abs(np.hypot(across, down) - 0.25) < 0.05,
            "square": np.maximum(across, down) < 0.2,
            "cross": (np.minimum(across, down) < 0.05) & (np.maximum(across, down) < 0.3),
        }
        label = list(drawn)[row % 3]
        pixels = np.where(
            drawn[label][..., None], random.integers(150, 256, 3), random.integers(0, 90, (side, side, 3))
        )
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        found.append({"image": file.getvalue(), "label": label})
    return found


def questions(count: int, seed: int = 0) -> list[dict[str, list[dict[str, str]]]]:
    """A `prompt`, and its answer both in a set form (`chosen`) and bare (`rejected`)."""
    random, found = np.random.default_rng(seed), []
    for animal, place in zip(random.choice(_ANIMALS, count), random.choice(_PLACES, count), strict=True):
        turns = {
            "prompt": ("user", f"The {animal} lives by the {place}. Where should I look for it?"),
            "chosen": ("assistant", f"Gladly! Look for the {animal} by the {place}."),
            "rejected": ("assistant", f"By the {place}."),
        }
        found.append({key: [{"role": role, "content": text}] for key, (role, text) in turns.items()})
    return found


def sums(count: int, seed: int = 0) -> list[dict[str, str]]:
    """A `prompt` that asks how many animals there are, and the number as its `answer`. No two are the same."""
    rows = []
    for number in np.random.default_rng(seed).permutation(len(_ANIMALS) * len(_PLACES) * 64)[:count].tolist():
        number, first = divmod(number, 8)
        number, second = divmod(number, 8)
        animal, place = _ANIMALS[number % len(_ANIMALS)], _PLACES[number // len(_ANIMALS)]
        prompt = f"{first + 2} {animal}s are by the {place}, and {second + 2} more come. How many are there now?"
        rows.append({"prompt": prompt, "answer": str(first + second + 4)})
    return rows
