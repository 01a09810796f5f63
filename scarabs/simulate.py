"""A simulated click log, for demos and tests."""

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
